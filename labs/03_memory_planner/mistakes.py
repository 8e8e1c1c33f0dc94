"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

MISTAKES = {
    "zero_bytes": [
        ("optimizer = 12 /", "optimizer = 8 /", "master copy"),
        ("stage >= 2 else", "stage > 2 else", "That is stage 1"),
    ],
    "count_dense": [
        ('config["num_key_value_heads"] * head', 'config["num_attention_heads"] * head', "num_key_value_heads"),
        ("2 * hidden + 2 * head_dim", "2 * hidden", "q_norm and k_norm"),
    ],
    "count_moe": [
        ("(router + experts * expert)", "(experts * expert)", "has a router"),
        ('{"intermediate_size": 0}', "{}", "replace the dense MLP"),
    ],
    "mlp_activation_bytes": [
        ("values = 3 * inner", "values = 2 * inner", "inner width is missing"),
        ("if trained:", "if True:", "only for the gradient"),
    ],
    "budget_8b": [
        ('"strategy": "zero2"', '"strategy": "zero1"', "does not fit"),
        ('"strategy": "zero2"', '"strategy": "fsdp2"', "the budget is 80"),
        ('"checkpointing": False}', '"checkpointing": False, "wrap": "root"}', "not yours to choose"),
    ],
    "budget_32b": [
        ('"method": "qlora"', '"method": "lora"', "largest part is weights"),
        ('"batch": 4}', '"batch": 4, "gpus": 8}', "fixes gpus"),
    ],
    "budget_moe": [
        ('"method": "moe-lora"', '"method": "qlora"', "experts learn nothing"),
        ('"batch": 2, "grad_accum": 2', '"batch": 2', "must take 16"),
    ],
    "peak_bytes": [
        ("max(moments.values())", "sum(moments.values())", "% off"),
        ("return 4 * (", "return (", "4 bytes"),
        ("    head = vocabulary * hidden\n", "    head = torch.zeros(vocabulary, hidden).numel()\n", "makes tensors"),
    ],
}

RIGHT_MUTANTS = {
    "peak_bytes": {
        "in peak_bytes: activations + narrow -> activations - narrow": "The term is so small that the estimate stays within the 5% that the brief allows.",
        "in peak_bytes: activations + busy_mlp + head + one_mlp / 3 -> activations + busy_mlp + head - one_mlp / 3": "The term is so small that the estimate stays within the 5% that the brief allows.",
        "in peak_bytes: activations + busy_mlp + head -> activations + busy_mlp - head": "The term is so small that the estimate stays within the 5% that the brief allows.",
        "in peak_bytes: one_mlp / 3 -> one_mlp * 3": "The term is so small that the estimate stays within the 5% that the brief allows.",
        "in peak_bytes: 3 -> 4 in activations + busy_mlp + head + one_mlp / 3": "The term is so small that the estimate stays within the 5% that the brief allows.",
        "in peak_bytes: kept_by_layer + busy_mlp + params - head -> kept_by_layer + busy_mlp + params + head": "The term is so small that the estimate stays within the 5% that the brief allows.",
        "in peak_bytes: kept_by_layer + busy_mlp + params -> kept_by_layer + busy_mlp - params": "The term is so small that the estimate stays within the 5% that the brief allows.",
        "in peak_bytes: kept_by_layer + busy_mlp -> kept_by_layer - busy_mlp": "The term is so small that the estimate stays within the 5% that the brief allows.",
    },
}
