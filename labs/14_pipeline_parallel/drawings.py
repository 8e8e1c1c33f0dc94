"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, ORANGE, RED

from ..common.drawing import RANKS, Sheet, drawing


@drawing(22)
def stages(s: Sheet) -> None:
    held = [["embed", "0", "1"], ["2", "3", "4"], ["5", "6", "head"]]
    for rank, parts in enumerate(held):
        x = 1 + 36.5 * rank
        s.frame(x, 2, 25, 14, f"rank {rank}")
        s.cells(x + 1, 6, 7.8, 8.5, [part if len(part) > 1 else f"layer\n{part}" for part in parts], RANKS[rank], 8.5)
        if rank < 2:
            s.arrow((x + 25, 8), (x + 36.5, 8))
            s.arrow((x + 36.5, 12.5), (x + 25, 12.5), colour=RED)
            s.text(x + 30.7, 6, "activations", size=8)
            s.text(x + 30.7, 14.5, "gradients", colour=RED, size=8)
    s.note(50, 19.3, "Each message is [batch, tokens, hidden]. Each rank has an autograd graph of its own.")


@drawing(27)
def deadlock(s: Sheet) -> None:
    for left, title, verb, colour in [
        (2, "send: each waits for the other", "send", RED),
        (54, "isend: each goes on", "isend", GREEN),
    ]:
        s.heading(left, 2, title)
        for rank, (sends, gets) in enumerate([("F1's output", "B0's gradient"), ("B0's gradient", "F1's output")]):
            x = left + 27 * rank
            s.note(x + 8.5, 6, f"rank {rank}")
            s.box(x, 8, 17, 6, f"{verb}\n{sends}", colour, 8.5)
            s.box(x, 19, 17, 6, f"recv\n{gets}", None if verb == "send" else GREEN, 8.5)
            if verb == "send":
                s.text(x + 8.5, 16.5, "never returns", colour=RED, size=8.5)
            else:
                s.arrow((x + 8.5, 14), (x + 8.5, 19))
        s.arrow((left + 17, 11), (left + 27, 22), colour=GREY)
        s.arrow((left + 27, 11), (left + 17, 22), colour=GREY)


@drawing(28)
def two_ideas(s: Sheet) -> None:
    s.heading(2, 2, "Interleave: twice round the ranks")
    for rank in range(4):
        s.frame(1.5 + 12 * rank, 5, 10, 21, f"rank {rank}")
    for lap, y in enumerate((9.5, 20)):
        s.chain(2.5, y, 4.5, 4, [(8, f"stage {4 * lap + rank}", RANKS[rank]) for rank in range(4)])
    s.line((42.5, 14), (42.5, 17), (6.5, 17))
    s.arrow((6.5, 17), (6.5, 20))

    s.heading(55, 2, "Split backward in two")
    s.box(55, 12, 13, 7, "output's\ngradient", BLUE)
    for y, words, colour, remark in [
        (6, "B: input's gradient", ORANGE, "the stage before waits for it"),
        (17.5, "W: weights' gradient", GREEN, "only the optimizer needs it"),
    ]:
        s.box(74, y, 23, 5, words, colour)
        s.note(85.5, y + 7, remark)
        s.arrow((68, 15.5), (74, y + 2.5))
