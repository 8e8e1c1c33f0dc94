MISTAKES = {
    "global_mean": [
        (
            "[values.sum(), values.new_tensor(len(values))]",
            "[values.mean(), values.new_tensor(1)]",
            "mean of the ranks' means",
        ),
        ("dist.all_reduce(totals)", "pass", "own mean"),
    ],
    "gather_uneven": [
        ("piece[:length]", "piece", "padding is still there"),
        ("piece[:length]", "piece[piece != 0]", "by length, not by value"),
        ("longest = int(max(lengths))", "longest = len(x)", "same shape"),
    ],
    "pass_right": [
        (
            "dst=(rank + 1) % n), dist.irecv(buffer, src=(rank - 1)",
            "dst=(rank - 1) % n), dist.irecv(buffer, src=(rank + 1)",
            "came from the right",
        ),
        ("dist.isend(x, dst=(rank + 1) % n)", "dist.send(x, dst=(rank + 1) % n)", "deadlock"),
    ],
    "ring_reduce_scatter": [
        ("% n] += pass_right", "% n] = pass_right", "nothing was added"),
        (
            "    return chunks[rank]",
            "    dist.all_reduce(x)\n    return x.chunk(n)[rank]",
            "sends and receives alone",
        ),
    ],
    "ring_all_reduce": [
        ("[: x.numel()].view(x.shape)", "", "Cut the padding"),
        ("[chunks[i] for i in range(n)]", "list(chunks.values())", "wrong places"),
        (
            "    padding = math",
            "    return x + sum([x := pass_right(x) for _ in range(n - 1)])\n    padding = math",
            "bytes where",
        ),
    ],
    "ring_bytes_sent": [
        ("return 2 * (world_size - 1)", "return (world_size - 1)", "one half"),
        ("return 2 * (world_size - 1)", "return 2 * world_size", "N - 1 steps"),
    ],
}
