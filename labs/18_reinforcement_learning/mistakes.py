"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "reinforce_loss": [
        ("return -(", "return (", "Change the sign"),
        ("(logps * mask)", "logps", "that the mask marks"),
        (".sum(dim=1)", ".sum(dim=1) / mask.sum(dim=1)", "not their mean"),
    ],
    "group_advantages": [
        (" + 1e-4", "", "Add 1e-4"),
        ("own.std()", "own.std(correction=0)", "n - 1"),
        ("(own - own.mean()) / (own.std()", "(own - rewards.mean()) / (rewards.std()", "its own mean"),
    ],
    "clipped_loss": [
        ("torch.maximum", "torch.minimum", "not the smaller"),
        ("1 - epsilon, 1 + epsilon", "0.8, 1.2", "not always 0.2"),
        ("torch.maximum(-ratio * advantages, -clipped * advantages)", "-clipped * advantages", "always the clipped"),
        (
            "torch.maximum(-ratio * advantages, -clipped * advantages)",
            "-torch.minimum(ratio, clipped) * advantages",
            "by the advantage first",
        ),
    ],
    "grpo_loss": [
        (
            "(losses + beta * kl)[mask].mean()",
            "(((losses + beta * kl) * mask).sum(1) / mask.sum(1)).mean()",
            "rows' means",
        ),
        ("reference_logps - logps", "logps - reference_logps", "reference comes first"),
        ("[mask].mean()", ".mean()", "must not count"),
    ],
    "advantages_across_ranks": [
        (
            "    shares = [None] * n",
            "    return group_advantages(rewards, groups)\n    shares = [None] * n",
            "only its own rewards",
        ),
        (".split([len(share) for share in all_rewards])", ".chunk(n)", "has 5 rollouts"),
    ],
    "generate_in_step": [
        ("        dist.all_reduce(unfinished)\n", "", "same forward and backward passes", "one rank finishes first"),
        ("unfinished == 0", "False", "had ended after"),
        ("            if EOS not in completion:", "            if True:", "first EOS"),
    ],
    "grpo_backward": [
        ("advantages_across_ranks(", "group_advantages(", "only its own rewards"),
        ("    dist.all_reduce(tokens)\n", "    tokens = tokens * dist.get_world_size()\n", "over its own tokens"),
        ("(dist.get_world_size() * loss)", "loss", "FSDP2 averages"),
        ("torch.zeros(1)", "torch.ones(1)", "dummy must not change"),
        (
            "        logps, mask =",
            "        if not own_advantages.any():\n            continue\n        logps, mask =",
            "same forward and backward passes",
            "a rank whose groups have no variance",
        ),
    ],
    "grpo_script": [
        ("text == wanted", "text == wanted[::-1]", "reward", "one process"),
        ("text == wanted", "text.startswith(wanted)", "Is the reward 1", "one process"),
        ("float(text == wanted)", "1.0", "reward function", "one process"),
        ("allow_fsdp_on_cpus()\nmodel", "model", "holds the whole model", "two ranks with FSDP2"),
    ],
}

STYLES = {
    "clipped_loss": [
        (
            "torch.maximum(-ratio * advantages, -clipped * advantages)",
            "-torch.min(ratio * advantages, clipped * advantages)",
        )
    ],
    "grpo_backward": [
        (
            "-(own_advantages[:, None] * logps)[mask].sum()",
            "grpo_loss(logps, logps.detach(), logps.detach(), mask, own_advantages, 0.2, 0) * mask.sum()",
        )
    ],
}

RIGHT_MUTANTS = {
    "grpo_script": {
        "in allow_fsdp_on_cpus: not on_gpu and os.environ.get('ACCELERATE_USE_FSDP') == 'true' -> not on_gpu or os.environ.get('ACCELERATE_USE_FSDP') == 'true'": reasons.ONLY_ON_A_GPU,
        "in allow_fsdp_on_cpus: torch._C._get_accelerator = lambda: torch.device('cpu') -> pass": reasons.ONLY_ON_A_MAC,
        "GRPOConfig without output_dir=args.out": "The model is saved to --out by name, so the trainer's own folder is not used.",
        "GRPOConfig without logging_steps=30": reasons.ONLY_PRINTED,
        "GRPOConfig without save_strategy='no'": "The trainer then also writes a checkpoint, which the brief allows.",
        "GRPOConfig without disable_tqdm=True": reasons.ONLY_PRINTED,
        "from_pretrained without use_kernels=False": reasons.ONLY_ON_A_GPU,
        "trainer.accelerator.wait_for_everyone() -> pass": reasons.CLEAN_EXIT,
        "trainer.accelerator.end_training() -> pass": reasons.CLEAN_EXIT,
    },
}
