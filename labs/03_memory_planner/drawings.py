"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, ORANGE

from ..common.drawing import Sheet, drawing


@drawing(28)
def mixed_precision(s: Sheet) -> None:
    s.frame(2, 2, 96, 10, "the model states, in fp32")
    s.frame(2, 16, 96, 10, "made as needed, in bf16")
    s.box(6, 5.7, 22, 5, "master weights: 4 bytes", BLUE)
    s.box(38, 5.7, 26, 5, "AdamW: 4 + 4 bytes", GREEN)
    s.box(74, 5.7, 21, 5, "gradients: 4 bytes", ORANGE)
    s.arrow((74, 8.2), (64, 8.2))
    s.arrow((38, 8.2), (28, 8.2))
    s.note(33, 6.3, "update")
    s.chain(
        16,
        19.7,
        5,
        6,
        [(18, "a copy of a weight", BLUE), (23, "forward and backward", GREY), (16, "its gradient", ORANGE)],
    )
    s.arrow((26, 10.7), (26, 19.7))
    s.note(27, 14, "round", align="left")
    s.arrow((80, 19.7), (80, 10.7))
    s.note(81, 14, "widen", align="left")


@drawing(41)
def stages(s: Sheet) -> None:
    parts = [("weights", BLUE, 1.5), ("gradients", ORANGE, 1.5), ("optimizer's state", GREEN, 3.4)]
    for rank in range(4):
        s.text(28 + 20 * rank, 2.5, f"rank {rank}")
    for stage, name in enumerate(["stage 0: DDP", "stage 1", "stage 2", "stage 3: FSDP"]):
        y = 5.0 + 8 * stage
        s.text(2, y + 3.3, name, align="left")
        for number, (_, colour, height) in enumerate(parts):
            is_sharded = stage >= 3 - number
            for rank in range(4):
                x = 19 + 20 * rank
                if is_sharded:
                    s.box(x, y, 18, height, colour=None)
                    s.box(x + 4.5 * rank, y, 4.5, height, colour=colour)
                else:
                    s.box(x, y, 18, height, colour=colour)
            y += height + 0.2
    for place, (name, key) in enumerate([*(part[:2] for part in parts), ("on other ranks", None)]):
        s.box(19 + 20 * place, 37.6, 2.5, 2, colour=key)
        s.note(22.3 + 20 * place, 38.6, name, align="left")


@drawing(28)
def layer(s: Sheet) -> None:
    s.heading(2, 2.5, "Attention")
    steps = [(8, "norm", GREY), (21, "q_proj [4096, 4096]\nk_proj [1024, 4096]\nv_proj [1024, 4096]", BLUE)]
    steps += [(20, "32 heads of 128,\non 8 keys and values", GREY), (20, "o_proj [4096, 4096]", BLUE), (7, "add", GREY)]
    s.chain(2, 4.5, 8, 5, steps)
    s.heading(2, 16.5, "MLP")
    steps = [(8, "norm", GREY), (25, "gate_proj [12288, 4096]\nup_proj [12288, 4096]", BLUE)]
    steps += [(15, "silu(gate) × up", GREY), (25, "down_proj [4096, 12288]", BLUE), (7, "add", GREY)]
    s.chain(2, 18.5, 7, 4, steps)


@drawing(34)
def attention(s: Sheet) -> None:
    for left, title in [(6, "Plain attention keeps every score"), (56, "Flash attention makes a tile at a time")]:
        s.heading(left - 4, 2.5, title)
        s.note(left + 11, 6, "keys")
        s.axes.text(left - 2, 19, "queries", rotation=90, ha="center", va="center", fontsize=8.5, color="#555555")
    for row in range(6):
        s.cells(6, 8 + 3.8 * row, 3.8, 3.5, [""] * 6, ORANGE)
        s.cells(
            56, 8 + 3.8 * row, 3.8, 3.5, [""] * 6, [ORANGE if (row, column) == (3, 1) else None for column in range(6)]
        )
        s.box(80, 8 + 3.8 * row, 1, 3.5, colour=ORANGE)
    s.text(31, 19, "tokens × tokens\nfor each head", align="left")
    s.text(83, 19, "and keeps one\nnumber for each\nquery and head", align="left")


@drawing(24)
def checkpointing(s: Sheet) -> None:
    for y, name in [(5, "without"), (14, "with")]:
        s.text(10, y + 2.5, name, align="right")
        for layer in range(4):
            x = 12 + 21.7 * layer
            is_there = name == "without" or layer == 2
            s.box(x, y, 4.5, 5, "input", BLUE, 7)
            s.box(
                x + 4.8, y, 15.5, 5, "all that is inside" if is_there else "dropped", ORANGE if is_there else None, 8.5
            )
    for layer in range(4):
        s.note(22 + 21.7 * layer, 2.7, f"layer {layer}")
    s.note(65.5, 21.5, "made again from its input, when backward gets here")
