"""The drawings of this lab. `make figures` saves each function's drawing in figures/, under the function's name."""

from collections.abc import Sequence

from labkit.palette import BLUE, GREEN, GREY, RED

from ..common.drawing import Sheet, drawing


@drawing(36)
def loop(s: Sheet) -> None:
    s.chain(1, 12, 7, 4, [(10, "3142=", GREY), (11, "policy", BLUE)])
    for x, title in [(41, "a group of rollouts"), (60, "rewards"), (76, "advantages"), (92, "update")]:
        s.text(x, 2, title)
    for row, (text, is_right) in enumerate([("3142", False), ("1234", True), ("1243", False), ("3142", False)]):
        y, colour = 4.7 + 5.6 * row, GREEN if is_right else RED
        s.arrow((26, 15.5), (35, y + 2.3), colour=GREY)
        advantage = "+1.5" if is_right else "-0.5"
        s.chain(35, y, 4.6, 8, [(12, text, GREY), (9, str(int(is_right)), colour), (9, advantage, colour)])
        s.text(92, y + 2.3, "likelier" if is_right else "less likely")
    s.line((92, 27), (92, 31), (20.5, 31))
    s.arrow((20.5, 31.2), (20.5, 19))
    s.note(56, 33.3, "The next step samples from the updated policy.")


@drawing(30)
def split_group(s: Sheet) -> None:
    rewards = [1, 0, 0, 0, 1, 1, 0, 0, 0, 1, 1, 1]
    alone = ["1.5", "-0.5", "-0.5", "-0.5", "0", "0", "0", "0", "-1.5", "0.5", "0.5", "0.5"]
    together = [*alone[:4], "0.87", "0.87", "-0.87", "-0.87", *alone[8:]]
    rows: list[tuple[str, Sequence[object], str]] = [
        ("group", [number // 4 for number in range(12)], BLUE),
        ("reward", rewards, BLUE),
        ("advantage, alone", alone, RED),
        ("with all rewards", together, GREEN),
    ]
    for rank in range(2):
        s.frame(18 + 41 * rank, 1, 40, 27.5, f"rank {rank}")
    for number, (name, values, colour) in enumerate(rows):
        y = 5 + 5.7 * number
        s.text(17, y + 2.3, name, align="right")
        colours = [GREY] * 4 + [colour] * 4 + [GREY] * 4
        for rank in range(2):
            own = slice(6 * rank, 6 * rank + 6)
            s.cells(19.5 + 41 * rank, y, 6.2, 4.6, values[own], colours[own], 8.5)
