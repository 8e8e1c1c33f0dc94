"""What carries loss, under every chat template that TRL ships and some that it does not."""

import copy
import functools
import json
from pathlib import Path

import pytest
import trl
from trl.chat_template_utils import get_training_chat_template

from labkit import UserError
from labkit.finetune.data import conversations, encoding, formats, templates
from labkit.finetune.models import tiny

FOLDER = Path(trl.__file__).parent / "chat_templates"
WITH_A_TRAINING_VERSION = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
WITH_A_TRAINING_VERSION = [name for name in WITH_A_TRAINING_VERSION if name not in ("gemma4_v2", "gemma4_v6")]
FOR_PICTURES = ("idefics2", "idefics3", "llava_next", "smolvlm")  # they drop or refuse a message that is plain text


def quick_for_a_few(names):
    """Each template takes a third of a second to compile, and there are dozens."""
    quick = ("qwen3", "llama3_1", "gemma3", "gptoss", "deepseek_r1_distill")
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "ferry", "arguments": {"port": "Calais"}}}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where from"}}}
TOOLS = [{"type": "function", "function": {"name": "ferry", "description": "Next sailing", "parameters": PORT}}]
REPLY = {"role": "tool", "name": "ferry", "tool_call_id": "abcdefghi", "content": "0915"}
# Each row, and the words that must carry loss
ROWS = {
    "turns": ({"messages": [user("One?"), assistant("Uno"), user(" Two? "), assistant("  Dos\n")]}, ["Uno", "Dos"]),
    "system": ({"messages": [{"role": "system", "content": "Be terse"}, user("Uno"), assistant("Uno")]}, ["Uno"]),
    "reasoning": ({"messages": [user("Odd?"), assistant("Yes", reasoning_content="Ends in 3")]}, ["Ends in 3", "Yes"]),
    "tags": ({"messages": [user("Odd?"), assistant("<think>\nEnds in 3\n</think>\n\nYes")]}, ["Ends in 3", "Yes"]),
    "options": (
        {"messages": [user("One?"), assistant("Uno")], "chat_template_kwargs": {"enable_thinking": False}},
        ["Uno"],
    ),
    "tools": (
        {"messages": [user("When?"), assistant("", tool_calls=[CALL]), REPLY, assistant("Soon")], "tools": TOOLS},
        ["Calais", "Soon"],
    ),
}


@functools.cache
def plain_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<|pad|>"
    return tokenizer


def tokenizer_with(template):
    tokenizer = copy.copy(plain_tokenizer())
    tokenizer.chat_template = template if "{" in template else (FOLDER / f"{template}.jinja").read_text()
    return tokenizer


def ours(row, tokenizer):
    tokens = encoding.Encoder(tokenizer).encode(formats.Reader().read(row)[1])
    return tokens.ids.tolist(), tokens.loss.tolist()


def learned(row, template):
    """The text, with what carries loss in [ ]."""
    tokenizer = tokenizer_with(template)
    ids, loss = ours(row, tokenizer)
    pieces = [f"[{tokenizer.decode(i)}]" if has else tokenizer.decode(i) for i, has in zip(ids, loss, strict=True)]
    return "".join(pieces).replace("][", "")


def with_loss(row, template):
    ids, loss = ours(row, tokenizer_with(template))
    return plain_tokenizer().decode([i for i, has in zip(ids, loss, strict=True) if has])


@pytest.mark.parametrize("name", quick_for_a_few(WITH_A_TRAINING_VERSION))
def test_we_agree_with_trl_and_refuse_only_where_it_loses_words(name):
    tokenizer = tokenizer_with(name)
    template = get_training_chat_template(tokenizer, require_prefix_preservation=False)
    agreed = 0
    for kind, (row, words) in ROWS.items():
        try:
            theirs = tokenizer.apply_chat_template(
                row["messages"],
                tools=row.get("tools"),
                chat_template=template,
                return_assistant_tokens_mask=True,
                **row.get("chat_template_kwargs", {}),
            )
            text = tokenizer.decode(theirs["input_ids"])
        except Exception:
            text = ""
        if all(word in text for word in words) and (kind != "tools" or "0915" in text):
            assert ours(row, tokenizer) == (theirs["input_ids"], list(map(bool, theirs["assistant_masks"]))), kind
            agreed += 1
            continue
        try:  # another spelling of a tool call may get through
            assert all(word in with_loss(row, name) for word in words) and kind == "tools", kind
        except UserError as error:
            assert "chat template" in str(error)
    assert agreed >= 2 or name in FOR_PICTURES


