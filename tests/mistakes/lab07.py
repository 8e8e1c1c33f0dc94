MISTAKES = {
    "route": [
        ("weights / weights.sum(dim=-1, keepdim=True), chosen", "weights, chosen", "sum to 1"),
        ("keepdim=True), chosen", "keepdim=True), chosen.float()", "weights first"),
        ("x @ router.T", "x @ router.detach().T", "never learn"),
    ],
    "run_experts": [
        (" * weights[rows, slots, None]", " * weights[rows, slots, None] ** 0", "by its weight"),
        ("out[rows] += ", "out[rows] = ", "do not overwrite"),
        ("(x[rows] @ gate_up[expert].T)", "(x @ gate_up[expert].T)[rows]", "only its own tokens"),
    ],
    "balance_loss": [
        ("experts * (f * p).sum()", "(f * p).sum()", "number of experts"),
        ("/ tokens", "/ tokens / k", "sums to k"),
    ],
    "expert_adapter": [
        ("max(1, rank // experts)", "rank // experts", "at least 1"),
        ("alpha * own / rank", "alpha", "alpha unchanged"),
    ],
}
