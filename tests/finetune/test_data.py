"""Reading a data file: its kinds and formats, its bad rows, and what goes unused."""

import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit import UserError
from labkit.finetune.data import conversations, encoding, json_rows, progress, templates
from labkit.finetune.models import tiny
from tests.support import shared

PAIRS = [("Où est le café?", 'Là, "tout" droit;\nà gauche.'), ("1, 2", "3")]
LAYOUTS = {
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "prompt_completion": lambda q, a: {"prompt": q, "completion": a},
    "question_answer": lambda q, a: {"Question": q, "ANSWER": a},
}


def digest(pairs):
    return conversations.of_conversations([LAYOUTS["messages"](*pair)["messages"] for pair in pairs]).sha256


def as_csv(rows, delimiter=","):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerows(
        [list(rows[0]), *([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)]
    )
    return file.getvalue()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["jsonl", "json", "CSV", "parquet"])
def test_the_same_content_has_the_same_hash(layout, suffix, tmp_path):
    rows, path = [LAYOUTS[layout](*pair) for pair in PAIRS], tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        text = {
            "jsonl": "\r\n\r\n".join(map(json.dumps, rows)),
            "json": json.dumps(rows, indent=1),
            "CSV": as_csv(rows, ";"),
        }[suffix]
        path.write_bytes(text.encode("utf-8-sig"))
    data = conversations.load(str(path))
    assert (data.format, data.sha256) == (layout, digest(PAIRS))
    assert data.sha256 != digest(PAIRS[::-1])


TEXT = st.text(st.sampled_from('ab ,;"\t\n{é'), min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_bytes(as_csv([LAYOUTS["prompt_completion"](*pair) for pair in pairs], delimiter).encode())
    assert conversations.load(str(path)).sha256 == digest(pairs)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3"),
        ("a.jsonl", '{"text": "a"}\n{"prompt": "a", "completion": null}', "line 2: completion is empty"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f', "line 4: 3 cells"),
        ("a.csv", "x,y\n1,2", "--prompt-column"),
        ("a.json", '[{"text": "a"},', "cut short"),
        ("a.csv", "", "no rows"),
        ("a.json", '[{"text": "a"}, {"text": ""}]', "row 2, line 1: text is empty"),
        ("a.jsonl", '{"instruction": "a", "output": "", "text": "### a"}', "output is empty"),
        ("a.jsonl", '{"prompt": "a", "completion": NaN}', "completion is empty"),
        ("a.jsonl", '{"instruction": "a", "output": "b", "history": ["c"]}', "history must be a list of pairs"),
        ("a.jsonl", '[{"role": "assistant", "content": "a", "weight": 0.5}]', "must be 0 or 1"),
        ("a.jsonl", '[{"role": "assistant", "content": "a", "weight": 0}]', "nothing to learn"),
        ("a.jsonl", '[{"role": "user", "content": [{"type": "image"}]}]', "a part of type image"),
        ("a.jsonl", '[{"role": "assistant", "function_call": {"name": "f", "arguments": "{a"}}]', "not a JSON object"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "chat_template_kwargs": {"chat_template": ""}}', "may not set"),
    ],
)
def test_a_bad_row_is_named(name, text, message, tmp_path, cli):
    (tmp_path / name).write_text(text)
    status, _, err = cli("data", tmp_path / name)
    assert status == 2 and message in err


def test_named_columns_and_the_loss_mask(tmp_path, cli):
    (tmp_path / "a.csv").write_text(f"Frage;Antwort\nsend hats;Oslo\n{'x' * 99};Lima")
    words = ["--prompt-column", "frage", "--completion-column", "Antwort", "--max-length", 50, "--json"]
    report = json.loads(cli("data", tmp_path / "a.csv", *words)[1])
    assert [span["text"] for span in report["example"]["spans"] if span["loss"]] == ["Oslo<|im_end|>"]
    assert (report["rows"], report["truncated"], report["nothing_to_learn"]) == (2, 1, 1)


@pytest.mark.parametrize("example", ["send hats", LAYOUTS["messages"]("a", "b")])
def test_a_base_model_gets_one_bos_and_learns_to_stop(example):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token, tokenizer.chat_template = "<|im_start|>", True, templates.PLAIN
    ids, labels = encoding.Encoder(tokenizer).encode(example).as_row().values()
    assert ids.count(tokenizer.bos_token_id) == 1 and labels[-1] == tokenizer.eos_token_id


def test_a_hub_id_is_streamed(monkeypatch):
    def load_dataset(name, split, streaming):
        if name != "owner/name":
            raise FileNotFoundError("no such set")
        return (LAYOUTS["messages"](*PAIRS[i % 2]) for i in range(10**9))

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert conversations.load("owner/name", max_examples=2).sha256 == digest(PAIRS)
    with pytest.raises(UserError, match="no such set"):
        conversations.load("owner/other")


