"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

MISTAKES = {
    "global_mean": [
        (
            "[values.sum(), values.new_tensor(len(values))]",
            "[values.mean(), values.new_tensor(1)]",
            "mean of the ranks' means",
        ),
        ("dist.all_reduce(totals)", "pass", "own mean"),
        (
            "    totals = torch.stack",
            "    every = [None] * dist.get_world_size()\n    dist.all_gather_object(every, values)\n    return torch.cat(every).mean()\n    totals = torch.stack",
            "values were sent",
        ),
        ("totals[0] / totals[1]", "totals[0] / dist.get_world_size()", "divided by the number of ranks"),
        ("totals[0] / totals[1]", "totals[0] / len(values)", "count must be added up", "unequal lengths, three ranks"),
    ],
    "gather_uneven": [
        ("piece[:length]", "piece", "padding is still there"),
        ("piece[:length]", "piece[piece != 0]", "by length, not by value"),
        ("longest = int(max(lengths))", "longest = len(x)", "same shape"),
        (
            "return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])",
            "return torch.cat([piece[:length] for piece, length in zip(pieces, lengths)]).float()",
            "Keep x's type",
        ),
    ],
    "pass_right": [
        (
            "dst=(rank + 1) % n), dist.irecv(buffer, src=(rank - 1)",
            "dst=(rank - 1) % n), dist.irecv(buffer, src=(rank + 1)",
            "came from the right",
        ),
        ("dist.isend(x, dst=(rank + 1) % n)", "dist.send(x, dst=(rank + 1) % n)", "deadlock"),
        ("transfer.wait()", "pass", "never waited"),
        ("dst=(rank + 1) % n", "dst=rank + 1", "there is no rank 2"),
    ],
    "ring_reduce_scatter": [
        ("% n] += pass_right", "% n] = pass_right", "nothing was added"),
        (
            "    return chunks[rank]",
            "    dist.all_reduce(x := x.clone())\n    return x.chunk(n)[rank]",
            "sends and receives alone",
        ),
        ("x.clone()", "x", "x was changed"),
        (
            "chunks[(rank - step - 2) % n] += pass_right(chunks[(rank - step - 1) % n])",
            "chunks[(rank - step) % n] += pass_right(chunks[(rank - step) % n])",
            "never sends the chunk",
        ),
        ("pass_right(chunks[(rank - step - 1) % n])", "pass_right(x.chunk(n)[(rank - step - 1) % n])", "just added to"),
        ("step - 2", "step - 3", "A small case that also fails", "three ranks"),
    ],
    "ring_all_reduce": [
        ("[: x.numel()].view(x.shape)", "", "Cut the padding", "a length that the ranks do not divide"),
        ("[chunks[i] for i in range(n)]", "list(chunks.values())", "wrong places"),
        (
            "    padding = math",
            "    return x + sum([x := pass_right(x) for _ in range(n - 1)])\n    padding = math",
            "bytes where",
        ),
        ("x.new_zeros(padding)", "torch.zeros(padding)", "Keep x's type"),
    ],
    "ring_bytes_sent": [
        ("return 2 * (world_size - 1)", "return (world_size - 1)", "one half"),
        ("return 2 * (world_size - 1)", "return 2 * world_size", "N - 1 steps", "eight ranks"),
    ],
    "two_level_all_reduce": [
        ("    my_node = [", "    return ring_all_reduce(x)\n    my_node = [", "to other nodes"),
        ("part = all_gather_in(same_place, reduce_scatter_in(same_place, part))", "pass", "one node only"),
        (
            "    my_node = [",
            "    dist.all_reduce(x := x.clone())\n    return x\n    my_node = [",
            "sends and receives alone",
        ),
    ],
}

STYLES = {
    "global_mean": [
        (
            "    dist.all_reduce(totals)",
            "    every = [None] * dist.get_world_size()\n    dist.all_gather_object(every, totals)\n    totals = sum(every)",
        )
    ],
    "pass_right": [
        (
            "[dist.isend(x, dst=(rank + 1) % n), dist.irecv(buffer, src=(rank - 1) % n)]",
            "dist.batch_isend_irecv([dist.P2POp(dist.isend, x, (rank + 1) % n), dist.P2POp(dist.irecv, buffer, (rank - 1) % n)])",
        )
    ],
}

RIGHT_MUTANTS = {
    "pass_right": {
        "in pass_right: irecv without src=(rank - 1) % n": "It receives from any rank, and only the left neighbour sends to this one.",
    },
    "two_level_all_reduce": {
        "in reduce_scatter_in: values.clone() -> values": "The padding has already made a copy of x.",
    },
}
