"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, ORANGE, RED

from ..common.drawing import Sheet, drawing


@drawing(33)
def three_products(s: Sheet) -> None:
    rows = [
        ("forward", ("input", GREEN), ("weight", BLUE), ("output", GREEN), "2 FLOPs"),
        ("backward", ("output's\ngradient", ORANGE), ("weightᵀ", BLUE), ("input's\ngradient", ORANGE), "2 FLOPs"),
        ("", ("inputᵀ", GREEN), ("output's\ngradient", ORANGE), ("weight's\ngradient", RED), "2 FLOPs, or 0 if frozen"),
    ]
    s.note(72, 2.5, "for each weight and each token", align="left")
    for place, (name, left, right, result, cost) in enumerate(rows):
        y = 5 + 9 * place
        s.heading(2, y + 3.5, name)
        for x, (words, colour) in zip((16, 34, 52), (left, right, result), strict=True):
            s.box(x, y, 13, 7, words, colour)
        s.text(31.5, y + 3.5, "@", size=11)
        s.text(49.5, y + 3.5, "=", size=11)
        s.text(72, y + 3.5, cost, align="left")
    s.line((2, 13), (98, 13), colour=GREY, width=0.6)


@drawing(40)
def roofline(s: Sheet) -> None:
    s.arrow((12, 34), (96, 34))
    s.arrow((12, 34), (12, 2))
    s.note(54, 37.5, "arithmetic intensity: FLOPs for each byte moved (logarithmic)")
    s.note(6, 17, "FLOPs\na second\n(log.)")
    s.line((14, 32), (60, 9), colour=ORANGE, width=2.5)
    s.line((60, 9), (94, 9), colour=BLUE, width=2.5)
    s.line((60, 9), (60, 34), colour=GREY, width=0.8)
    s.text(29, 13.5, "memory-bound:\nbandwidth × intensity")
    s.text(78, 5.8, "compute-bound: the peak")
    s.note(61, 31.5, "the ridge: 295 on an H100", align="left")
    for x, y, words in [
        (20, 30.6, "norms, AdamW"),
        (40, 20.8, "a product\non 16 tokens"),
        (74, 11.5, "a product\non 4,096 tokens"),
    ]:
        s.box(x - 0.7, y - 0.7, 1.4, 1.4, colour=GREEN)
        s.text(x + 1.8, y + (1.4 if "\n" in words else 0.4), words, align="left")


@drawing(33)
def overlap(s: Sheet) -> None:
    gather = 12.0
    for y, title, computing in [
        (2, "Many tokens: all but the first all-gather is hidden", 17.5),
        (18, "Few tokens: the network sets the pace", 5.0),
    ]:
        s.heading(2, y, title)
        s.note(2, y + 4.7, "computes", align="left")
        s.note(2, y + 9.7, "gathers", align="left")
        gather_starts = free_at = 13.0
        for layer in range(1, 5):
            starts = max(gather_starts + gather, free_at)
            s.box(gather_starts, y + 7.7, gather - 0.3, 4, f"layer {layer}", ORANGE)
            if starts > free_at:
                s.box(free_at, y + 2.7, starts - free_at - 0.3, 4, "waits", None, 8)
            s.box(starts, y + 2.7, computing - 0.3, 4, f"layer {layer}" if computing > 9 else str(layer), BLUE)
            gather_starts, free_at = starts, starts + computing
