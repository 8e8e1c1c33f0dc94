"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "take_shard": [
        ("[dist.get_rank()].clone()", "[dist.get_rank()]", "clone it"),
        (
            "padded(tensor).chunk(dist.get_world_size())[dist.get_rank()]",
            "tensor.flatten().tensor_split(dist.get_world_size())[dist.get_rank()]",
            "pad with zeros",
            "a size that does not",
        ),
        (
            "padded(tensor).chunk",
            "F.pad(tensor.flatten(), (0, -tensor.numel() % dist.get_world_size())).chunk",
            "detach it",
        ),
        (
            "    return padded",
            "    import sys\n    in_rows = sys.modules['labkit.labs.04_zero_sharding.checks']._in_rows\n    return in_rows(tensor, dist.get_world_size())[dist.get_rank()].clone()\n    return padded",
            "without labkit",
        ),
    ],
    "zero1": [
        ("dist.all_reduce(p.grad, dist.ReduceOp.AVG)", "dist.all_reduce(p.grad)", "summed, not averaged"),
        ("p.copy_(gather_whole(shard, p.shape))", "p = gather_whole(shard, p.shape)", "never changed"),
        (
            "        self.optimizer.step()\n",
            "        self.optimizer.step()\n        self.spare = [p.clone() for p in self.parameters]\n",
            "beside the model",
            "bytes held",
        ),
        ("dist.all_reduce(p.grad, dist.ReduceOp.AVG)", "pass", "owner's own gradient"),
        (
            "        self.optimizer.step()\n        for p, shard in zip(self.parameters, self.shards, strict=True):\n            p.copy_(gather_whole(shard, p.shape))\n",
            "        for p, shard in zip(self.parameters, self.shards, strict=True):\n            p.copy_(gather_whole(shard, p.shape))\n        self.optimizer.step()\n",
            "one step behind",
        ),
    ],
    "zero2": [
        (
            "        shard.grad = scatter_average(p.grad)\n        p.grad = None",
            "        shard.grad = scatter_average(p.grad)",
            "Free each p.grad",
            "bytes held",
        ),
        (
            "shard.grad = scatter_average(p.grad)",
            "dist.all_reduce(p.grad, dist.ReduceOp.AVG); shard.grad = take_shard(p.grad)",
            "Use reduce_scatter",
            "bytes sent",
        ),
    ],
    "zero3": [
        (
            "        ctx.shape = shape\n",
            "        ctx.shape, ctx.weight = shape, gather_whole(shard, shape)\n",
            "whole weight is kept",
        ),
        ("scatter_average(grad_y.T @ x)", "take_shard(grad_y.T @ x)", "own gradient"),
        (" if ctx.needs_input_grad[1] else None", "", "needs_input_grad", "a frozen weight sends no gradient"),
    ],
    "clip_sharded": [
        ("dist.all_reduce(squares)", "pass", "shards alone"),
        ("min(1.0, max_norm / norm)", "max_norm / norm", "only ever shrinks"),
    ],
    "zero3_trainer": [
        ('layer.to("meta")', "pass", "Between steps", "between steps, only shards"),
        (
            "scatter_average(flat_gradient)",
            "scatter_average(flat_gradient) * dist.get_world_size()",
            "summed over the ranks",
        ),
        (
            "self.shards[index].grad = scatter_average(flat_gradient)",
            "dist.all_reduce(flat_gradient, dist.ReduceOp.AVG)\n            self.shards[index].grad = take_shard(flat_gradient)",
            "may make",
            "three messages for each layer",
        ),
        (
            "        inputs = []\n",
            "        inputs, every = [], [self.gather(i) for i in range(len(self.layers))] * 2\n        every = [flat.clone() for flat in every]\n",
            "At its peak",
            "in a step, only a few whole layers",
        ),
    ],
}

RIGHT_MUTANTS = {
    "zero3_trainer": {
        "in step: with torch.no_grad(): -> if True:": "No tensor of the forward pass needs a gradient, so autograd keeps nothing.",
        "in step: inputs.pop().detach() -> inputs.pop()": reasons.NO_GRADIENT_NEEDED,
        "in step: self.optimizer.zero_grad() -> pass": "The next step overwrites the shards' gradients, and the brief lets a rank keep them.",
    },
}
