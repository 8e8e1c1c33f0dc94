"""Files that could be learned as something else than they say. Each is read rightly, or refused with its cause."""

import io
import json
import tracemalloc

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit import UserError
from labkit.finetune.data import conversations
from labkit.finetune.models import tiny

ASKED, ANSWERED = {"role": "user", "content": "Up?"}, {"role": "assistant", "content": "Down."}


def saved(path, rows):
    if path.suffix == ".csv":
        pd.DataFrame(rows).to_csv(path, index=False)
    elif path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def refusal(source, **options):
    with pytest.raises(UserError) as caught:
        conversations.load(str(source), **options)
    return str(caught.value)


# Encodings


@pytest.mark.parametrize(
    ("encoding", "word", "line"),
    [
        ("gbk", "天气", 3),
        ("shift_jis", "天気", 3),
        ("cp1252", "météo", 3),
        ("utf-16", "天", 1),
        ("utf-16-le", "sky", 1),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(encoding, word, line, tmp_path, cli):
    path = tmp_path / "a.csv"
    path.write_bytes(f"question,answer\nplain,text\n{word},fine\n".encode(encoding))
    assert f"{path}, line {line}: this is not UTF-8" in refusal(path) and "--encoding" in refusal(path)
    assert conversations.load(str(path), encoding=encoding)[1]["messages"][0]["content"] == word
    assert cli("data", path, "--encoding", encoding)[0] == 0


@given(st.integers(0, 3000))
def test_one_stray_byte_is_found_on_its_line(tmp_path_factory, before):
    good = '{"text": "déjà vu"}\n'.encode()
    path = tmp_path_factory.mktemp("stray") / "a.jsonl"
    path.write_bytes(good * before + b'{"text": "d\xe9j\xe0"}\n' + good)
    assert f"line {before + 1}: this is not UTF-8" in refusal(path, skip_bad_rows=True)


def test_no_other_reader_guesses(tmp_path, cli):
    path = tmp_path / "config.json"
    path.write_bytes(b'{\n"model_type": "caf\xe9"}')
    for words in (["plan", path], ["doctor", path], ["data", "builtin", "--chat-template", path]):
        status, out, error = cli(*words)
        assert status != 0 and "line 2: this is not UTF-8" in out + error, words
    assert cli("data", "builtin", "--encoding", "klingon")[0] == 2


# What a row means


def test_lists_of_messages_in_cells_are_read_as_messages(tmp_path):
    cells = saved(tmp_path / "a.csv", [{"prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWERED])}])
    assert conversations.load(cells)[0] == {"messages": [ASKED, ANSWERED]}


def test_an_answer_that_is_json_stays_a_text(tmp_path):
    answer = json.dumps([{"city": "Oslo", "role": "capital"}])
    rows = saved(tmp_path / "a.csv", [{"prompt": "List them", "completion": answer}])
    assert conversations.load(rows)[0]["messages"][1]["content"] == answer


@pytest.mark.parametrize("row", [{"messages": [ASKED, ANSWERED]}, {"prompt": [ASKED], "completion": [ANSWERED]}])
def test_pythons_notation_is_named(row, tmp_path):
    assert "Python's notation" in refusal(saved(tmp_path / "a.csv", [row]))


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    properties = {key: {"type": "string"} for key in arguments}
    schema = {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
    return {"messages": [ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": [schema]}


def test_the_nulls_that_arrow_adds_are_not_learned(tmp_path):
    import datasets

    rows = [calling("rain", town="Cork"), calling("fare", route="9")]
    exported = io.BytesIO()
    datasets.Dataset.from_parquet(saved(tmp_path / "a.parquet", rows), cache_dir=tmp_path).to_json(exported)
    assert b'"route":null' in exported.getvalue()
    (tmp_path / "padded.jsonl").write_bytes(exported.getvalue())
    padded, clean = (conversations.load(p) for p in (str(tmp_path / "padded.jsonl"), saved(tmp_path / "a.jsonl", rows)))
    assert [padded[0], padded[1]] == [clean[0], clean[1]]


def test_a_null_that_a_tool_is_really_given_stays(tmp_path):
    data = conversations.load(saved(tmp_path / "a.jsonl", [calling("rain", town=None)]))
    assert data[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"town": None}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_answer_that_is_marked_as_bad_is_never_learned(suffix, tmp_path):
    rows = [{"prompt": "2 + 2", "completion": answer, "label": answer == "4"} for answer in ("4", "5")]
    source = saved(tmp_path / f"a.{suffix}", rows)
    assert "KTO data" in refusal(source)
    assert len(conversations.load(source, skip_bad_rows=True)) == 1
    assert len(conversations.load(source, ignore_fields=["label"])) == 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Up?", "chosen": "Down.", "rejected": "No."},
        {"chosen": [ASKED, ANSWERED], "rejected": [ASKED, ANSWERED | {"content": "No."}]},
    ],
)
def test_preference_data_is_named_and_its_advice_works(row, tmp_path, cli):
    source = saved(tmp_path / "a.jsonl", [row])
    said = refusal(source)
    assert "preference data" in said and "--skip-bad-rows" not in said
    status, out, _ = cli("data", source, *said.rpartition(" pass ")[2].rstrip(".").split())
    assert status == 0 and "[[Down." in out


def test_no_content_is_refused_as_an_empty_one_is(tmp_path, cli):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m['role'] + m['content'] + eos_token }}{% endfor %}")
    said = []
    for content in (None, ""):
        row = calling("rain", town="Cork")
        row["messages"][1]["content"] = content
        said.append(cli("data", saved(tmp_path / "a.jsonl", [row]), "--chat-template", tmp_path / "t.jinja"))
    assert said[0] == said[1] and "the chat template leaves out" in said[0][2]


# Splits and sizes


@given(st.lists(st.integers(0, 9), min_size=2).filter(lambda ns: len(set(ns)) > 1), st.floats(0.01, 0.5), st.integers())
def test_no_row_is_on_both_sides_of_a_split(numbers, fraction, seed):
    chats = [[ASKED, ANSWERED | {"content": f"{n}{' ' * (place % 2)}"}] for place, n in enumerate(numbers)]
    data = conversations.of_conversations(chats)
    held_out = data.hold_out(fraction, seed)
    trained, validated = (
        [side[i]["messages"][1]["content"].strip() for i in range(len(side))] for side in (data, held_out)
    )
    assert trained and validated and not set(trained) & set(validated)
    assert sorted(map(int, trained + validated)) == sorted(numbers)


def test_duplicates_are_counted(tmp_path, cli):
    source = saved(tmp_path / "a.jsonl", [{"text": word} for word in ("aa", "bb", "aa", "aa")])
    assert "2 rows are duplicates" in cli("data", source)[1]


def test_a_row_past_the_models_positions_is_refused(tmp_path, cli):
    tiny.model("tiny", max_position_embeddings=64).save_pretrained(tmp_path / "m")
    tiny.tokenizer().save_pretrained(tmp_path / "m")
    words = ("data", saved(tmp_path / "a.jsonl", [{"text": "z" * 100}]), "--model", tmp_path / "m")
    assert "only 64 positions: pass --max-length 64" in cli(*words)[2]
    assert cli(*words, "--max-length", 64)[0] == 0


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("a.csv", "question,answer\nq,", "\n"),
        ("a.csv", 'question,answer\nq,"', '"\n'),
        ("a.txt", "", "\n"),
        ("a.jsonl", '{"text": "', '"}\n'),
        ("a.json", '{"data": [{"text": "', '"}]}'),
    ],
)
def test_a_huge_row_is_refused_before_it_is_read_whole(name, start, end, tmp_path):
    size = 60_000_000
    (tmp_path / name).write_text(start + "x" * size + end)
    tracemalloc.start()
    try:
        assert "2 MB" in refusal(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()
