"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "bradley_terry_loss": [
        (
            "-F.logsigmoid(chosen_rewards - rejected_rewards)",
            "-(chosen_rewards - rejected_rewards).sigmoid().log()",
            "Use F.logsigmoid",
        ),
        ("chosen_rewards - rejected_rewards", "rejected_rewards - chosen_rewards", "chosen reward minus"),
        ("- rejected_rewards)", "- rejected_rewards).mean()", "one loss for each pair"),
        (
            "-F.logsigmoid(chosen_rewards - rejected_rewards)",
            "-((chosen_rewards - rejected_rewards).sigmoid() + 1e-8).log()",
            "limits the loss",
        ),
        (
            "-F.logsigmoid(chosen_rewards - rejected_rewards)",
            "F.relu(rejected_rewards - chosen_rewards) + (-(chosen_rewards - rejected_rewards).abs()).exp().log1p()",
            "margin is exactly 0",
        ),
    ],
    "optimal_policy": [
        (".log_softmax(dim=1)", "", "not yet divided by Z"),
        ("rewards / beta", "rewards * beta", "Divide the rewards"),
        (".log_softmax(dim=1)", ".softmax(dim=1).log()", "Stay with logarithms"),
    ],
    "sequence_logps": [
        ("mask[:, 1:]", "mask[:, :-1]", "Shift the mask"),
        (" * mask[:, 1:]", "", "must not count"),
        (".sum(dim=1)", ".sum(dim=1) / mask.sum(dim=1)", "not the mean"),
        (".float().log_softmax(dim=2)", ".log_softmax(dim=2).float()", "before the softmax"),
    ],
    "dpo_loss": [
        ("beta * (policy_chosen - reference_chosen)", "policy_chosen - reference_chosen", "Multiply by beta"),
        ("(policy_rejected - reference_rejected)", "policy_rejected", "reference is missing"),
        ("(chosen_rewards, rejected_rewards), ", "(chosen_rewards, rejected_rewards.detach()), ", "The gradients"),
    ],
    "shard_reference": [
        ("[*model.model.layers, model]", "[model]", "Make each layer a unit"),
        (", reshard_after_forward=True", "", "root does not reshard"),
        ("    model.eval()\n", "", "Dropout is still on"),
    ],
    "precompute_reference": [
        ("    dist.all_reduce(table)", "    pass", "still zero"),
        ("torch.no_grad()", "torch.enable_grad()", "autograd graph"),
        (
            "        with torch.no_grad():",
            "        if not own:\n            continue\n        with torch.no_grad():",
            "same forward and backward passes",
            "fewer pairs than ranks",
        ),
    ],
    "dpo_backward": [
        ("(dist.get_world_size() * loss)", "loss", "FSDP2 averages"),
        ("    dist.all_reduce(count)\n", "    count = count * dist.get_world_size()\n", "mean of its own pairs"),
        ("losses[: len(own)]", "losses", "dummy's loss"),
        ("    dist.all_reduce(total)\n", "", "only this rank's part"),
    ],
    "dpo_script": [
        ("    beta=args.beta,\n", "", "--beta", "one process"),
        ("allow_fsdp_on_cpus()\nmodel", "model", "holds the whole model", "two ranks with FSDP2"),
    ],
}

STYLES = {
    "bradley_terry_loss": [
        ("-F.logsigmoid(chosen_rewards - rejected_rewards)", "F.softplus(rejected_rewards - chosen_rewards)")
    ],
    "dpo_loss": [("chosen_rewards, rejected_rewards\n", "chosen_rewards.detach(), rejected_rewards.detach()\n")],
    "dpo_backward": [("losses[: len(own)].sum()", "losses.sum() * bool(own)")],
}

RIGHT_MUTANTS = {
    "dpo_backward": {
        "in dpo_backward: loss.detach() -> loss": "The brief does not say that the returned loss must be detached."
    },
    "dpo_script": {
        "in allow_fsdp_on_cpus: not on_gpu and os.environ.get('ACCELERATE_USE_FSDP') == 'true' -> not on_gpu or os.environ.get('ACCELERATE_USE_FSDP') == 'true'": reasons.ONLY_ON_A_GPU,
        "in allow_fsdp_on_cpus: torch._C._get_accelerator = lambda: torch.device('cpu') -> pass": reasons.ONLY_ON_A_MAC,
        "DPOConfig without output_dir=args.out": "The model is saved to --out by name, so the trainer's own folder is not used.",
        "DPOConfig without logging_steps=40": reasons.ONLY_PRINTED,
        "DPOConfig without logging_first_step=True": reasons.ONLY_PRINTED,
        "DPOConfig without save_strategy='no'": "The trainer then also writes a checkpoint, which the brief allows.",
        "DPOConfig without disable_tqdm=True": reasons.ONLY_PRINTED,
        "from_pretrained without use_kernels=False": reasons.ONLY_ON_A_GPU,
        "trainer.accelerator.wait_for_everyone() -> pass": reasons.CLEAN_EXIT,
        "trainer.accelerator.end_training() -> pass": reasons.CLEAN_EXIT,
    },
}
