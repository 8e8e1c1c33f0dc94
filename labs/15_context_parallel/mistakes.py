"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

MISTAKES = {
    "merge_blocks": [
        ("torch.logaddexp(lse_a, lse_b)", "(lse_a.exp() + lse_b.exp()).log()", "overflowed"),
        (".nan_to_num()", "", "-inf minus -inf"),
        ("share_a * out_a + share_b * out_b", "(out_a + out_b) / 2", "Weigh each block"),
    ],
    "blockwise_attention": [
        (".split(block)", ".split(2 * block)", "a block has 1,024"),
        ("in blocks[:number]", "in blocks[:number] + blocks[number + 1 : number + 2]", "Skip the blocks"),
        ("in blocks[:number]", "in blocks[:number] + blocks[number + 1 :]", "Skip the blocks"),
        ("in blocks[:number]", "in []", "only to itself"),
        ("in blocks[:number]", "in [torch.cat(blocks[:number])] if number else []", "Cut both"),
        (
            "return torch.cat(outputs, dim=2)",
            "return F.scaled_dot_product_attention(q, k, v, is_causal=True)",
            "own kernel",
        ),
        (
            "        for columns in blocks[:number]:",
            "        out, lse = merge_blocks(torch.zeros_like(out), torch.zeros_like(lse), out, lse)\n        for columns in blocks[:number]:",
            "starts at 0",
        ),
    ],
    "ring_forward": [
        (
            "        k, v = pass_right(k, v)",
            "        k, v = pass_right(k, v)\n        positions = [*positions, out]",
            "as you go",
        ),
        ("(rank - hop)", "(rank + hop)", "rank - h"),
        ("    return out, lse", "    pass_right(k, v)\n    return out, lse", "after n - 1 hops"),
        (
            "        k, v = pass_right(k, v)",
            "        k, v = pass_right(k, v)\n        positions = [*positions, k, v]",
            "Let go of each",
        ),
        (
            "    for hop in range(1, n):",
            "    out, lse = merge_blocks(torch.zeros_like(out), torch.zeros_like(lse), out, lse)\n    for hop in range(1, n):",
            "starts at 0",
        ),
        (
            "    for hop in range(1, n):\n        k, v = pass_right(k, v)",
            "    own = k, v\n    for hop in range(1, n):\n        k, v = pass_right(*own)",
            "has just received",
        ),
    ],
    "zigzag": [
        ("chunks[-1 - rank]", "chunks[ranks + rank]", "the latest to one rank"),
        ("chunks[-1 - rank]", "chunks[-rank]", "exactly one rank"),
    ],
    "block_gradients": [
        ("k_positions) - lse).exp()", "k_positions)).exp() / lse.exp()", "before the exponential"),
        (" / math.sqrt(q.shape[-1])", "", "root of head_dim"),
        (" - of_row", "", "D is missing"),
        ("k_positions) - lse).exp()", "k_positions)).softmax(dim=-1).nan_to_num()", "whole row"),
        ("(d_out * out).sum", "(weights * (d_out @ v.mT)).sum", "from out and d_out"),
    ],
    "ring_attention": [
        (
            "ctx.positions = positions",
            "ctx.positions, ctx.scores = positions, [scores_of(q, k, own, own) for own in positions]",
            "keeps scores",
        ),
        (
            "pass_right(dk + terms[1], dv + terms[2])",
            "dk + terms[1], dv + terms[2]",
            "must travel with it",
            "three ranks, with scattered positions",
        ),
        (
            "dk, dv = pass_right(dk",
            "dk, dv = (pass_right if hop < n - 1 else lambda *both: both)(dk",
            "The gradient of k",
        ),
        ("ctx.positions", "RingAttention.positions", "The gradient of"),
    ],
    "ulysses_attention": [
        ("repeat_interleave(copies, dim=1)", "repeat(1, copies, 1, 1)", "neighbours too"),
        ("copies = max(1, n // k.shape[1])", "copies = q.shape[1] // k.shape[1]", "sent too much"),
        ("is_causal=True", "is_causal=False", "must be causal"),
    ],
    "cut_batch": [
        ("labels[:, 1:], (0, padding + 1)", "labels.roll(-1, 1), (0, padding)", "have no target"),
        (
            "F.pad(labels[:, 1:], (0, padding + 1), value=-100)",
            "F.pad(labels, (0, padding), value=-100)",
            "next token's label",
        ),
        (".expand_as(input_ids)", ".expand_as(input_ids) % (input_ids.shape[1] // ranks)", "counts from 0"),
        ("(0, padding + 1), value=-100", "(0, padding + 1)", "have no target"),
    ],
    "context_bytes": [
        ("(ranks - 1) / ranks * ", "", "stays on its own rank"),
        ("max(kv_heads, ranks)", "kv_heads", "more than once"),
    ],
}

STYLES = {
    "ring_attention": [
        (
            "dk, dv = pass_right(dk + terms[1], dv + terms[2])",
            "dk, dv = pass_right(torch.stack([dk + terms[1], dv + terms[2]]))[0]",
        )
    ],
    "zigzag": [("[chunks[rank], chunks[-1 - rank]]", "[chunks[-1 - rank], chunks[rank]]")],
}
