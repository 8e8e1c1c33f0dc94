"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import GREY, RED

from ..common.drawing import RANKS, Sheet, drawing


@drawing(33)
def mesh(s: Sheet) -> None:
    for row, y in enumerate((3, 20)):
        s.frame(2, y, 62, 11, "EP group")
        for column, x in enumerate((13, 43)):
            s.box(
                x,
                y + 1.5,
                19,
                8,
                f"rank {2 * row + column}\nexperts {4 * column} to {4 * column + 3}\n+ dense weights",
                RANKS[column],
                8.5,
            )
            if row == 0:
                s.arrow((x + 9.5, 12.5), (x + 9.5, 21.5), colour=RED, both=True)
                s.text(x + 10.7, 17, "DP group", align="left", colour=RED)
        s.arrow((32, y + 5.5), (43, y + 5.5), both=True)
        s.note(37.5, y + 3.5, "tokens")
    s.text(67, 8.5, "A row holds every expert\nonce, and swaps tokens.", align="left")
    s.text(67, 17, "A column holds the same experts,\nand adds up their gradients.", align="left", colour=RED)


@drawing(41)
def dispatch(s: Sheet) -> None:
    owner = {"a": 2, "b": 0, "c": 3, "d": 1, "e": 0, "f": 2, "g": 1, "h": 0}
    stages = {
        "tokens, with their experts": ["abcd", "efgh"],
        "sorted by expert": ["bdac", "ehgf"],
        "after the all-to-all": ["bdehg", "acf"],
        "sorted again, for the experts": ["behdg", "afc"],
    }
    for rank in range(2):
        s.frame(29 + 35 * rank, 2, 34, 33.5, f"rank {rank}, with experts {2 * rank} and {2 * rank + 1}")
    for stage, (words, held) in enumerate(stages.items()):
        y = (6, 12, 23.5, 29.5)[stage]
        s.text(27.5, y + 2, words, align="right", size=8.5)
        for rank, tokens in enumerate(held):
            labels = [f"{token} → {owner[token]}" for token in tokens]
            s.cells(30.5 + 35 * rank, y, 6.3, 4, labels, [RANKS[owner[token]] for token in tokens], 8)
    for start, end in [(36.8, 36.8), (49.4, 71.8), (75, 52.5), (87.5, 81.3)]:
        s.arrow((start, 16), (end, 23.5))
    s.note(63.5, 38.3, "The results go back up the same way, and are weighted and added at home.")


@drawing(26)
def gradients(s: Sheet) -> None:
    for row, y in enumerate((3, 15)):
        for column in range(2):
            rank = 2 * row + column
            s.box(2, y + 4.5 * column, 16, 3.8, f"rank {rank}'s loss", RANKS[rank])
            s.arrow((18, y + 1.9 + 4.5 * column), (30, y + 3.3 + 1.6 * column))
        s.box(
            30, y + 1, 27, 6.4, f"expert 0 on rank {2 * row}, after backward\n$g_{2 * row} + g_{2 * row + 1}$", GREY, 8
        )
        s.arrow((57, y + 4.2), (70, 12 + 2.4 * row))
    s.box(70, 9, 28, 8.4, "summed over the DP group\n$g_0 + g_1 + g_2 + g_3$")
    s.note(84, 21, "four ranks' losses,\nfrom a group of two")
