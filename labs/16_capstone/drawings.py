"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, RED

from ..common.drawing import RANKS, Sheet, drawing

LIMITS = {
    "The model states\ndo not fit": ["adapters, if they\nwill do (06)", "ZeRO, FSDP\n(04, 05)", "a pipeline\n(14)"],
    "The activations\ndo not fit": ["smaller passes\n(02)", "checkpointing\n(03)", "tensor or context\nparallel (13, 15)"],
    "It waits for\nthe network": ["more tokens in\na pass (12)", "no resharding;\nHSDP (05)", "a pipeline between\nnodes (14)"],
    "It misses\nthe deadline": ["more replicas\n(02)", "a faster card\n(12)", "more GPUs in a\nreplica (13 to 15)"],
    "It costs\ntoo much": ["no checkpointing,\nif it fits (12)", "more FLOPs for\nthe rent (12)", "fewer GPUs,\nkept busier (12)"],
}  # fmt: skip


@drawing(48)
def limits(s: Sheet) -> None:
    s.heading(12, 2.5, "the limit", align="center")
    s.heading(37.5, 2.5, "try first", align="center")
    s.heading(62.5, 2.5, "then", align="center")
    s.heading(87.5, 2.5, "and then", align="center")
    for row, (limit, remedies) in enumerate(LIMITS.items()):
        y = 5.5 + 8.5 * row
        s.chain(2, y, 6, 4.5, [(20, limit, RED), *((20.7, remedy, BLUE) for remedy in remedies)])
        if row:
            s.arrow((12, y - 2.5), (12, y), colour=GREY)


@drawing(27)
def budgets(s: Sheet) -> None:
    for node in range(2):
        x = 2 + 64 * node
        s.frame(x, 1, 32, 25, f"node {node}")
        for place in range(2):
            rank = 2 * node + place
            s.box(x + 3, 5 + 12.5 * place, 26, 6.5, f"rank {rank}: at most 14 MB", RANKS[rank])
        s.arrow((x + 16, 11.5), (x + 16, 17.5), colour=GREEN, both=True)
        s.note(x + 17.5, 14.5, "free", align="left")
    s.arrow((34, 14.5), (66, 14.5), colour=RED, both=True)
    s.text(50, 10.5, "at most 2.5 MB\nfrom each rank, in a step")
    s.note(50, 18.5, "the weights are 3.7 MB, and\nthe model states 14.7 MB")