@pytest.mark.parametrize("name", quick_for_a_few(sorted({*WITH_A_TRAINING_VERSION} - {*FOR_PICTURES})))
def test_a_turn_of_weight_0_loses_its_loss_and_nothing_else(name):
    chat = [user("Legs?"), assistant("Six"), user("Again"), assistant("Eight")]
    ids, everything = ours(chat, tokenizer_with(name))
    chat[1]["weight"] = 0
    assert ours(chat, tokenizer_with(name))[0] == ids
    text = with_loss(chat, name)
    assert "Six" not in text and "Eight" in text and 0 < sum(ours(chat, tokenizer_with(name))[1]) < sum(everything)


@pytest.mark.parametrize(
    ("template", "row", "settings"),
    [
        ("qwen3", ROWS["tools"][0], {"assistant_only_loss": True}),
        ("smollm2", {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}, {}),
        ("none", {"prompt": "The sky is", "completion": " blue."}, {}),
        ("none", {"text": "The sky is blue."}, {}),
    ],
)
def test_the_labels_are_those_that_sft_trainer_prepares(template, row, settings, tmp_path):
    import datasets

    tokenizer = tokenizer_with("qwen3" if template == "none" else template)
    config = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, **settings)
    trainer = trl.SFTTrainer(
        tiny.model("tiny"), config, train_dataset=datasets.Dataset.from_list([row]), processing_class=tokenizer
    )
    if template == "none":
        templates.replace(tokenizer, "none")
    found = encoding.Encoder(tokenizer).encode(formats.Reader().read(row)[1]).as_row()
    assert found == {name: trainer.train_dataset[0][name] for name in found}


def test_the_opening_think_tag_is_learned_and_reasoning_is_kept():
    chat = [user("a"), assistant("<think>\nr1\n</think>\n\nb"), user("c"), assistant("<think>r2</think>d")]
    assert with_loss(chat, "qwen3") == "<think>\nr1\n</think>\n\nb<|im_end|>\n<think>\nr2\n</think>\n\nd<|im_end|>\n"
    assert "r1" in with_loss(chat, "deepseek_r1_distill") and "<think>r2" in with_loss(chat, "deepseek_r1_distill")


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "deepseekv3", "deepseek_r1_distill", "gptoss", "qwen3_coder"])
def test_openais_tool_calls_work_under_templates_that_want_other_spellings(name):
    call = CALL | {"function": {"name": "ferry", "arguments": '{"port": "Calais"}'}}
    text = with_loss(
        {"messages": [user("When?"), assistant(None, tool_calls=[call]), REPLY, assistant("Soon")], "tools": TOOLS},
        name,
    )
    assert "Calais" in text and "Soon" in text and "0915" not in text and '\\"' not in text


def unknown_to_trl(name):
    return (FOLDER / f"{name}.jinja").read_text() + "{# edited #}"


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "phi3", "smollm2", "mistral"])
def test_without_generation_blocks_the_same_words_carry_loss(name):
    """But for what follows the stop token. The tiny tokenizer knows only Qwen's, and ends the others with its own."""
    chat = [user("Uno"), assistant("Uno"), user("Dos"), assistant("Dos"), user("Tres"), assistant("Tres")]

    def bare(text):
        return "".join(text.replace("<|im_end|>", "").replace("<", "").replace("|", "").split())

    assert bare(with_loss(chat, unknown_to_trl(name))) == bare(with_loss(chat, name))


