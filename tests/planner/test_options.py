"""One field gives an option's flag, its key in a run file, and its checks."""

import pickle
from dataclasses import dataclass

import pytest
import yaml

from labkit import options
from labkit.arguments import Parser
from labkit.options import BadOption, Choice, Names, Options, Text, Whole, option


@dataclass(frozen=True)
class Settings(Options):
    seq_len: int = option(512, Whole(2), "The most tokens in a row.", key="max_length")
    rate: float | None = option(None, options.POSITIVE, "The learning rate.", default_help="1% of the weights")
    method: str = option("full", Choice("full", "lora"), "Which weights train.")
    packing: bool = option(True, options.SWITCH, "Pack the rows.")
    targets: tuple[str, ...] = option((), Names("all-linear"), "The matrices.", flag_settings={"nargs": "+"})
    resume: str | None = option(None, Text("FROM"), "Resume.", flag_settings={"nargs": "?", "const": ""})
    not_an_option: int = 0


DECLARED = options.options_of(Settings)


def parser():
    made = Parser(prog="test")
    options.add_flags(made, DECLARED.values())
    return made


def from_flags(line):
    return Settings(**options.given(vars(parser().parse_args(line.split())), DECLARED.values()))


def test_flags_keys_and_keywords_agree():
    by_keywords = Settings(seq_len=64, rate=2e-4, method=" LoRA", packing=False, targets=["a", "b"], resume="")
    assert by_keywords.method == "lora" and by_keywords.targets == ("a", "b")
    assert from_flags("--max-length 64 --rate 2e-4 --method LORA --no-packing --targets a b --resume") == by_keywords

    run_file = yaml.safe_load("{max_length: 64, rate: 2e-4, method: lora, packing: no, targets: [a, b], resume: ''}")
    assert Settings(**{name: o.parse(run_file[o.public_name]) for name, o in DECLARED.items()}) == by_keywords
    assert from_flags("--targets all-linear") == Settings()


def test_the_help_has_each_default():
    text = " ".join(parser().format_help().split())
    assert "--max-length N The most tokens in a row. Default: 512." in text
    assert "Default: 1% of the weights." in text and "{full,lora}" in text and "not-an-option" not in text


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("seq_len", [1, 2.5, "8", True, None]),
        ("rate", [0, -1, float("nan"), float("inf"), 10**400, "1", True]),
        ("method", ["qlora", None]),
        ("packing", ["no", 2, None]),
        ("targets", [3]),
    ],
)
def test_a_bad_keyword_is_named(name, values):
    for value in values:
        with pytest.raises(BadOption, match=f"^{name} must be") as caught:
            Settings().but(**{name: value})
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # as it leaves a rank


@pytest.mark.parametrize("line", ["--max-length 1", "--max-length 2.5", "--rate nan", "--rate 0", "--method x"])
def test_a_bad_flag_is_named(line):
    with pytest.raises(BadOption, match=f"^{line.split()[0]} must be"):
        from_flags(line)
