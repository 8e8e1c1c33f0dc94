"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import GREY

from ..common.drawing import RANKS, Sheet, drawing


@drawing(30)
def ranks(s: Sheet) -> None:
    s.box(2, 11, 16, 8, "a launcher\nstarts train.py\ntwice")
    for rank, y in enumerate((2, 18)):
        s.arrow((18, 13.5 + 3 * rank), (27, y + 5))
        s.frame(27, y, 56, 10, f"rank {rank}: a process, with memory of its own")
        s.cells(
            29,
            y + 3.6,
            17.4,
            5,
            ["the same code", "its own model", "its own examples"],
            [GREY, RANKS[rank], RANKS[rank]],
        )
        s.line((83, y + 5), (86, y + 5))
        s.box(86, y + 2, 12, 6, f"GPU {rank},\nor a core")
    s.arrow((55, 12), (55, 18), both=True)
    s.note(57, 15, "messages, and nothing else", align="left")


@drawing(27)
def data_parallel(s: Sheet) -> None:
    s.note(7, 2.5, "8 examples")
    for rank, y in enumerate((5, 16)):
        for example in range(4):
            s.box(2, y + 2.1 * example - 0.2, 10, 1.8, colour=RANKS[rank])
        s.arrow((12, y + 4), (17, y + 4))
        s.chain(
            17, y + 1, 6, 5, [(16, f"rank {rank}:\nthe whole model", RANKS[rank]), (12, "its\ngradient", RANKS[rank])]
        )
        s.arrow((50, y + 4), (58, 13 + 3 * rank))
        s.arrow((71, 13 + 3 * rank), (79, y + 4))
        s.box(79, y + 1, 19, 6, f"rank {rank} makes\nthe same update", RANKS[rank])
    s.box(58, 11, 13, 7, "average")


@drawing(27)
def global_batch(s: Sheet) -> None:
    for turn in range(3):
        s.note(21 + 19 * turn, 3, f"forward pass {turn + 1}")
        for rank in range(2):
            first = 8 * turn + 4 * rank
            s.cells(13 + 19 * turn, 5.5 + 6 * rank, 4, 4.5, range(first, first + 4), RANKS[rank])
    for rank in range(2):
        s.text(11, 7.7 + 6 * rank, f"rank {rank}", align="right")
    s.arrow((69, 10.7), (77, 10.7))
    s.box(77, 6.7, 21, 8, "one step:\none update\nof the weights")
    s.line((13, 18), (13, 19), (66.7, 19), (66.7, 18))
    s.text(40, 22.5, "global batch = batch 4 × world size 2 × grad_accum 3 = 24 examples")
