"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "shard_indices": [
        ("order += order[", "order[", "Pad the order"),
        ("order[rank::world_size]", "torch.tensor(order).chunk(world_size)[rank]", "like cards"),
        (
            "return order[rank::world_size]",
            "return list(DistributedSampler(range(size), world_size, rank))",
            "library's own",
        ),
        (
            "order[: math.ceil(size / world_size) * world_size - size]",
            "order[: size % world_size]",
            "next multiple of",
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
            "2x the expected ones. Summed, not averaged?",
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
        (
            "sum(q.nbytes for q in buckets[-1]) + p.nbytes > cap_bytes",
            "sum(q.nbytes for q in buckets[-1]) > cap_bytes",
            "before that happens",
        ),
    ],
    "overlapped_averager": [
        ("        self.ready = [0] * len(self.buckets)\n", "", "reset your counters"),
        ("p.grad.copy_(piece.view_as(p))", "pass", "copy them back"),
        (
            "async_op=True)))",
            "async_op=True)))\n            self.in_flight[-1][2].wait()",
            "wait in finish()",
            "buckets leave during backward, and nobody waits",
        ),
        ("handle.wait()", "pass", "before they had arrived"),
        ("        self.in_flight = []\n        ### END", "        ### END", "pile up"),
    ],
    "token_weighted_loss": [
        (" * dist.get_world_size() / tokens", " / tokens", "divide by the world size once more"),
        (
            'F.cross_entropy(logits, labels, reduction="sum") * dist.get_world_size() / tokens',
            "F.cross_entropy(logits, labels)",
            "its own count",
        ),
        ("(labels != -100).sum()", "torch.tensor(len(labels))", "Padding", "unequal numbers, three ranks"),
        ("dist.all_reduce(tokens)", "pass", "Add up the counts of all the ranks"),
        ("dist.all_reduce(tokens)", "pass", "that needs a collective", "a rank with no tokens"),
    ],
    "ddp_script": [
        ("sampler.set_epoch(epoch)", "pass", "same order"),
        ("logits = wrapped(", "logits = model(", "rank 0's examples alone"),
        (
            'F.cross_entropy(logits, targets, reduction="sum") * dist.get_world_size() / tokens',
            "F.cross_entropy(logits, targets)",
            "its own number of tokens",
            "every token weighs the same",
        ),
        (" * dist.get_world_size() / tokens", " / tokens", "0.5x as large"),
        (", sampler=sampler", "", "same examples"),
        (
            "if is_main:\n    model.save_pretrained(args.out)",
            "if os.environ['LOCAL_RANK'] == '0':\n    model.save_pretrained(args.out)\n    os.makedirs(args.out, exist_ok=True)\n    torch.save(optimizer.state_dict(), f'{args.out}/optimizer.pt')",
            "not LOCAL_RANK",
            "on two nodes, each rank takes its own GPU, and one saves",
        ),
        (
            'int(os.environ["LOCAL_RANK"])',
            "0",
            "GPUs [0, 0, 0, 0]",
            "on two nodes, each rank takes its own GPU, and one saves",
        ),
        ("LOCAL_RANK", "RANK", "GPUs [0, 1, 2, 3]", "on two nodes, each rank takes its own GPU, and one saves"),
        (
            "if torch.cuda.is_available():",
            "if False:",
            "leaves its model on the CPU",
            "on two nodes, each rank takes its own GPU, and one saves",
        ),
        ("optim.AdamW", "optim.Adam", "AdamW with its default"),
        (".logits[:, :-1]", ".logits[:, 1:]", "predict the next"),
        ("optimizer.zero_grad()", "pass", "never cleared"),
        ("import argparse", "import argparse, labkit", "without labkit"),
    ],
}

STYLES = {
    "ddp_script": [
        (
            "wrapped = DistributedDataParallel(model)",
            "wrapped = model\nfor p in model.parameters():\n    p.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad, dist.ReduceOp.AVG))",
        )
    ]
}

RIGHT_MUTANTS = {
    "ddp_script": {
        "torch.cuda.set_device(device) -> pass": reasons.ONLY_ON_A_GPU,
        "from_pretrained without dtype=torch.float32": "The brief names no type for the weights.",
        "from_pretrained without use_kernels=False": reasons.ONLY_ON_A_GPU,
        "input_ids.to(device) -> input_ids": reasons.ONLY_ON_A_GPU,
        "labels[:, 1:].flatten().to(device) -> labels[:, 1:].flatten()": reasons.ONLY_ON_A_GPU,
        "loss.detach() -> loss": reasons.ONLY_PRINTED,
        "dist.all_reduce(last_loss, dist.ReduceOp.AVG) -> pass": reasons.ONLY_PRINTED,
        "dist.ReduceOp.AVG -> dist.ReduceOp.SUM": reasons.ONLY_PRINTED,
        "dist.barrier() -> pass": reasons.CLEAN_EXIT,
        "dist.destroy_process_group() -> pass": reasons.CLEAN_EXIT,
    },
}
