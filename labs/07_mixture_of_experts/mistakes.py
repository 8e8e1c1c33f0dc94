"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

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

RIGHT_MUTANTS = {
    "route": {
        "in route: topk without dim=-1": "The last dimension is topk's default.",
    },
    "balance_loss": {
        "in balance_loss: topk without dim=-1": "The last dimension is topk's default.",
    },
    "experts_script": {
        "SFTConfig without output_dir=args.out": "The adapter is saved to --out by name, so the trainer's own folder is not used.",
        "SFTConfig without logging_steps=10": reasons.ONLY_PRINTED,
        "SFTConfig without save_strategy='no'": "The trainer then also writes a checkpoint, which the brief allows.",
        "SFTConfig without disable_tqdm=True": reasons.ONLY_PRINTED,
        "not on_gpu and os.environ.get('ACCELERATE_USE_FSDP') == 'true' -> not on_gpu or os.environ.get('ACCELERATE_USE_FSDP') == 'true'": reasons.ONLY_ON_A_GPU,
        "config.distributed_state.distributed_type = DistributedType.MULTI_GPU -> pass": "The two lines set the same shared state, so either one is enough.",
        "PartialState().distributed_type = DistributedType.MULTI_GPU -> pass": "The two lines set the same shared state, so either one is enough.",
        "torch._C._get_accelerator = lambda: torch.device('cpu') -> pass": "It matters only on a Mac.",
        "from_pretrained without use_kernels=False": reasons.ONLY_ON_A_GPU,
        "0 -> 1 in name.endswith(fused[0])": "Both fused tensors have one matrix for each expert.",
        "LoraConfig without task_type='CAUSAL_LM'": "PEFT then wraps the model in its general class, which trains the same adapter.",
        "trainer.accelerator.wait_for_everyone() -> pass": reasons.CLEAN_EXIT,
        "trainer.accelerator.end_training() -> pass": reasons.CLEAN_EXIT,
    },
}
