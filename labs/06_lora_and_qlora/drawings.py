"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

import torch

from labkit.palette import BLUE, GREEN, GREY, ORANGE, RED

from ..common.drawing import Sheet, drawing


@drawing(37)
def lora(s: Sheet) -> None:
    s.box(2, 15, 9, 6, "x\n4096")
    s.arrow((11, 17), (34, 10))
    s.box(34, 2, 18, 18, "W, frozen\n\n4096 × 4096\n16.8 million", BLUE)
    s.arrow((52, 10), (78, 16.5))
    s.arrow((11, 19), (19, 29))
    s.box(19, 28.2, 18, 1.6, colour=ORANGE)
    s.text(28, 33.5, "A: 16 × 4096\nstarts at random")
    s.arrow((37, 29), (56, 29))
    s.note(46.5, 27, "only 16 values")
    s.box(56, 17.5, 1.6, 18, colour=ORANGE)
    s.text(59.5, 33.5, "B: 4096 × 16\nstarts at zero", align="left")
    s.arrow((57.6, 27), (78, 19.5))
    s.note(71, 25.5, "× α / r")
    s.chain(78, 15, 6, 5, [(6, "+", GREY), (9, "y\n4096", GREY)])


@drawing(38)
def nf4(s: Sheet) -> None:
    shares = torch.cat([torch.linspace(0.0322917, 0.5, 8), torch.linspace(0.5, 0.9677083, 9)[1:]])
    levels = torch.special.ndtri(shares) / torch.special.ndtri(shares[-1])
    spread = 1 / 2.6  # the largest of 64 weights is about 2.6 standard deviations

    def x_of(value: torch.Tensor) -> torch.Tensor:
        return 56 + 41 * value

    def y_of(value: torch.Tensor) -> torch.Tensor:
        return 22 - 19 * torch.exp(-0.5 * (value / spread) ** 2)

    edges = torch.cat([torch.tensor([-1.0]), (levels[1:] + levels[:-1]) / 2, torch.tensor([1.0])])
    for code in range(16):
        values = torch.linspace(edges[code], edges[code + 1], 20)
        s.axes.fill_between(x_of(values), y_of(values), 22, color=BLUE, alpha=0.25 if code % 2 else 0.45, linewidth=0)
        s.note(x_of(levels[code]).item(), 27, str(code))
    s.axes.plot(x_of(levels), [24.3] * 16, "o", color=BLUE, markersize=5)
    s.axes.plot(x_of(torch.linspace(-1, 1, 15)), [31] * 15, "o", color=ORANGE, markersize=5)
    for y, words in [(24.3, "NF4's levels"), (27, "their codes"), (31, "even, with a 0"), (35, "weight / scale")]:
        s.text(13, y, words, align="right", size=8.5)
    for value in (-1, -0.5, 0, 0.5, 1):
        s.text(56 + 41 * value, 35, f"{value:g}")
    s.note(
        14, 7, "How often each value occurs.\nAll the weights in one stripe\nbecome the level below it.", align="left"
    )


@drawing(27)
def double(s: Sheet) -> None:
    for y, words in [(5, "weights: 4-bit codes"), (14, "scales: 8-bit codes"), (23, "in fp32")]:
        s.text(21, y, words, align="right")
    for x in (23, 39, 55, 82):
        s.box(x, 3, 15, 4, "64 weights", BLUE)
        s.arrow((x + 7.5, 12), (x + 7.5, 7))
        s.box(x + 3, 12, 9, 4, "a scale", ORANGE)
        s.arrow((54 + (x - 50) / 4, 21), (x + 7.5, 16))
    s.text(76, 5, "...")
    s.text(76, 14, "256 in all")
    s.box(40, 21, 32, 4, "one scale for these 256 scales", GREEN)


@drawing(27)
def storage(s: Sheet) -> None:
    codes = [9, 3, 7, 15]  # the bytes 0x93 and 0x7F, which are the bfloat16 0x7F93
    s.heading(22, 3, "In a rank's shard")
    s.heading(70, 3, "After a GPU's copy")
    rows = [
        (7, "stored as uint8", ["a byte"] * 2, codes, [BLUE] * 4, GREEN),
        (18, "stored as bfloat16", ["a NaN: 0x7F93"], [15, 15, 7, 15], [RED, RED, BLUE, BLUE], RED),
    ]
    for y, label, before, copied, colours, verdict in rows:
        after = before if copied == codes else ["the GPU's NaN: 0x7FFF"]
        s.text(20, y + 3.6, label, align="right")
        s.cells(22, y, 6.5, 3.6, codes, BLUE)
        s.cells(22, y + 3.6, 26 / len(before), 3.6, before, GREY)
        s.arrow((49, y + 3.6), (69, y + 3.6))
        s.note(59, y + 1.6, "the same codes" if copied == codes else "other codes")
        s.cells(70, y, 6.5, 3.6, copied, colours)
        s.cells(70, y + 3.6, 26 / len(after), 3.6, after, verdict)
