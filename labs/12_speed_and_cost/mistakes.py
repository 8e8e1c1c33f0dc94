"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

MISTAKES = {
    "pass_flops": [
        ("(for_weights + for_attention)", "for_weights", "two products are missing"),
        ('+ hidden * config["vocab_size"]', '+ 2 * hidden * config["vocab_size"]', "look-up"),
        ("6 if trained else 4", "6 if trained else 2", "still computes its input's gradient", "frozen weights"),
        ("+ 3 * hidden * config", "+ 2 * hidden * config", "three matrices"),
        ('config["head_dim"]', '(hidden // config["num_attention_heads"])', "need not be"),
        ("12 * layers", "(12 if trained else 8) * layers", "no weights to freeze", "frozen weights"),
        ("layers * queries * seq_len", "layers * keys * seq_len", "Every query head"),
    ],
    "mfu": [
        ("(gpus * peak_flops)", "peak_flops", "all the GPUs together"),
        ("seq_len) / seq_len", "seq_len)", "FLOPs of a sequence"),
    ],
    "roofline_seconds": [
        ("max(flops / peak_flops, moved", "(flops / peak_flops + moved", "not the sum"),
        (" + tokens * outputs)", ")", "must be written"),
    ],
    "exposed_time": [
        ("covered(communication + computation) - covered(computation)", "covered(communication)", "hidden or not"),
        ("reached = max(reached, end)", "reached = end", "expected"),
        ("in sorted(spans):", "in spans.sort() or spans:", "Leave the lists"),
    ],
    "fewest_tokens": [
        ("return ring * ", "return ", "(n - 1) / n"),
        ("(0, 2 * gradient_bytes)", "(0, gradient_bytes)", "An all-reduce sends twice"),
        ("max(in_forward / 2, in_backward / 4)", "(in_forward + in_backward) / 6", "forward cannot hide"),
        ("max(in_forward / 2, in_backward / 4)", "in_backward / 4", "Forward must hide"),
    ],
    "step_seconds": [
        ("seconds + 28 * updated", "seconds + 0 * updated", "optimizer's time is missing"),
        ("updated = params / world_size", "updated = params", "only its shard", "FSDP with accumulation"),
        ('3 if run["checkpointing"] else 2', "2", "expected", "DDP with checkpointing"),
        (
            '3 if run["checkpointing"] else',
            '3 if run["checkpointing"] and run["strategy"] == "fsdp" else',
            "repeats the forward",
            "DDP with checkpointing",
        ),
        ("(passes - 1) * backward + together", "passes * together", "only in the last pass"),
        (
            "together(forward, once) + together(backward, 2 * once)",
            "together(forward + backward, 3 * once)",
            "cannot hide",
            "FSDP with checkpointing",
        ),
    ],
    "cheapest_on_time": [
        ('"gpu": "A100-80GB"', '"gpu": "H100"', "more than the least"),
        ('"strategy": "hsdp"', '"strategy": "fsdp2"', "Its bottleneck: "),
        ('"grad_accum": 4', '"grad_accum": 16', "must take 64"),
        ('"gpus": 16', '"price": 0, "gpus": 16', "not yours to choose"),
    ],
}

STYLES = {
    "step_seconds": [
        ("* in_layer + 2 * hidden", "* (in_layer + 2 * hidden + 2 * config['head_dim']) + hidden + 2 * hidden")
    ],
    "exposed_time": [("covered(communication + computation)", "covered([*computation, *communication])")],
    "cheapest_on_time": [('"reshard": False', '"optimizer": "adamw-fused", "shard_size": 8')],
}

RIGHT_MUTANTS = {
    "cheapest_on_time": {
        "in cheapest_on_time: False -> True in {'gpu': 'A100-80GB', 'gpus': 16, 'strategy': 'hsdp', 'batch': 1, 'grad_accum': 4, 'checkpointing': False, 'reshard': False} (place 2)": "Resharding inside a node costs so little that this plan is within the margin too.",
    },
}