def test_a_tool_call_under_a_template_that_trl_does_not_know():
    row = ROWS["tools"][0]
    assert with_loss(row, unknown_to_trl("qwen2_5")) == with_loss(row, "qwen2_5").replace("<|im_end|>\n", "<|im_end|>")


@pytest.mark.parametrize(
    ("template", "row", "reason"),
    [
        (unknown_to_trl("deepseek_r1_distill"), ROWS["tags"][0], "does not start where the generation prompt ends"),
        (unknown_to_trl("qwen3"), [*ROWS["tags"][0]["messages"], user("a"), assistant("b")], "reasoning of message 2"),
        (
            templates.CHATML.replace("m['content']", "m['content'] | lower"),
            [user("a"), assistant("B")],
            "words of message 2",
        ),
        (
            templates.CHATML.replace("in messages", "in messages if m.role != 'system'"),
            ROWS["system"][0],
            "message 1, the system's",
        ),
        (templates.CHATML, ROWS["reasoning"][0], "--ignore-fields reasoning_content"),
        ("llama3", ROWS["tools"][0], "tool_calls of message 2"),
        ("qwen3", [user("\ufdd0"), assistant("b")], "FDD0"),
    ],
)
def test_a_template_that_would_teach_something_else_is_refused(template, row, reason):
    with pytest.raises(UserError, match=reason):
        ours(row, tokenizer_with(template))


def test_blocks_that_leave_out_the_stop_token_are_not_trusted():
    template = templates.CHATML.replace(
        "{{ m['content'] }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}",
    )
    assert learned([user("a"), assistant("b")], template).endswith("assistant\n[b<|im_end|>]")


def test_the_work_for_a_long_chat_grows_in_a_line(monkeypatch):
    """Counted in the messages that the template is given."""
    given = []
    apply = templates.Template._apply
    monkeypatch.setattr(templates.Template, "_apply", lambda *args: given.append(len(args[3])) or apply(*args))
    chat = [message for i in range(300) for message in (user(f"q{i}"), assistant(f"a{i}"))]
    assert with_loss(chat, templates.CHATML) == "".join(f"a{i}<|im_end|>" for i in range(300))
    assert sum(given) < 3 * len(chat)


def test_the_command_says_which_template_is_used_and_what_it_leaves_out(tmp_path, cli):
    tokenizer = tokenizer_with("qwen3")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "base")
    chat = [user("a"), assistant("b", reasoning_content="r1"), user("c"), assistant("d", reasoning_content="r2")]
    (tmp_path / "a.jsonl").write_text(json.dumps(chat))
    (tmp_path / "t.jinja").write_bytes((FOLDER / "gptoss.jinja").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    words = ["data", tmp_path / "a.jsonl", "--model", tmp_path / "base"]
    assert "built-in chat template" in cli(*words, "--ignore-fields", "thinking")[1]
    assert "removes it from earlier turns" in cli(*words, "--chat-template", tmp_path / "t.jinja")[1]
    r1 = ["--chat-template", FOLDER / "deepseek_r1_distill.jinja", "--ignore-fields", "reasoning"]
    assert "does not continue from there" in cli(*words, *r1)[2]
    glm = ["--chat-template", FOLDER / "glm5.jinja", "--ignore-fields", "reasoning"]
    assert "set enable_thinking to the opposite" in cli(*words, *glm)[1]
    assert "holds no chat template" in cli(*words, "--chat-template", tmp_path / "base")[2]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think"])
def test_an_answer_that_a_thinking_model_is_never_asked_for_is_a_bad_row(name):
    thought = [user("Odd?"), assistant("<think>\nEnds in 3\n</think>\n\nYes")]
    data = conversations.of_conversations([thought] * 250 + [[user("Odd?"), assistant("Yes")]])
    with pytest.raises(UserError, match=r"row 251: the chat template always asks .*<think>"):
        list(encoding.Encoder(tokenizer_with(name)).encode_each(data))
