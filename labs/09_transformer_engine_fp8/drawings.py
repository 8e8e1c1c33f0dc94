"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, INK, ORANGE, RED

from ..common.drawing import Sheet, drawing


@drawing(31)
def bits(s: Sheet) -> None:
    formats = [
        ("fp32", 8, 23, "3e38"),
        ("bf16", 8, 7, "3e38"),
        ("fp16", 5, 10, "65,504"),
        ("E5M2", 5, 2, "57,344"),
        ("E4M3", 4, 3, "448"),
    ]
    s.note(92, 2.5, "largest value")
    for row, (name, exponent, mantissa, largest) in enumerate(formats):
        y = 4.5 + 4.3 * row
        s.text(9, y + 1.6, name, align="right")
        colours = [GREY] + [BLUE] * exponent + [ORANGE] * mantissa
        s.cells(10.5, y, 2.3, 3.2, [""] * len(colours), colours)
        s.text(97, y + 1.6, largest, align="right")
    for x, words, colour in [
        (10.5, "sign", GREY),
        (22, "exponent: the range", BLUE),
        (48, "mantissa: the precision", ORANGE),
    ]:
        s.box(x, 27.5, 2, 2, colour=colour)
        s.note(x + 3, 28.5, words, align="left")


@drawing(29)
def blocks(s: Sheet) -> None:
    s.heading(2, 3, "One scale for the tensor")
    s.heading(52, 3, "MXFP8: a scale for every 32 values")
    s.box(2, 6, 36, 17.7, "every value is divided\nby the outlier's scale", RED)
    s.box(39.5, 12.8, 6, 4, "fp32", GREEN, 8)
    for row in range(4):
        for column in range(3):
            x, y = 52 + 15.5 * column, 6 + 4.6 * row
            has_outlier = (row, column) == (0, 0)
            s.box(x, y, 11.5, 3.9, "" if has_outlier else "32 values", RED if has_outlier else BLUE, 8)
            s.box(x + 11.7, y, 3, 3.9, "$2^e$", GREEN, 8)
    for x in (6, 56):
        s.axes.plot([x], [8], "*", color=INK, markersize=11, zorder=5)
    s.note(20, 26.5, "the outlier, ★, can harm them all")
    s.note(75, 26.5, "it can harm only its own block")


@drawing(28)
def products(s: Sheet) -> None:
    def matrix(x: float, words: str, colour: str, *, across: bool) -> None:
        for stripe in range(4):
            if across:
                s.box(x, 8 + 3 * stripe, 12, 2.7, colour=colour)
            else:
                s.box(x + 3 * stripe, 8, 2.7, 11.7, colour=colour)
        s.text(x + 6, 22, words)

    products = [
        ("Forward: y", "x", BLUE, "Wᵀ", GREEN, "inputs"),
        ("Gradient of x", "dy", ORANGE, "W", GREEN, "outputs"),
        ("Gradient of W", "dyᵀ", ORANGE, "x", BLUE, "tokens"),
    ]
    for place, (title, left, left_colour, right, right_colour, summed) in enumerate(products):
        x = 2 + 34 * place
        s.heading(x, 4, title)
        matrix(x, left, left_colour, across=True)
        s.text(x + 14, 14, "@")
        matrix(x + 16, right, right_colour, across=False)
        s.note(x + 14, 25.5, f"blocks run along the {summed}")


@drawing(22)
def aligned(s: Sheet) -> None:
    s.text(20, 5, "counts: 3, 0, 5", align="right")
    s.cells(22, 3, 6.3, 4, "aaaccccc", [BLUE] * 3 + [GREEN] * 5)
    s.text(20, 15, "sizes: 4, 0, 8", align="right")
    s.cells(22, 13, 6.3, 4, "aaa0ccccc000", [BLUE] * 3 + [None] + [GREEN] * 5 + [None] * 3)
    s.note(20, 19.3, "places", align="right")
    for row, place in enumerate([0, 1, 2, 4, 5, 6, 7, 8]):
        s.arrow((25 + 6.3 * row, 7), (25 + 6.3 * place, 13))
        s.note(25 + 6.3 * place, 19.3, str(place))