def test_an_array_may_hold_pythons_nan_but_not_half_a_character(tmp_path):
    rows = [{"instruction": "a", "input": float("nan"), "output": "b"}, {"text": "\ud83d\u00e9"}]
    data = load(tmp_path, rows, name="a.json", skip_bad_rows=True)
    assert data.sha256 == digest([("a", "b")]) and "half of a character" in data.bad_rows[0]


def test_gsm8k(cli):
    report = json.loads(cli("data", next(shared("gsm8k").glob("train*")), "--json")[1])
    assert (report["format"], report["rows"]) == ("question_answer", 1000)


def load(folder, *rows, name="a.jsonl", **options):
    (folder / name).write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    return conversations.load(str(folder / name), **options)


def turns(example):
    return [(message["role"], message.get("content"), message.get("weight")) for message in example["messages"]]


def test_history_is_the_earlier_turns(tmp_path):
    row = {"instruction": "c", "input": "", "output": "d", "system": "s", "history": [["a", "b"]]}
    (tmp_path / "a.csv").write_text(as_csv([row]))
    for data in (load(tmp_path, row), conversations.load(str(tmp_path / "a.csv"))):
        assert [message["content"] for message in data[0]["messages"]] == list("sabcd") and not data.unused


def test_two_formats_in_one_file_and_the_developer_role(tmp_path):
    chat = [{"from": "Developer", "value": "s"}, {"from": "human", "value": "c"}, {"from": "gpt", "value": "d"}]
    empty = {"instruction": None, "output": None, "conversations": None, "messages": []}
    data = load(tmp_path, empty | {"instruction": "a", "output": "b"}, empty | {"conversations": chat})
    assert turns(data[0]) == [("user", "a", None), ("assistant", "b", None)]
    assert turns(data[1])[0] == ("system", "s", None) and not data.unused


@pytest.mark.parametrize(
    "off", [{"weight": 0}, {"weight": "0"}, {"weight": 0.0}, {"train": False}, {"Training": False}]
)
def test_each_spelling_of_a_turn_without_loss(off, tmp_path):
    chat = [*LAYOUTS["messages"]("a", "b")["messages"], *LAYOUTS["messages"]("c", "d")["messages"]]
    chat[1] |= off
    assert [weight for _, _, weight in turns(load(tmp_path, chat)[0])] == [None, 0, None, None]


def test_white_space_is_learned_as_it_is_written(tmp_path):
    assert turns(load(tmp_path, {"prompt": "def f():\n", "completion": "    pass\n"})[0])[1][1] == "    pass\n"


def test_every_spelling_of_a_tool_call_gives_one_example(tmp_path):
    schema, question = {"name": "f", "parameters": {}}, {"role": "user", "content": "q"}
    call = {"name": "f", "arguments": {"x": 1}}
    as_text = call | {"arguments": '{"x":1}'}
    wrapped = [{"type": "function", "function": schema}]
    reply = {"role": "tool", "content": "r"}
    data = load(
        tmp_path,
        {"messages": [question, {"role": "assistant", "tool_calls": [{"function": call}]}, reply], "tools": wrapped},
        {
            "messages": [question, {"role": "assistant", "content": None, "tool_calls": [as_text]}, reply],
            "tools": json.dumps(wrapped),
        },
        {
            "messages": [question, {"role": "assistant", "function_call": as_text}, reply | {"role": "function"}],
            "functions": [schema],
        },
        {
            "conversations": [
                question,
                {"from": "function_call", "value": json.dumps(call)},
                reply | {"role": "observation"},
            ],
            "tools": json.dumps([schema]),
        },
    )
    calls = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
    assert [data[i] for i in range(4)] == [{"messages": [question, calls, reply], "tools": wrapped}] * 4


def test_parquet_does_not_lend_one_call_the_arguments_of_another(tmp_path):
    def row(**arguments):
        return {
            "messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
        }

    pd.DataFrame([row(x="1"), row(y="2")]).to_parquet(tmp_path / "a.parquet")
    assert conversations.load(str(tmp_path / "a.parquet")).records == load(tmp_path, row(x="1"), row(y="2")).records


def test_all_that_is_not_used_is_named(tmp_path, cli):
    chat = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "a", "name": "ana", "weight": 1},
        {"role": "assistant", "content": "b", "score": 3},
    ]
    row = {"messages": chat, "system": "other", "id": 7, "note": None, "tools": [{"name": "f"}], "examples": [{"a": 1}]}
    load(tmp_path, row, row | {"chat_template_kwargs": {"enable_thinking": False}})
    unused = json.loads(cli("data", tmp_path / "a.jsonl", "--json")[1])["unused"]
    twice = ["system", "id", "tools", "examples", "name (in messages)", "weight (in messages)", "score (in messages)"]
    assert unused == dict.fromkeys(twice, 2) | {"enable_thinking (in chat_template_kwargs)": 1}
    assert "score (in messages) in 2 rows" in cli("data", tmp_path / "a.jsonl")[1]
    assert "score" not in cli("data", tmp_path / "a.jsonl", "--ignore-fields", "Score,id")[1]


