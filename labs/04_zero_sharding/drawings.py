"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, ORANGE, PINK, RED

from ..common.drawing import Sheet, drawing


@drawing(25)
def update_between(s: Sheet) -> None:
    def grid(x: float, y: float, colour: str, *, sharded: bool) -> None:
        for rank in range(3):
            s.cells(
                x,
                y + 2.3 * rank,
                3,
                2,
                [""] * 3,
                [colour if chunk == rank or not sharded else None for chunk in range(3)],
            )

    rows = {
        "DDP": [
            (ORANGE, False, "reduce-scatter"),
            (RED, True, "all-gather"),
            (RED, False, "update all"),
            (BLUE, False, ""),
        ],
        "ZeRO": [
            (ORANGE, False, "reduce-scatter"),
            (RED, True, "update a third"),
            (BLUE, True, "all-gather"),
            (BLUE, False, ""),
        ],
    }
    for y, (name, steps) in zip((2, 12), rows.items(), strict=True):
        s.heading(2, y + 3.3, name)
        for place, (colour, sharded, then) in enumerate(steps):
            x = 11 + 26 * place
            grid(x, y, colour, sharded=sharded)
            if then:
                s.arrow((x + 9.5, y + 4.3), (x + 25.3, y + 4.3))
                s.text(x + 17.3, y + 2.3, then)
    s.note(2, 22.5, "a row for each rank", align="left")
    for x, name, colour in [
        (25, "its own gradient", ORANGE),
        (49, "the average gradient", RED),
        (77, "the new weights", BLUE),
    ]:
        s.box(x, 21.5, 2.5, 2, colour=colour)
        s.note(x + 3.3, 22.5, name, align="left")


@drawing(35)
def holdings(s: Sheet) -> None:
    for stage in (1, 2, 3):
        x = 17 + 28 * (stage - 1)
        s.frame(x - 1.5, 2, 26, 27, f"stage {stage}")
        for part, (colour, first_sharded) in enumerate([(BLUE, 3), (ORANGE, 2), (GREEN, 1)]):
            for layer in range(4):
                is_whole = stage < first_sharded or (layer == 1 and colour != GREEN)
                is_there = colour != ORANGE or layer >= 1  # backward has not reached the first layer yet
                top = 6 + 7.6 * part + 1.6 * layer
                s.cells(
                    x,
                    top,
                    5.8,
                    1.3,
                    [""] * 4,
                    [colour if is_there and (is_whole or chunk == 0) else None for chunk in range(4)],
                )
    for part, name in enumerate(["weights", "gradients", "AdamW's\nmeans"]):
        s.text(13.5, 9 + 7.6 * part, name, align="right")
    s.note(56, 32, "What rank 0 of 4 holds while backward is in the second layer. Each line is one layer.")


@drawing(27)
def stage3(s: Sheet) -> None:
    s.heading(2, 3, "Forward, for each layer")
    s.chain(2, 5.5, 6, 4, [(20, "all-gather W", GREEN), (27, "compute the output", BLUE), (10, "free W", None)])
    s.heading(2, 16, "Backward, for each layer")
    steps = [
        (20, "all-gather W again", GREEN),
        (27, "compute the gradients\nof the input and of W", BLUE),
        (10, "free W", None),
    ]
    s.chain(2, 18.5, 6, 4, [*steps, (27, "reduce-scatter W's gradient,\nand free that too", PINK)])
