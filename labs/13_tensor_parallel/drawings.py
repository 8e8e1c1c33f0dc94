"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import GREY, RED

from ..common.drawing import RANKS, Sheet, drawing


@drawing(41)
def cuts(s: Sheet) -> None:
    s.heading(2, 2, "By columns: a whole input, and a slice of the output")
    s.box(4, 7.5, 18, 6, "$X$")
    s.text(25, 10.5, "@", size=11)
    s.cells(28, 4.5, 8, 12, ["$A_0$", "$A_1$"], RANKS[:2])
    s.text(47, 10.5, "=", size=11)
    s.cells(50, 7.5, 8, 6, ["$XA_0$", "$XA_1$"], RANKS[:2])
    s.note(70, 10.5, "side by side, with no message", align="left")

    s.heading(2, 21.5, "By rows: a slice of the input, and a partial sum of the output")
    s.cells(4, 27, 9, 6, ["$X_0$", "$X_1$"], RANKS[:2])
    s.text(25, 30, "@", size=11)
    for rank in range(2):
        s.box(28, 24 + 6.1 * rank, 15.7, 5.8, f"$A_{rank}$", RANKS[rank])
        s.box(50 + 20 * rank, 27, 15.7, 6, f"$X_{rank}A_{rank}$", RANKS[rank])
    s.text(47, 30, "=", size=11)
    s.text(67.8, 30, "+", size=11, colour=RED)
    s.text(67.8, 35.3, "an all-reduce", colour=RED)
    s.note(2, 39, "Blue is on rank 0, orange on rank 1, and grey on both.", align="left")


@drawing(27)
def conjugates(s: Sheet) -> None:
    s.box(2, 6.5, 7, 6, "$X$")
    s.box(13, 2, 6, 15, "$f$", RED, 11)
    s.box(81, 2, 6, 15, "$g$", RED, 11)
    s.box(91, 6.5, 7, 6, "$Y$")
    s.arrow((9, 9.5), (13, 9.5))
    s.arrow((87, 9.5), (91, 9.5))
    for rank, y in enumerate((2, 11)):
        s.chain(
            23,
            y,
            6,
            4,
            [
                (17, f"columns of\nrank {rank}", RANKS[rank]),
                (12, "activation", RANKS[rank]),
                (17, f"rows of\nrank {rank}", RANKS[rank]),
            ],
        )
        s.arrow((19, y + 3), (23, y + 3))
        s.arrow((77, y + 3), (81, y + 3))
    s.text(16, 22, "forward: nothing\nbackward: all-reduce")
    s.text(84, 22, "forward: all-reduce\nbackward: nothing")
    s.note(50, 22, "no message in between")


@drawing(33)
def heads(s: Sheet) -> None:
    for rank, x in enumerate((17, 58)):
        s.frame(x, 1, 40, 23, f"rank {rank}")
        s.cells(x + 2, 4.5, 9, 4, [4 * rank + i for i in range(4)], RANKS[rank])
        for pair in range(2):
            s.box(x + 6.5 + 18 * pair, 11.5, 8.7, 4, str(2 * rank + pair), RANKS[rank])
            for side in (0, 9):
                s.line((x + 6.4 + 18 * pair + side, 8.5), (x + 10.8 + 18 * pair, 11.5), colour=GREY)
            s.arrow((x + 10.8 + 18 * pair, 15.5), (x + 10.8 + 18 * pair, 18.5))
        s.box(x + 2, 18.5, 35.7, 4, "its rows of o", RANKS[rank])
        s.arrow((x + 20, 22.5), (51 + 13 * rank, 27.5))
    s.text(15.5, 6.5, "query heads", align="right")
    s.text(15.5, 13.5, "key and\nvalue heads", align="right")
    s.box(45, 27.5, 25, 4, "one all-reduce", RED)


@drawing(35)
def vocabulary(s: Sheet) -> None:
    y: float
    s.heading(2, 2, "The embedding of the ids 1, 6, 2")
    for rank, (y, words) in enumerate([(5, ["row 1", "0", "row 2"]), (11, ["0", "row 6", "0"])]):
        s.text(2, y + 2.2, f"rank {rank}: words {4 * rank} to {4 * rank + 3}", align="left")
        s.cells(26, y, 8, 4.4, words, [None if word == "0" else RANKS[rank] for word in words])
        s.arrow((50, y + 2.2), (70, 9.4 + 1.6 * rank))
    s.text(60, 5, "sum", colour=RED)
    s.cells(70, 8, 8, 4.4, ["row 1", "row 6", "row 2"], [RANKS[0], RANKS[1], RANKS[0]])

    s.heading(2, 19.5, "The loss of one token, whose label is 6")
    for rank, y in enumerate((22.5, 28.5)):
        s.text(2, y + 2.2, f"rank {rank}'s logits", align="left")
        s.cells(26, y, 6, 4.4, [f"$z_{4 * rank + i}$" for i in range(4)], RANKS[rank])
        s.arrow((50, y + 2.2), (62, 26.9 + 1.6 * rank))
    s.box(62, 22.5, 32, 10.4, "the largest logit\nthe sum of the exponentials\nthe label's logit, $z_6$", RED)


@drawing(39)
def sequence(s: Sheet) -> None:
    ways = [
        (2, "Tensor parallelism", "$f$", "$g$:\nall-reduce"),
        (21, "With sequence parallelism", "all-gather", "reduce-\nscatter"),
    ]
    for top, title, opens, closes in ways:
        s.heading(2, top, title)
        s.box(24, top + 3, 11, 12, opens, RED)
        s.box(65, top + 3, 11, 12, closes, RED)
        for rank, y in enumerate((top + 3, top + 9.5)):
            tokens, colour = ("all tokens", GREY) if top == 2 else ("half the tokens", RANKS[rank])
            s.box(2, y, 18, 5.5, f"norm\n{tokens}", colour, 8.5)
            s.box(39, y, 22, 5.5, "half of the block\nall tokens", RANKS[rank], 8.5)
            s.box(80, y, 18, 5.5, f"residual stream\n{tokens}", colour, 8.5)
            for x in (20, 35, 61, 76):
                s.arrow((x, y + 2.75), (x + 4, y + 2.75))


@drawing(31)
def mesh(s: Sheet) -> None:
    for row, y in enumerate((2, 18)):
        s.frame(2, y, 64, 11, f"batch {row}")
        for column, x in enumerate((12, 44)):
            s.box(x, y + 1.5, 20, 8, f"rank {2 * row + column}\nshard {row} of slice {column}", RANKS[column], 8.5)
            if row == 0:
                s.arrow((x + 10, 11.5), (x + 10, 19.5), colour=RED, both=True)
                s.text(x + 11.2, 15.5, "FSDP: weights", align="left", colour=RED)
        s.arrow((32, y + 6), (44, y + 6), both=True)
        s.note(38, y + 3.8, "activations")
    s.text(69, 7.5, "A row is a TP group:\none batch, in one node.", align="left")
    s.text(69, 23.5, "A column shares one slice,\nand can span nodes.", align="left", colour=RED)
