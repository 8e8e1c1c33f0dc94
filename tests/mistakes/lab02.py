MISTAKES = {
    "shard_indices": [
        ("order += order[", "order[", "Pad the order"),
        ("order[rank::world_size]", "torch.tensor(order).chunk(world_size)[rank]", "like cards"),
        (
            "return order[rank::world_size]",
            "return list(DistributedSampler(range(size), world_size, rank))",
            "library's own",
        ),
    ],
    "broadcast_state": [
        ("model.state_dict().values()", "(p.data for p in model.parameters())", "It is a buffer"),
        ("dist.broadcast(tensor, src=0)", "dist.all_reduce(tensor, dist.ReduceOp.AVG)", "do not average"),
        ("dist.broadcast(tensor, src=0)", "DistributedDataParallel(model)", "library's own"),
    ],
    "average_gradients": [
        (
            "dist.all_reduce(p.grad, dist.ReduceOp.AVG)",
            "dist.all_reduce(p.grad)",
            "2x the reference. Summed, not averaged?",
        ),
        ("p.grad = torch.zeros_like(p)", "continue", "rank 1 skipped all_reduce"),
        ("        if p.requires_grad:", "        if True:", "frozen weight"),
    ],
    "make_buckets": [
        ("reversed(", "list(", "in reverse"),
        (
            "sum(q.nbytes for q in buckets[-1]) + p.nbytes",
            "sum(q.numel() for q in buckets[-1]) + p.numel()",
            "count bytes",
        ),
        ("p.nbytes > cap_bytes", "p.nbytes >= cap_bytes", "still fitted"),
    ],
    "overlapped_averager": [
        ("        self.ready = [0] * len(self.buckets)\n", "", "reset your counters"),
        ("p.grad.copy_(piece.view_as(p))", "pass", "copy them back"),
        ("async_op=True)))", "async_op=True)))\n            self.in_flight[-1][2].wait()", "wait in finish()"),
    ],
    "token_weighted_loss": [
        (" * dist.get_world_size() / tokens", " / tokens", "divide by the world size once more"),
        (
            'F.cross_entropy(logits, labels, reduction="sum") * dist.get_world_size() / tokens',
            "F.cross_entropy(logits, labels)",
            "its own count",
        ),
        ("(labels != -100).sum()", "torch.tensor(len(labels))", "Padding"),
    ],
}
