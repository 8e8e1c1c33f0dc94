"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREY, ORANGE, RED

from ..common.drawing import RANKS, Sheet, drawing


@drawing(27)
def units(s: Sheet) -> None:
    s.frame(2, 2, 96, 19, "fully_shard(model) comes last, and takes what is left: the root unit")
    s.box(4, 9, 12, 8, "embedding", GREY)
    for layer in range(3):
        x = 19 + 21.5 * layer
        s.box(x, 6.5, 19.5, 12.5, colour=RANKS[layer])
        s.text(x + 9.75, 9, f"fully_shard(layer {layer})", size=8.5)
        s.cells(x + 1.2, 12, 8.7, 5, ["attention", "MLP"], RANKS[layer], 8)
    s.box(84, 9, 12, 8, "last norm\nand head", GREY)
    s.note(50, 24, "One all-gather makes a unit whole, and one reduce-scatter averages its gradients.")


@drawing(21)
def precision(s: Sheet) -> None:
    steps = [(14, "my shard\nfp32", BLUE), (17, "the whole layer\nbf16", ORANGE), (17, "its gradient\nbf16", ORANGE)]
    s.chain(2, 6, 7, 10.3, [*steps, (17, "my shard of the\naverage: fp32", BLUE)])
    for x, words in [
        (21, "round, then\nall-gather"),
        (48.5, "forward and\nbackward"),
        (76, "widen, then\nreduce-scatter"),
    ]:
        s.note(x, 3.3, words)
    s.line((89.5, 13), (89.5, 17), (9, 17))
    s.arrow((9, 17.2), (9, 13))
    s.note(49, 19, "AdamW updates the fp32 shard")
    s.note(34.8, 14.8, "param_dtype")
    s.note(77, 14.8, "reduce_dtype")


@drawing(28)
def resharding(s: Sheet) -> None:
    for y, words in [(3, "saved by 2 ranks"), (19, "loaded by 3 ranks")]:
        s.text(20, y + 3, words, align="right")
    for rank in range(2):
        s.box(22 + 38 * rank, 3, 37.5, 6, f"rank {rank}'s file: rows {6 * rank} to {6 * rank + 5}", RANKS[rank])
    for rank in range(3):
        s.box(22 + 25.33 * rank, 19, 24.8, 6, f"rank {rank}: rows {4 * rank} to {4 * rank + 3}")
    for x, rank in [(34, 0), (53.5, 0), (66, 1), (85, 1)]:
        s.arrow((x, 9), (x, 19), colour=RANKS[rank])
    s.note(11, 14, ".metadata says which\nrows are in which file")


@drawing(31)
def hsdp(s: Sheet) -> None:
    for node, y in enumerate((3, 19)):
        s.frame(2, y, 68, 10, f"node {node}")
        for place in range(4):
            x = 10.5 + 15 * place
            s.box(x, y + 2, 11, 6.5, f"rank {4 * node + place}\nquarter {place}", RANKS[place], 8.5)
            if place < 3:
                s.arrow((x + 11, y + 5.2), (x + 15, y + 5.2), both=True)
            if node == 0:
                s.arrow((x + 5.5, 11.5), (x + 5.5, 21), colour=RED, both=True)
    s.text(72, 7.5, "along a row: shard\nall-gather and reduce-scatter,\non the fast links", align="left", size=8.5)
    s.text(
        72,
        17,
        "down a column: replicate\nall-reduce a quarter of the\ngradient, on the slow links",
        align="left",
        colour=RED,
        size=8.5,
    )
