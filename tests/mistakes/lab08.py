MISTAKES = {
    "make_groups": [
        (
            "return ep_groups[rank // ep_size], dp_groups[rank % ep_size]",
            "return dp_groups[rank % ep_size], ep_groups[rank // ep_size]",
            "its column",
        ),
        ("dp_groups[rank % ep_size]", "dist.group.WORLD", "same experts"),
    ],
    "permute": [("minlength=experts", "", "need a count too"), ("x[order // k]", "x[order % len(x)]", "i // k")],
    "dispatch": [
        ("group), received", "group).detach(), received", "No gradient"),
        ("group), received", "group), counts.view(n, -1)", "counts that it sent"),
    ],
    "combine": [
        ("weights.flatten()[order, None]", "weights.flatten()[:, None]", "sort the weights too"),
        ("weights.flatten()[order, None]", "weights.flatten()[order, None] ** 0", "by its weight"),
    ],
    "sync_gradients": [
        ("gradient /= dist.get_world_size()", "gradient /= dp_group.size()", "divide by the world size"),
        ("dist.all_reduce(gradient, group=dp_group)", "dist.all_reduce(gradient)", "Different experts"),
    ],
    "wasted_share": [
        ("return 1 - 1 / ep_size", "return 1 / ep_size", "useful share"),
        ("1 - 1 / ep_size", "1 - 1 / world_size", "different batches"),
    ],
}
