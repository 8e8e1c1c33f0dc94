"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from labkit.palette import BLUE, GREEN, GREY, ORANGE, RED

from ..common.drawing import Sheet, drawing


@drawing(36)
def router(s: Sheet) -> None:
    s.chain(2, 15.5, 6, 4, [(8, "token", GREY), (10, "router", BLUE)])
    s.note(34, 2.5, "probability")
    for expert, probability in enumerate([0.08, 0.45, 0.05, 0.12, 0.25, 0.05]):
        y = 5 + 5 * expert
        is_chosen = probability > 0.2
        s.line((24, 18.5), (29, y + 2), colour=GREY)
        s.box(29, y + 0.7, 22 * probability, 2.6, colour=ORANGE if is_chosen else GREY)
        s.note(30 + 22 * probability, y + 2, f"{probability:.2f}", align="left")
        s.box(53, y, 17, 4, f"expert {expert}", GREEN if is_chosen else None)
        if is_chosen:
            s.arrow((45, y + 2), (53, y + 2))
            s.arrow((70, y + 2), (84, 17 if expert == 1 else 20))
            s.text(80, 11.5 if expert == 1 else 26, f"× {probability / 0.7:.2f}")
    s.box(84, 15.5, 14, 6, "their sum")
    s.note(61.5, 2.5, "only the top 2 run")


@drawing(29)
def capacity(s: Sheet) -> None:
    queues = [["a", "c", "d", "f", "h"], ["b"], ["e", "i", "k", "l"], ["g", "j"]]
    s.note(31, 2.5, "room for 3 tokens")
    for expert, queue in enumerate(queues):
        y = 5 + 5.5 * expert
        s.text(17, y + 2.2, f"expert {expert}", align="right")
        kept = queue[:3]
        s.cells(19, y, 8, 4.5, kept + [""] * (3 - len(kept)), [GREEN] * len(kept) + [None] * (3 - len(kept)))
        s.cells(46, y, 8, 4.5, queue[3:], RED)
    s.line((44.3, 4), (44.3, 27), width=1.5)
    s.note(54, 2.5, "dropped")
    s.text(66, 9, "Tokens a to l queue in order.\nA dropped token gets nothing\nfrom that expert.", align="left")
    s.text(66, 21, "Three places stay empty,\nand three tokens are dropped.", align="left")
