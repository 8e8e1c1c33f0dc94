"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import GREEN, GREY

from ..common.drawing import RANKS, Sheet, drawing


@drawing(23)
def merge(s: Sheet) -> None:
    s.box(2, 8.5, 9, 6, "a query")
    for name, y, colour, total, share in [("A", 2, RANKS[0], 3, "× 3/4"), ("B", 14, RANKS[1], 1, "× 1/4")]:
        s.arrow((11, 11.5), (17, y + 3.5))
        s.chain(
            17,
            y,
            7,
            5,
            [
                (18, f"keys and values\nof block {name}", colour),
                (24, f"output $O_{name}$\nsum $e^{{\\ell_{name}}} = {total}$", colour),
            ],
        )
        s.arrow((64, y + 3.5), (78, 10.5 if name == "A" else 12.5))
        s.text(72, 4.5 if name == "A" else 18.5, share)
    s.box(78, 8, 20, 7, "output $O$\nsum $e^\\ell = 4$", GREEN)


@drawing(33)
def ring(s: Sheet) -> None:
    for rank in range(4):
        x = 16 + 21 * rank
        s.frame(x, 1, 15, 30.5, f"rank {rank}")
        s.box(x + 1.5, 4.5, 12, 4, f"queries {rank}", RANKS[rank])
        for hop in range(4):
            y, owner = 10.5 + 5.2 * hop, (rank - hop) % 4
            s.box(x + 1.5, y, 12, 4, f"K, V {owner}", RANKS[owner])
            if rank < 3 and hop < 3:
                s.arrow((x + 13.5, y + 2.5), (x + 22.5, y + 6.7), colour=GREY)
    s.text(14.5, 6.5, "stay", align="right")
    for hop in range(4):
        s.text(14.5, 12.5 + 5.2 * hop, f"after hop {hop}" if hop else "at first", align="right")


@drawing(36)
def zigzag(s: Sheet) -> None:
    for left, title, owners in [(10, "In order", [0, 0, 1, 1, 2, 2, 3, 3]), (60, "Zigzag", [0, 1, 2, 3, 3, 2, 1, 0])]:
        s.heading(left, 2, title)
        for row, owner in enumerate(owners):
            y = 4.5 + 3.4 * row
            s.note(left - 1, y + 1.55, f"rank {owner}", align="right")
            s.cells(left, y, 3.4, 3.1, [""] * (row + 1), RANKS[owner])
        s.note(left + 13.5, 33.7, "keys →")
        for rank in range(4):
            count = sum(row + 1 for row, owner in enumerate(owners) if owner == rank)
            s.text(left + 21, 6 + 2.6 * rank, f"rank {rank}: {count} blocks", align="left", size=8.5)


@drawing(27)
def ulysses(s: Sheet) -> None:
    for left, title, by_tokens in [
        (5, "some tokens of all heads", True),
        (41, "all tokens of some heads", False),
        (77, "and back", True),
    ]:
        s.text(left + 9, 2, title)
        for rank in range(4):
            if by_tokens:
                s.box(left, 4.5 + 4.5 * rank, 18, 4.2, f"rank {rank}", RANKS[rank], 8.5)
            else:
                s.box(left + 4.5 * rank, 4.5, 4.2, 17.7, str(rank), RANKS[rank], 8.5)
        s.note(left + 9, 24.5, "heads →")
    s.note(2.5, 13.5, "t\no\nk\ne\nn\ns")
    for x, words in [(24, "Q, K and V"), (60, "the output")]:
        s.arrow((x, 13.5), (x + 16, 13.5))
        s.text(x + 8, 11.3, "all-to-all")
        s.note(x + 8, 16, f"of {words}")
