"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

SUM_BACK = "dist.all_reduce(gradient, group=ctx.group)"
ROW = "y = ReduceFromGroup.apply(F.linear(x, self.weight), self.group)\n        return y if self.bias is None else y + self.bias"
MLP = "x = CopyToGroup.apply(x, self.group)  # once, for both\n        return self.down(F.silu(F.linear(x, self.gate)) * F.linear(x, self.up))"
NORMS = "dist.all_reduce(norm.weight.grad, group=self.group)"

MISTAKES = {
    "copy_to_group": [
        (SUM_BACK, "dist.all_reduce(gradient, dist.ReduceOp.AVG, group=ctx.group)", "do not average"),
        ("gradient = gradient.clone()", "pass", "Clone it first"),
        (SUM_BACK, "dist.all_reduce(gradient)", "Pass the group"),
    ],
    "reduce_from_group": [
        ("x.clone()", "x.detach()", "Clone it first"),
        ("return gradient, None", "return 2 * gradient, None", "2x the expected ones"),
    ],
    "column_parallel_linear": [
        ("CopyToGroup.apply(x, self.group)", "x", "through CopyToGroup"),
        ("linear.weight, 0", "linear.weight, 1", "cut dimension 0"),
        ("self.group = group", "self.group, self.whole = group, linear", "no whole module"),
    ],
    "row_parallel_linear": [
        (ROW, "return ReduceFromGroup.apply(F.linear(x, self.weight, self.bias), self.group)", "on every rank"),
        (
            ROW,
            "return ReduceFromGroup.apply(F.linear(x, self.weight, None if self.bias is None else self.bias / self.group.size()), self.group)",
            "divides its gradient",
        ),
    ],
    "parallel_mlp": [
        ("CopyToGroup.apply(x, self.group)", "x", "its own term"),
        (
            MLP,
            "f = lambda w: F.linear(CopyToGroup.apply(x, self.group), w)\n        return self.down(F.silu(f(self.gate)) * f(self.up))",
            "made 2 collectives",
        ),
    ],
    "parallel_attention": [
        (
            "k.out_features // head_dim % group.size()",
            "q.out_features // head_dim % group.size()",
            "Raise a ValueError",
        ),
        (
            "self.o(attend(q, k, v, self.head_dim))",
            "F.linear(attend(q, k, v, self.head_dim), self.o.weight)",
            "partial sum",
        ),
        ("nn.ParameterList(own_slice(linear.bias", "list(own_slice(linear.bias", "not in .parameters()"),
    ],
    "vocab_parallel_embedding": [
        ("vectors * is_own[..., None]", "vectors", "must add zeros"),
        ("self.first = sum(", "self.first = group.rank() * len(self.weight) + 0 * sum(", "begin with"),
    ],
    "vocab_parallel_loss": [
        ("logits = logits - largest", "pass", "not finite"),
        ("ReduceOp.MAX", "ReduceOp.AVG", "not finite"),
        ("logits = logits - largest", "logits -= largest", "changed in place"),
        ("amax(dim=-1, keepdim=True)", "amax()", "not finite", "logits in the thousands"),
        ("[labels != -100].mean()", "[labels != -100].sum() / len(labels)", "that have a label"),
    ],
    "largest_tp_size": [
        ("kv_heads % n == 0 and ", "", "must divide"),
        ("kv_heads % n == 0", 'config["num_attention_heads"] % n == 0', "It is the key and value heads"),
    ],
    "sequence_parallel_layer": [
        (NORMS, "pass", "drift apart"),
        (NORMS, "dist.all_reduce(norm.weight.grad, dist.ReduceOp.AVG, group=self.group)", "After one step"),
        ("h = F.silu(", "h = CopyToGroup.apply(h, self.group)\n        h = F.silu(", "summed twice"),
    ],
    "layer_plan": [
        ('        "norm": SequenceParallel(),\n', "", "copies would drift apart"),
        (
            '        "branches": PrepareModuleInput(input_layouts=tokens, desired_input_layouts=whole),\n',
            "",
            "Gather the input of branches once",
        ),
        ("RowwiseParallel(output_layouts=tokens)", "RowwiseParallel()", "see output_layouts"),
        ("output_layouts=tokens)", "output_layouts=tokens, use_local_output=False)", "cannot be added to x"),
        ('"v", "up")', '"v")', "branches.up is not in the plan"),
        ('"norm":', '"layer_norm":', "no submodule 'layer_norm'"),
    ],
}

STYLES = {
    "parallel_mlp": [
        (
            MLP,
            "gate, up = F.linear(CopyToGroup.apply(x, self.group), torch.cat([self.gate, self.up])).chunk(2, -1)\n        return self.down(F.silu(gate) * up)",
        )
    ],
    "copy_to_group": [("return x\n", "return x.clone()\n")],
}

RIGHT_MUTANTS = {
    "row_parallel_linear": {
        "in __init__: linear.bias.detach().clone() -> linear.bias.detach()": "The bias is whole on every rank, so it may share its memory with the given layer.",
        "in __init__: linear.bias.detach() -> linear.bias": "nn.Parameter detaches its tensor anyway.",
    },
    "largest_tp_size": {
        "in largest_tp_size: 1 -> 2 in range(1, kv_heads + 1) (place 2)": "One more than the key and value heads never divides them.",
        "in largest_tp_size: (n - 1) * for_each_rank <= allowed -> (n - 1) * for_each_rank < allowed": "No ratio is exactly at the limit.",
    },
}
