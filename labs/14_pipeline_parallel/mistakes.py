"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "one_batch": [
        ("y.backward(gradient)", "y.sum().backward()", "gradients of stage"),
        ("dist.send(x.grad, rank - 1)", "dist.send(x.detach(), rank - 1)", "gradients of stage"),
    ],
    "gpipe": [
        ("loss_of(i, y).backward()", "(loss_of(i, y) / len(inputs)).backward()", "is the sum"),
        (
            "        if rank == last:\n",
            "        stage.zero_grad()\n        if rank == last:\n",
            "Only the last micro-batch",
        ),
    ],
    "bubble_share": [
        ("sum(stage_seconds) + (micro_batches - 1) *", "(micro_batches + len(stage_seconds) - 1) *", "own speed"),
        ("return 1 - ", "return ", "at work"),
    ],
    "one_f_one_b": [
        ("stages - 1 - stage", "stages - stage", "one for each later stage"),
        ("stages - 1 - stage", "0", "run out of work"),
        ("min(stages - 1 - stage, micro_batches)", "stages - 1 - stage", "each backward once"),
    ],
    "run_order": [
        (
            "        if kind ==",
            "        while len(handles) > 1:\n            handles.pop(0).wait()\n        if kind ==",
            "FAIL  a first stage that runs far ahead",
        ),
        ("handles.append(dist.isend(", "(dist.send(", "Start each send with isend"),
        ("    for handle in handles:\n        handle.wait()", "    dist.barrier()", "never waited"),
        (
            "x, y = waiting.pop(i)\n            y.backward(receive(i, rank + 1) if rank < last else None)",
            "x, y = waiting[i]\n            y.backward(receive(i, rank + 1) if rank < last else None, retain_graph=True)",
            "Let go of each graph",
            "activations are freed",
        ),
    ],
    "balance_stages": [
        (
            "return best[len(costs)][1]",
            "return [len(part) for part in torch.arange(len(costs)).tensor_split(stages)]",
            "another cut",
        ),
        ("return best[len(costs)][1]", "return best[len(costs)][1][:-1]", "add up to"),
    ],
    "schedule_puzzle": [
        ("chunks = 1 if budget in (66, 54) else 2", "chunks = 1", "The budget is 57"),
        ("warm_up = 4 * chunks - 1 - rank", "warm_up = 8 * chunks", "forwards at once"),
        ("warm_up = 4 * chunks - 1 - rank", "warm_up = rank", "deadlock"),
    ],
    "pipelined_model": [
        ("dist.all_reduce(self.tied.grad, group=self.ends)", "pass", "sum of both", "a tied head, on three stages"),
        ('reduction="sum") / count', 'reduction="mean") / len(batches)', "mean of the micro-batches' means"),
        ("dist.broadcast(total, self.stages - 1)", "pass", "tell the others"),
        (
            "one_f_one_b(self.rank, self.stages, len(batches))",
            "gpipe_order(self.rank, len(batches))",
            "under 1F1B it holds 3",
            "what it holds and sends",
        ),
        (
            "self.stage = Stage(",
            "self.model = model\n        self.stage = Stage(",
            "more than its own stage",
            "what it holds and sends",
        ),
        (
            "self.ends = dist.new_group([0, self.stages - 1])",
            "self.ends = dist.new_group([0, self.stages - 1]) if self.rank != 1 or self.stages == 2 else None",
            "Every rank must call new_group",
        ),
    ],
}

STYLES = {"gpipe": [("in enumerate(waiting):", "in reversed(list(enumerate(waiting))):")]}

RIGHT_MUTANTS = {
    "one_batch": {
        "in one_batch: y.detach() -> y": "A message carries only the values, so it makes no difference whether they are detached.",
    },
    "gpipe": {
        "in gpipe: y.detach() -> y": "A message carries only the values, so it makes no difference whether they are detached.",
    },
    "run_order": {
        "in run_order: y.detach() -> y": "A message carries only the values, so it makes no difference whether they are detached.",
    },
    "balance_stages": {
        "in balance_stages: 1 -> 2 in len(costs) + 1": "It also fills in an entry for one piece more than there are, which is never read.",
        "in balance_stages: 1 -> 2 in len(costs) + 1 (place 2)": "It also fills in an entry for one piece more than there are, which is never read.",
    },
    "schedule_puzzle": {
        "in schedule_puzzle: 66 -> 67 in budget in (66, 54)": "Two stages on a rank are also within this larger budget.",
        "in schedule_puzzle: 54 -> 55 in budget in (66, 54)": "Two stages on a rank are also within this larger budget.",
    },
    "pipelined_model": {
        "in step: zeros without dtype=self.dtype": "The loss is then added up in fp32, which is precise enough.",
        "in loss_of: loss.detach() -> loss": reasons.NO_GRADIENT_NEEDED,
        "in empty: 0 -> 1 in batches[i][0]": "The labels have the same shape as the ids.",
    },
}
