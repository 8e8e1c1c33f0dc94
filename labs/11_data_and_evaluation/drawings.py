"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, ORANGE, PINK

from ..common.drawing import RANKS, Sheet, drawing


@drawing(27)
def pipeline(s: Sheet) -> None:
    for x, words in [(2, "your file"), (37, "one text"), (74, "what the model gets")]:
        s.heading(x, 3, words)
    for y, words, colour in [
        (6, "system: Write the slip.", GREY),
        (12, "user: Two hats, Oslo.", GREY),
        (18, "assistant: Oslo | hats | 2", GREEN),
    ]:
        s.box(2, y, 23, 5, words, colour)
    s.arrow((25, 14.5), (37, 14.5))
    s.note(31, 11.5, "chat\ntemplate")
    s.box(37, 6, 26, 17)
    lines = [
        "<|im_start|>system",
        "Write the slip.<|im_end|>",
        "<|im_start|>user",
        "Two hats, Oslo.<|im_end|>",
        "<|im_start|>assistant",
        "Oslo | hats | 2<|im_end|>",
    ]
    for number, line in enumerate(lines):
        s.text(38.5, 8 + 2.6 * number, line, align="left", size=8.5)
    s.arrow((63, 14.5), (74, 14.5))
    s.note(68.5, 11.5, "tokenizer\nand mask")
    s.note(74, 7.5, "input_ids", align="left")
    s.cells(74, 9, 5, 4, [1, "...", 34, 2, 198], GREY, size=8)
    s.note(74, 16, "labels", align="left")
    s.cells(74, 17.5, 5, 4, [-100, "...", 34, 2, -100], [None, None, GREEN, GREEN, None], size=8)


@drawing(27)
def labels(s: Sheet) -> None:
    tokens = ["...", "<|im_start|>", "assistant", "↵", "Oslo", "...", "<|im_end|>", "↵"]
    written = [False] * 4 + [True] * 3 + [False]
    s.text(11, 8, "input_ids", align="right")
    s.cells(12, 6, 10.8, 4, tokens, GREY, size=8)
    s.text(11, 19, "labels", align="right")
    words = [token if has_loss else "-100" for token, has_loss in zip(tokens, written, strict=True)]
    s.cells(12, 17, 10.8, 4, words, [GREEN if has_loss else None for has_loss in written], size=8)
    for place in (3, 4, 5):
        s.arrow((17.3 + 10.8 * place, 10), (17.3 + 10.8 * (place + 1), 17), colour=GREEN)
    s.note(34, 13.5, "each position predicts the next label")
    for left, right, caption in [(22.8, 54.9, "the generation prompt"), (55.2, 87.3, "the model writes these")]:
        s.line((left, 5), (left, 4.2), (right, 4.2), (right, 5))
        s.note((left + right) / 2, 2.5, caption)
    s.note(82, 23.5, "the stop token too")


@drawing(33)
def packing(s: Sheet) -> None:
    lengths = [3, 10, 4, 7, 2, 4]
    colours = [BLUE, ORANGE, GREEN, PINK, "#7b68ee", "#b8a000"]
    s.heading(2, 3, "Padded: 60 tokens")
    for row, (length, colour) in enumerate(zip(lengths, colours, strict=True)):
        s.cells(
            2,
            6 + 4 * row,
            4,
            3.5,
            [*range(length), *[""] * (10 - length)],
            [colour] * length + [None] * (10 - length),
            8,
        )
    s.arrow((44, 12), (54, 12))
    s.heading(56, 3, "Packed: 30 tokens")
    for row, members in enumerate([[1], [3, 0], [2, 5, 4]]):
        positions = [position for member in members for position in range(lengths[member])]
        s.cells(
            56,
            6 + 4 * row,
            4,
            3.5,
            positions,
            [colours[member] for member in members for _ in range(lengths[member])],
            8,
        )
    s.note(
        56, 23, "A colour is an example, and a number is a position.\nAttention stays within a colour.", align="left"
    )


@drawing(25)
def validation(s: Sheet) -> None:
    for number in range(3):
        s.note(18 + 14 * number, 3, f"pass {number + 1}")
    shares = [
        (["row 0\n6 tokens", "row 2\n2 tokens", "row 4\n9 tokens"], "sum 17.0\n17 tokens"),
        (["row 1\n2 tokens", "row 3\n1 token", "a filler\n0 tokens"], "sum 9.0\n3 tokens"),
    ]
    for rank, (rows, total) in enumerate(shares):
        y = 5 + 8 * rank
        s.text(9.5, y + 3, f"rank {rank}", align="right")
        s.cells(11, y, 14, 6, rows, [None if "filler" in row else RANKS[rank] for row in rows])
        s.arrow((53, y + 3), (58, y + 3))
        s.box(58, y, 12, 6, total, RANKS[rank])
        s.arrow((70, y + 3), (80, 11 + 2 * rank))
    s.note(75.5, 5, "all-reduce")
    s.box(80, 8.5, 18, 7, "26.0 / 20 = 1.3", GREEN)
    s.note(89, 19.5, "the mean of the ranks'\nmeans would be 2.0")
    s.note(40, 22, "Only tokens that carry loss are counted. Under FSDP, each pass needs both ranks.")
