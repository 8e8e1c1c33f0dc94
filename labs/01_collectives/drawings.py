"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

import math

from labkit.palette import BLUE, GREEN, ORANGE, RED

from ..common.drawing import RANKS, Sheet, drawing


@drawing(33)
def nodes(s: Sheet) -> None:
    for node, x in enumerate((2, 54)):
        s.frame(x, 2, 44, 20, f"node {node}")
        s.box(x + 2, 6, 40, 4, "inside a node: NVLink, 450 GB/s for each GPU", GREEN, 8.5)
        for card in range(4):
            left = x + 2 + 10.3 * card
            s.line((left + 4.5, 10), (left + 4.5, 14), colour=GREEN, width=9)
            s.box(left, 14, 9, 6, f"rank {4 * node + card}", BLUE)
            s.line((left + 4.5, 20), (left + 4.5, 26), colour=ORANGE, width=1)
    s.box(
        4, 26, 92, 4.5, "between nodes: a network, 50 GB/s for each GPU in a good cluster, and often far less", ORANGE
    )


@drawing(37)
def ring(s: Sheet) -> None:
    s.heading(2, 3, "Everything through rank 0")
    s.box(19, 16, 10, 5, "rank 0", RED)
    for rank, (x, y) in enumerate([(3, 7), (35, 7), (3, 26), (35, 26)], 1):
        s.box(x, y, 10, 5, f"rank {rank}", BLUE)
        s.arrow(
            (13 if x < 19 else 35, y + (5 if y < 16 else 0)), (19 if x < 19 else 29, 16 if y < 16 else 21), both=True
        )
    s.note(24, 34.5, "one rank's link carries all the tensors")
    s.heading(54, 3, "A ring")

    def at(turn: float) -> tuple[float, float]:
        return 76 + 16 * math.sin(2 * math.pi * turn / 5), 20 - 11.5 * math.cos(2 * math.pi * turn / 5)

    for rank in range(5):
        across, down = at(rank)
        s.box(across - 4.5, down - 2.2, 9, 4.4, f"rank {rank}", BLUE)
    for start, end in [
        ((81, 9), (90, 14)),
        ((91.5, 19), (87.5, 27)),
        ((80.5, 30), (71.5, 30)),
        ((64.5, 27), (60.5, 19)),
        ((62, 14), (71, 9)),
    ]:
        s.arrow(start, end, bend=-0.2)
    s.note(76, 20, "each passes one\nchunk to its right")
    s.note(76, 34.5, "every link carries the same small load")


@drawing(27)
def two_levels(s: Sheet) -> None:
    for node, y in enumerate((2, 16)):
        s.frame(2, y, 62, 9.5, f"node {node}")
        for place in range(3):
            x = 12 + 18 * place
            s.box(x, y + 2.5, 11, 5, f"rank {3 * node + place}", RANKS[place])
            if place < 2:
                s.arrow((x + 11, y + 5), (x + 18, y + 5), colour=GREEN, both=True)
            if node == 0:
                s.arrow((x + 5.5, 9.5), (x + 5.5, 18.5), colour=RED, both=True)
    s.text(67, 7, "messages inside a node: fast", align="left")
    s.text(67, 14, "between nodes: slow, so all\nthe ranks should share them", align="left", colour=RED)
