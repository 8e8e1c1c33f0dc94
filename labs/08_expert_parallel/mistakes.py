"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

MISTAKES = {
    "make_groups": [
        (
            "return ep_groups[rank // ep_size], dp_groups[rank % ep_size]",
            "return dp_groups[rank % ep_size], ep_groups[rank // ep_size]",
            "its column",
        ),
        ("dp_groups[rank % ep_size]", "dist.group.WORLD", "same experts"),
    ],
    "permute": [
        ("minlength=experts", "", "need a count too"),
        ("x[order // k]", "x[order % len(x)]", "i // k"),
        ("x[order // k]", "x[order // k].detach()", "lead back to x"),
    ],
    "dispatch": [
        ("group), received", "group).detach(), received", "No gradient"),
        ("group), received", "group), counts.view(n, -1)", "counts that it sent"),
        ("counts, group=group)", "counts)", "Pass the group"),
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
    "expert_parallel_layer": [
        (
            "down.detach().chunk(ep_size)[place].clone()",
            "down.detach().chunk(ep_size)[place]",
            "only clones",
            "each rank holds only its experts, and only tokens travel",
        ),
        ("received.flatten())", "received.flatten()).sort().values", "sorted by sender"),
        (
            "(rows[its] @ self.gate_up[expert].T)",
            "(rows @ self.gate_up[expert].T)[its]",
            "only its own rows",
            "each rank holds only its experts, and only tokens travel",
        ),
        ("        dist.all_reduce(squares, group=self.ep_group)\n", "", "other ranks' experts"),
        ("dist.all_reduce(squares, group=self.ep_group)", "dist.all_reduce(squares)", "each of its copies"),
        (
            "        senders, own = received.shape\n",
            "        if not len(rows):\n            return torch.zeros_like(rows)\n        senders, own = received.shape\n",
            "FAIL  a rank whose experts get no tokens",
            "a rank whose experts get no tokens",
        ),
    ],
}

STYLES = {"permute": [("argsort(stable=True)", "argsort(stable=True, descending=True).flip(0)")]}

RIGHT_MUTANTS = {
    "permute": {
        "in permute: argsort without stable=True": "The brief allows any order among the rows of one expert.",
    },
    "expert_parallel_layer": {
        "in __init__: router.detach().clone() -> router.detach()": "The router is whole on every rank, so it may share its memory with the given tensor.",
        "in __init__: router.detach() -> router": "nn.Parameter detaches its tensor anyway.",
        "in __init__: gate_up.detach() -> gate_up": "nn.Parameter detaches its tensor anyway.",
        "in __init__: down.detach() -> down": "nn.Parameter detaches its tensor anyway.",
    },
}
