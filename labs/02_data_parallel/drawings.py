"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, ORANGE, PINK, SKY

from ..common.drawing import RANKS, Sheet, drawing


@drawing(30)
def sampler(s: Sheet) -> None:
    order = [4, 1, 7, 5, 3, 9, 0, 8, 6, 2, 4, 1]
    s.text(24, 5, "every rank shuffles alike", align="right")
    s.cells(26, 3, 6, 4, order, [RANKS[place % 3] for place in range(12)])
    s.line((86, 7.8), (86, 8.5), (97.7, 8.5), (97.7, 7.8))
    s.note(90, 11.5, "repeated, so\nthat 3 divides")
    s.arrow((38, 8), (38, 13))
    s.note(40, 10.5, "dealt out like cards", align="left")
    for rank in range(3):
        s.text(24, 16 + 5 * rank, f"rank {rank} keeps", align="right")
        s.cells(26, 14 + 5 * rank, 6, 4, order[rank::3], RANKS[rank])


@drawing(37)
def buckets(s: Sheet) -> None:
    layers = [f"layer {n}" for n in range(6, 0, -1)]
    for y, title in [(3, "One message for each tensor, after backward"), (19, "Buckets, sent as they fill")]:
        s.heading(2, y, title)
        s.text(12, y + 4.7, "backward", align="right")
        s.text(12, y + 10.7, "all-reduce", align="right")
    s.cells(14, 5.7, 7.5, 4, layers, BLUE, 8)
    s.cells(59, 11.7, 5.2, 4, range(6, 0, -1), ORANGE)
    s.box(90.5, 5.7, 7.5, 4, "update", size=8)
    s.cells(14, 21.7, 7.5, 4, layers, [GREEN, GREEN, PINK, PINK, SKY, SKY], 8)
    for number, colour in enumerate([GREEN, PINK, SKY]):
        s.box(29 + 15 * number, 27.7, 8.5, 4, f"bucket {number}", colour, 8)
        s.arrow((25 + 15 * number, 25.7), (29 + 15 * number, 29.7), bend=0.3)
    s.box(68, 21.7, 7.5, 4, "update", size=8)
    s.arrow((14, 34.5), (98, 34.5), colour=GREY)
    s.note(12, 34.5, "time", align="right")


@drawing(31)
def torchrun(s: Sheet) -> None:
    for node, x in enumerate((2, 52)):
        s.frame(x, 2, 46, 21, f"node {node}")
        s.box(x + 11, 4, 28, 4, "torchrun --nproc-per-node 2")
        for local in range(2):
            left = x + 3 + 22 * local
            s.arrow((x + 20 + 8 * local, 8), (left + 9, 12))
            s.box(
                left, 12, 18, 9, f"RANK={2 * node + local}\nLOCAL_RANK={local}\nWORLD_SIZE=4", RANKS[2 * node + local]
            )
            s.arrow((left + 9, 21), (left + 9, 25.5), colour=GREY)
    s.box(5, 25.5, 90, 4, "init_process_group: all four meet at MASTER_ADDR and MASTER_PORT")
