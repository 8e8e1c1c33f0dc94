MISTAKES = {
    "steps_per_epoch": [
        ("math.ceil(", "math.floor(", "round up"),
        ("batch * world_size * grad_accum", "batch * grad_accum", "count the ranks"),
    ],
    "train_replicas": [
        ("share = len(inputs) / len(step_x)", "share = 1 / (world_size * grad_accum)", "last, smaller one"),
        ("share = len(inputs) / len(step_x)", "share = 1 / grad_accum", "summed, not averaged"),
        ("optimizer.zero_grad()", "pass", "gradients cleared"),
        ("replicas[number % world_size]", "replicas[0]", "its own examples"),
    ],
}
