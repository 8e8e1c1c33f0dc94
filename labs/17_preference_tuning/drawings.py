"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, ORANGE

from ..common.drawing import Sheet, drawing


@drawing(40)
def two_ways(s: Sheet) -> None:
    s.heading(2, 2.5, "RLHF: two stages")
    s.chain(2, 6, 7, 13, [(12, "pairs", GREY), (17, "reward model", ORANGE)])
    s.note(20.5, 7.5, "train")
    s.box(59, 6, 14, 7, "policy", BLUE)
    s.arrow((59, 8), (44, 8))
    s.note(51.5, 6, "samples")
    s.arrow((44, 11), (59, 11))
    s.note(51.5, 13, "rewards")
    s.heading(2, 22.5, "DPO: one stage")
    s.chain(2, 26, 7, 45, [(12, "pairs", GREY), (14, "policy", BLUE)])
    s.note(36.5, 27.5, "train, with the Bradley-Terry loss")
    s.note(66, 36, "The policy is its own reward model.")
    for y in (6, 26):
        s.box(85, y, 13, 7, "reference\n(frozen)", GREY)
        s.arrow((73, y + 3.5), (85, y + 3.5), both=True, colour=GREY)
        s.note(79, y + 1.3, "stay near")


@drawing(29)
def shift(s: Sheet) -> None:
    tokens = ["3", "1", "2", "=", "1", "2", "3", "eos", "pad"]
    colours = [GREY] * 4 + [GREEN] * 4 + [None]
    for y, name in [(6.5, "logits"), (17.5, "ids"), (23, "mask")]:
        s.text(12, y, name, align="right")
    s.cells(14, 4, 9, 5, [f"at {place}" for place in range(9)], [None] * 3 + [BLUE] * 4 + [None] * 2)
    s.cells(14, 15, 9, 5, tokens, colours)
    for place, colour in enumerate(colours):
        s.note(18.3 + 9 * place, 23, str(colour == GREEN))
    for place in range(3, 7):
        s.arrow((18.3 + 9 * place, 9), (27.3 + 9 * place, 15))
    s.note(59, 2, "These four predictions are added up.")
    for x, words in [(32, "prompt"), (68, "completion"), (90.5, "padding")]:
        s.text(x, 26.8, words)


@drawing(32)
def three_ways(s: Sheet) -> None:
    for left, title, cost in [
        (1, "1. Shard it", "a second model, and a\nforward pass in each step"),
        (34.5, "2. Precompute it", "one pass over the data,\nbefore the training"),
        (68, "3. Switch off the adapter", "no memory, but a\nforward pass in each step"),
    ]:
        s.heading(left + 1, 2, title)
        s.frame(left, 4.5, 31, 20, "one rank")
        s.note(left + 15.5, 28.3, cost)
    for left in (3, 36.5):
        s.box(left, 8.5, 27, 6.5, "shard of the policy", BLUE)
    s.box(3, 16.5, 27, 6.5, "shard of the reference", GREY)
    s.box(36.5, 18.5, 27, 3.5, "two numbers for each pair", GREEN, 8.5)
    s.box(70, 8.5, 27, 3.5, "adapter: on or off", BLUE)
    s.box(70, 13.5, 27, 9.5, "shard of the frozen base,\nwhich is the reference", GREY)
