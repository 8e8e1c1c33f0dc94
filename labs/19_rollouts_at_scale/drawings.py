"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, ORANGE

from ..common.drawing import Sheet, drawing


@drawing(36)
def decode(s: Sheet) -> None:
    for x, title in [(25.5, "tokens in"), (53, "the pass reads"), (82, "the KV cache afterwards")]:
        s.text(x, 2, title)
    cached = ["3", "1", "2", "=", "1", "2", "3"]
    for number, name in enumerate(["prefill", "decode step 1", "decode step 2", "decode step 3"]):
        y, old = 5 + 6.8 * number, 3 + number if number else 0
        new = cached[old : 4 + number]
        s.text(15, y + 2.5, name, align="right")
        s.cells(35 - 4.5 * len(new), y, 4.5, 5, new, GREEN)
        s.arrow((35, y + 2.5), (39, y + 2.5))
        s.box(39, y, 25, 5, f"all weights + {old} entries" if old else "all weights", BLUE, 8.5)
        s.arrow((64, y + 2.5), (68, y + 2.5))
        s.cells(68, y, 4.4, 5, cached[: 4 + number], [GREY] * old + [GREEN] * len(new))
    s.note(50, 34, "Each pass also chooses one new token, which is the input of the next pass.")


@drawing(31)
def two_sides(s: Sheet) -> None:
    for rank in range(2):
        x = 1 + 21 * rank
        s.frame(x, 1, 20, 28, f"rank {rank}: trainer")
        s.box(x + 1.5, 5, 17, 6, f"fp32 shard {rank}", BLUE)
        s.box(x + 1.5, 12.5, 17, 15, "gradients,\noptimizer,\nactivations", GREY)
    s.frame(76, 1, 23, 28, "rank 2: generator")
    s.box(77.5, 5, 20, 6, "whole bf16 copy", BLUE)
    s.box(77.5, 12.5, 20, 15, "KV cache", GREEN)
    s.arrow((42, 9.5), (76, 9.5))
    s.cells(50, 4, 6, 4, [""] * 3, BLUE)
    s.note(59, 12.5, "weights, gathered into buckets")
    s.arrow((76, 21), (42, 21))
    s.note(59, 25, "rollouts: token ids, advantages\nand log-probabilities")


@drawing(43)
def overlap(s: Sheet) -> None:
    for top, title in [(2, "Synchronous"), (23, "One step behind")]:
        s.heading(1, top, title)
        s.text(12, top + 5.7, "generator", align="right")
        s.text(12, top + 13, "trainers", align="right")
    for batch in range(3):
        s.box(14 + 28 * batch, 4.5, 13.6, 6.4, f"batch {batch}\nfrom v{batch}", GREEN, 8.5)
        s.box(28 + 28 * batch, 11.8, 13.6, 6.4, f"batch {batch}\nv{batch} → v{batch + 1}", ORANGE, 8.5)
    for batch in range(6):
        s.box(14 + 14 * batch, 25.5, 13.6, 6.4, f"batch {batch}\nfrom v{max(0, batch - 1)}", GREEN, 8.5)
        if batch < 5:
            s.box(28 + 14 * batch, 32.8, 13.6, 6.4, f"batch {batch}\nv{batch} → v{batch + 1}", ORANGE, 8.5)
    s.note(56, 41.3, "v2 means the weights after 2 updates. Time runs to the right.")
