MISTAKES = {
    "steps_per_epoch": [
        ("math.ceil(", "math.floor(", "round up"),
        ("batch * world_size * grad_accum", "batch * grad_accum", "count the ranks"),
    ],
}
