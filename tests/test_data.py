import csv
import io
import json

import pandas as pd
import pytest
from conftest import shared
from hypothesis import given
from hypothesis import strategies as st

from labkit import UserError
from labkit.data import conversations, encoding
from labkit.models import loading, tiny

PAIRS = [("Où est le café?", 'Là, "tout" droit;\nà gauche.'), ("1, 2", "3")]
LAYOUTS = {
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "prompt_completion": lambda q, a: {"prompt": q, "completion": a},
    "question_answer": lambda q, a: {"Question": q, "ANSWER": a},
}


def digest(pairs):
    return conversations.Data("", [LAYOUTS["messages"](*pair)["messages"] for pair in pairs]).sha256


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


@pytest.mark.parametrize("example", ["send hats", LAYOUTS["messages"]("a", "b")["messages"]])
def test_a_base_model_gets_one_bos_and_learns_to_stop(example):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token, tokenizer.chat_template = "<|im_start|>", True, loading.PLAIN_TEMPLATE
    ids, labels = encoding.encode(example, tokenizer)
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


def test_gsm8k(cli):
    report = json.loads(cli("data", next(shared("gsm8k").glob("train*")), "--json")[1])
    assert (report["format"], report["rows"]) == ("question_answer", 1000)