def test_a_second_set_in_the_file_and_a_second_column_of_one_name_are_named(tmp_path):
    data = load(tmp_path, {"train": [{"text": "a", "Text": "b"}], "test": [{"text": "c"}]})
    assert data[0] == "a" and list(data.unused) == ["Text (a second column of that name)", "../test"]


def test_one_flag_skips_and_counts_every_kind_of_bad_row(tmp_path, cli):
    good = LAYOUTS["messages"]("a", "b")
    lost_in_the_template = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "thinking": "hmm"}]
    rows = [
        lost_in_the_template,
        good,
        '{"text": ',
        "words",
        LAYOUTS["messages"]("a", ""),
        {"text": "x" * 7_000_000},
        good,
    ]
    load(tmp_path, *rows, skip_bad_rows=True)
    status, _, err = cli("data", tmp_path / "a.jsonl")
    assert status == 2 and "line 3" in err and "--skip-bad-rows" in err
    found = json.loads(cli("data", tmp_path / "a.jsonl", "--skip-bad-rows", "--json")[1])
    assert (found["rows"], found["skipped"]) == (2, 5)
    assert sorted(row.split(":")[0] for row in found["bad_rows"]) == [f"line {n}" for n in (1, 3, 4, 5, 6)]
    with pytest.raises(UserError, match="Every row"):
        load(tmp_path, {"text": ""}, skip_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("a.jsonl", '{{"text": "{}"}}'), ("a.json", '[{{"text": "{}"}}]'), ("a.csv", "text\n{}"), ("a.txt", "{}")],
)
@pytest.mark.parametrize("size", [2_100_000, 9_000_000])
def test_a_row_past_the_limit_is_refused(name, shape, size, tmp_path):
    with pytest.raises(UserError, match="limit of 2 MB"):
        load(tmp_path, shape.format("x" * size), name=name)


@given(st.lists(TEXT, min_size=1, max_size=30), st.sampled_from(["lines", "indented", "array", "wrapped"]))
def test_rows_are_read_whole_wherever_the_window_ends(texts, kind):
    rows = [{"text": text[:10]} for text in texts]
    text = {
        "lines": "\n".join(map(json.dumps, rows)),
        "indented": "\n".join(json.dumps(row, indent=1) for row in rows),
        "array": json.dumps(rows, indent=1),
        "wrapped": json.dumps({"data": rows}),
    }[kind]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "ROW_LIMIT", 90)
        records = list(json_rows.read("a", io.StringIO(text), {"text"}))
    assert [row for _, row in records] == rows
    assert kind != "lines" or records[-1][0] == f"line {len(rows)}"


def test_tokens_and_steps_in_an_epoch(tmp_path, cli):
    load(tmp_path, *[{"text": "x" * 9}] * 21)  # and the stop token
    words = ["data", tmp_path / "a.jsonl", "--batch", 2, "--world-size", 2, "--max-length", 30, "--json"]
    found = json.loads(cli(*words)[1])
    assert (found["tokens"], found["loss_tokens"], found["steps_per_epoch"]) == (210, 189, 6)
    assert json.loads(cli(*words, "--packing")[1])["steps_per_epoch"] == 2


@given(st.integers(2, 60), st.floats(0.01, 0.5), st.integers(0, 5))
def test_a_held_out_row_is_not_trained_on(count, fraction, seed):
    data = conversations.load(None, max_examples=count)
    everything, sha256 = sorted(data.records), conversations.load(None, max_examples=count).sha256
    held_out = data.hold_out(fraction, seed)
    assert sorted(data.records + held_out.records) == everything and data.sha256 == sha256
    assert abs(len(held_out) - fraction * count) <= 1 and len(held_out) > 0


@pytest.mark.parametrize(("seconds", "shown"), [([], ""), ([9, 0, 0], ""), ([9, 6, 0], "2/3 [00:06<")])
def test_progress_shows_after_slow_rows_but_not_after_a_slow_start(seconds, shown, monkeypatch, capsys):
    spent = []
    monkeypatch.setattr("tqdm.std.time", lambda: sum(spent))
    for row in progress.bar(seconds, "Tokenizing", len(seconds)):
        spent.append(row)
    errors = capsys.readouterr().err
    assert spent == seconds and shown in errors and bool(errors) == bool(shown) and "\r" not in errors
