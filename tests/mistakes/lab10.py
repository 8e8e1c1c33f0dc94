"""The first of each is the fault that the lab presents."""

MISTAKES = {
    "train_together": [
        ("wrapped(x)", "wrapped.module(x)", "through the DDP wrapper"),
        ("        optimizer.step()  # together", "", "Nothing was trained"),
    ],
    "train_uneven": [
        ("with wrapped.join(divide_by_initial_world_size=False):", "if True:", "skipped"),
        ("divide_by_initial_world_size=False", "", "divided by all the ranks"),
    ],
    "epoch_orders": [
        ("sampler.set_epoch(epoch)", "pass", "same order"),
        ("set_epoch(epoch)", "set_epoch(max(0, epoch - 1))", "before the epoch"),
    ],
    "save_whole": [
        ("model.state_dict().items()}", "model.state_dict().items() if dist.get_rank() == 0}", "all_gather"),
        ("tensor.full_tensor()", "tensor.to_local()", "only rank 0's shard"),
    ],
    "learning_rates": [
        ("steps * accelerator.num_processes", "steps", "too fast"),
        ("steps * accelerator.num_processes", "steps * 2", "two ranks only"),
    ],
    "busy_experts": [
        (
            "            out[rows] = expert(x[rows])",
            "            if rows.any():\n                out[rows] = expert(x[rows])",
            "rank",
        ),
        (
            "out[rows] = expert(x[rows])",
            "out[rows] = expert(x[rows]) + 1e-3 * expert(x).sum()",
            "differ from the reference",
        ),
    ],
    "padded_labels": [
        ("return ids, labels", "return ids, ids.masked_fill(ids == pad, -100)", "by position"),
        ("return ids, labels", "return ids, ids", "padding carries loss"),
    ],
    "packed_logits": [
        ("position_ids=positions, ", "", "still see each other"),
        ("use_cache=False", "use_cache=True", "hides the boundaries"),
    ],
    "descend": [
        ("master = weight.float()", "master = weight", "rounded away"),
        ("gradient_of(master.bfloat16())", "gradient_of(master)", "from bf16 weights"),
    ],
    "adapter_state": [
        ("with deepspeed.zero.GatheredParameters(p):", "if True:", "are empty"),
        ("p.detach().clone()", "p", "are empty"),
    ],
}
