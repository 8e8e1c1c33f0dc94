"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

MISTAKES = {
    "decode_seconds": [
        ("max(reading, computing)", "reading + computing", "take the larger"),
        ('model["layers"] * 2 *', 'model["layers"] *', "a key and a value"),
        ("max(reading, computing)", "reading", "arithmetic takes longer"),
    ],
    "start_steps": [
        ("free_at.index(min(free_at))", "number % slots", "free first"),
        ("not continuous and number % slots == 0", "False", "That is continuous"),
    ],
    "hand_over": [
        ('sorted(rollouts, key=lambda one: len(one["completion"]))', "rollouts", "Sort by length"),
        ('len(one["completion"])', 'one["completion"]', "Sort by length"),
        ("return output[0]", "return output", "empty list"),
    ],
    "weight_buckets": [
        ("filled + size > budget", "filled + size >= budget", "exactly full"),
        ("filled + size > budget", "filled > budget", "before you add"),
    ],
    "sync_weights": [
        ("weight.copy_(values.view_as(weight))", "weight.data = values.view_as(weight)", "new tensors"),
        ("if dist.get_rank() == 0:", "if True:", "only one of them may send", "two trainers"),
        ("weight.numel() * dtype.itemsize", "weight.numel()", "the budget is"),
        ("weight.numel() * dtype.itemsize", "weight.numel() * 4", "bytes in dtype"),
        (
            "        own = [weights[index]",
            "        held = [w.full_tensor() for w in weights if not is_generator()]\n        own = [weights[index]",
            "one bucket at a time",
            "two trainers",
        ),
    ],
    "corrected_loss": [
        ("logps.detach()", "logps", "Detach it"),
        ("max=cap", "max=2.0", "not always 2"),
        (".clamp(max=cap)", "", "not cut at cap"),
        ("logps.detach() - generator_logps", "generator_logps - logps.detach()", "probability on top"),
    ],
    "asynchronous_loop": [
        ("    sync()\n    if is_generator():", "    if is_generator():", "Call sync first"),
        ("elif step + lag < steps:", "else:", "sampled the batches"),
        ("waiting.pop(0)", "waiting.pop()", "should use"),
        (
            "        share = hand_over(waiting.pop(0) if is_generator() else None)\n        if not is_generator():\n            train(share)\n        elif step + lag < steps:\n            waiting.append(generate(step + lag))\n",
            "        if is_generator() and step + lag < steps:\n            waiting.append(generate(step + lag))\n        share = hand_over(waiting.pop(0) if is_generator() else None)\n        if not is_generator():\n            train(share)\n",
            "do not overlap",
        ),
    ],
    "diagnose_gap": [
        ("every.abs().max() < 1e-4:", "every.abs().mean() < 1e-4:", "above 1e-4", "top-p"),
        ("every.min() > -1e-4", "every.min() >= 0", "beyond the rounding"),
        ("every.max() > 1 and any(gap.abs().max() < 1e-4 for gap in gaps)", "every.max() > 1", "Every rollout in it"),
    ],
    "split_gpus": [
        ("generators, longest, training", "generators, training", "smallest"),
        (
            "min(range(1, gpus - fewest_trainers + 1), key=step_seconds)",
            "min(max(1, round(gpus * generating / (generating + training))), gpus - fewest_trainers)",
            "makes a step take",
        ),
        ("gpus - fewest_trainers + 1", "gpus", "trainer(s)"),
    ],
}

STYLES = {
    "hand_over": [('len(one["completion"]))', '-len(one["completion"]))')],
    "sync_weights": [("weight.full_tensor().to(dtype)", "weight.to(dtype).full_tensor()")],
    "asynchronous_loop": [("        sync()\n", "        if step + lag + 1 < steps:\n            sync()\n")],
}

_ON_THE_LIMIT = "No gap is exactly at the limit."

RIGHT_MUTANTS = {
    "diagnose_gap": {
        "in diagnose_gap: every.abs().max() < 0.0001 -> every.abs().max() <= 0.0001": _ON_THE_LIMIT,
        "in diagnose_gap: every.max() > 1 -> every.max() >= 1": _ON_THE_LIMIT,
        "in diagnose_gap: gap.abs().max() < 0.0001 -> gap.abs().max() <= 0.0001": _ON_THE_LIMIT,
        "in diagnose_gap: every.min() > -0.0001 -> every.min() >= -0.0001": _ON_THE_LIMIT,
        "in diagnose_gap: every.abs().mean() < 0.025 -> every.abs().mean() <= 0.025": _ON_THE_LIMIT,
        "in diagnose_gap: every.abs() -> every": "Every fault gives some positive gaps, so the largest gap alone shows that there is one.",
    },
    "sync_weights": {
        "in sync_weights: recv without src=0": "Only one rank sends, so the generator may accept any sender."
    },
}
