"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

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
        (
            "    for expert in range(len(gate_up)):\n        rows, slots = torch.where(chosen == expert)\n",
            "    for row, slot in torch.ones_like(chosen).nonzero():\n        rows, slots, expert = row[None], slot[None], chosen[row, slot]\n",
            "in one batch",
            "only chosen experts compute",
        ),
        (
            "    for expert in range(len(gate_up)):\n",
            "    gate, up = (gate_up[chosen] @ x[:, None, :, None]).chunk(2, dim=2)\n    out = ((down[chosen] @ (F.silu(gate) * up))[..., 0] * weights[..., None]).sum(1)\n    for expert in []:\n",
            "copy of an expert",
        ),
    ],
    "balance_loss": [
        ("experts * (f * p).sum()", "(f * p).sum()", "number of experts"),
        ("/ tokens", "/ tokens / k", "sums to k"),
    ],
    "expert_adapter": [
        ("max(1, rank // experts)", "rank // experts", "at least 1"),
        ("alpha * own / rank", "alpha", "alpha unchanged"),
        ("alpha * own / rank", "alpha * own // rank", "rounded to a whole number"),
    ],
    "capacity_moe": [
        ("math.ceil(", "math.floor(", "round the capacity up"),
        (
            "    wants = F.one_hot",
            "    expert, weight, token = chosen.flatten(), weights.flatten(), torch.arange(tokens).repeat_interleave(k)\n    wants = F.one_hot",
            "All first choices",
        ),
        (
            "x.new_zeros(experts, capacity, hidden)",
            "x.new_zeros(experts, int(place.max()) + 1, hidden)",
            "not on the routing",
        ),
        (
            "    inputs[expert, place] = x[token]",
            "    for e in range(experts):\n        inputs[e, place[expert == e]] = x[token[expert == e]]",
            "there is a loop",
        ),
        ("int((~fits).sum())", "0", "number of dropped"),
        (
            "outputs = (F.silu(gate) * up) @ down.mT",
            "outputs = torch.stack([a @ b.T for a, b in zip(F.silu(gate) * up, down)])",
            "in one batch",
        ),
    ],
    "experts_script": [
        ("    alpha_pattern=dict.fromkeys(fused, 2 * expert_rank),\n", "", "is scaled by"),
        (
            '["experts.gate_up_proj", "experts.down_proj"]\nexperts = next(len(p) for name, p in model.named_parameters() if name.endswith(fused[0]))',
            '["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]\nexperts = 8',
            "has no adapter",
            "Granite, with another number of experts",
        ),
        (
            "    router_aux_loss_coef=0,\n",
            "",
            "balancing loss is on",
            "FSDP2 trains the adapter that one process would",
        ),
    ],
}
