"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, ORANGE, RED

from ..common.drawing import Sheet, drawing


@drawing(31)
def triage(s: Sheet) -> None:
    questions = [
        ("Does it finish?", "The ranks disagree about a\ncollective, or one has died.\nFind where each rank is."),
        (
            "Does it equal\none process?",
            "The fault is in the parallelism.\nCompare gradients, data\nand learning rates.",
        ),
        (
            "Does it equal the\nsimplest version?",
            "The fault is in the data or the\nprecision. Take away padding,\npacking and 16 bits in turn.",
        ),
    ]
    for place, (question, advice) in enumerate(questions):
        x = 2 + 33 * place
        s.box(x + 4, 3, 22, 7, question, BLUE)
        s.arrow((x + 15, 10), (x + 15, 17))
        s.note(x + 16, 13.5, "no", align="left")
        s.box(x, 17, 30, 11, advice, ORANGE, 8.5)
        if place < 2:
            s.arrow((x + 26, 6.5), (x + 37, 6.5))
            s.note(x + 31.5, 4.7, "yes")


@drawing(26)
def hang(s: Sheet) -> None:
    s.note(50, 2.5, "each rank's collectives, in order: the n-th call of one meets the n-th call of the others")
    calls = ["all_reduce"] * 3
    for rank in range(3):
        y = 5.5 + 6.5 * rank
        s.text(9, y + 2.2, f"rank {rank}", align="right")
        s.cells(11, y, 13, 4.5, calls, GREEN)
        if rank == 1:
            s.box(50, y, 12.7, 4.5, "never called", None)
            s.text(65, y + 2.2, "is somewhere else, and says nothing", align="left", colour=RED)
        else:
            s.box(50, y, 12.7, 4.5, "all_reduce", ORANGE)
            s.text(65, y + 2.2, "waits, and later reports a time-out", align="left")


@drawing(33)
def packing(s: Sheet) -> None:
    for x, title in [(8, "One causal mask over the row"), (58, "A mask for each document")]:
        s.heading(x - 4, 2.5, title)
        for query in range(7):
            colours: list[str | None] = []
            for key in range(7):
                if key > query:
                    colours.append(None)
                elif (key < 4) == (query < 4):
                    colours.append(BLUE if query < 4 else GREEN)
                else:
                    colours.append(RED if x == 8 else None)
            s.cells(x, 6 + 3.6 * query, 3.6, 3.3, [""] * 7, colours)
    s.text(35, 25.8, "the second\ndocument reads\nthe first", align="left", colour=RED)
