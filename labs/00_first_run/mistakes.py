"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

MISTAKES = {
    "steps_per_epoch": [
        ("math.ceil(", "math.floor(", "round up", "a last step that is not full"),
        ("batch * world_size * grad_accum", "batch * grad_accum", "count the ranks"),
    ],
    "train_replicas": [
        (
            "share = len(inputs) / len(step_x)",
            "share = 1 / (world_size * grad_accum)",
            "last, smaller one",
            "a last step that is not full",
        ),
        ("share = len(inputs) / len(step_x)", "share = 1 / grad_accum", "summed, not averaged"),
        ("optimizer.zero_grad()", "pass", "gradients cleared"),
        ("replicas[number % world_size]", "replicas[0]", "its own examples"),
    ],
}

RIGHT_MUTANTS = {
    "train_replicas": {
        "in train_replicas: total.clone() -> total": "SGD only reads the gradient, so the replicas can share one tensor.",
    },
}
