"""Ways in which a run could train or save the wrong model, and exit as if all were well."""

import json
import os

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from labkit import read_report
from labkit.finetune.data import templates
from labkit.finetune.models import loading, tiny
from tests.support import ROOT, command
from tests.support.launching import merged_gap, same_curve, train, words

pytestmark = pytest.mark.slow


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def refusal(folder, strategy, *options, **settings):
    done = command(*words(folder, strategy, *options, **settings), cwd=folder, ok=False)
    assert done.returncode and "Traceback" not in done.stderr and not (folder / "out/final").exists(), done.stderr
    return done.stderr


def like_a_gpu(folder, strategy, *options, ok=True, **variables):
    argv = words(folder, strategy, *options, module="like_a_gpu", out="gpu")
    done = command(*argv, cwd=folder, env={"PYTHONPATH": str(ROOT / "tests/support"), **variables}, ok=ok)
    return read_report(folder / "gpu") if ok else done.stderr


# QLoRA's codes


@pytest.mark.parametrize(
    ("strategy", "precision", "variables"),
    [
        ("fsdp2", "fp16", {}),
        ("zero3", "fp32", {}),
        ("fsdp2", "fp16", {"AS_TORCH_2_11": "guarded"}),
    ],
)
def test_a_copy_that_rewrites_nans_changes_no_code(strategy, precision, variables, tmp_path):
    options = ("--variant", "qlora", "--precision", precision, "--max-steps", 2)
    report = like_a_gpu(tmp_path, strategy, *options, **variables)
    reference = train(tmp_path, strategy, *options)
    assert (report["losses"], report["grad_norms"]) == (reference["losses"], reference["grad_norms"])
    assert {rank["local_quantized_params"] for rank in report["ranks"]} == {98_304 // 2}


def test_a_run_whose_codes_do_change_is_stopped(tmp_path):
    options = ("--variant", "qlora", "--precision", "fp16")
    assert "changed the 4-bit weights" in like_a_gpu(tmp_path, "fsdp2", *options, ok=False, AS_TORCH_2_11="unguarded")


@pytest.mark.parametrize(
    ("trainer", "options"),
    [("labkit.expert_sft", ("--experts", "grouped")), ("labkit.expert_sft", ("--experts", "hf")), ("labkit.sft", ())],
)
def test_an_expert_with_no_tokens_gets_no_gradient(trainer, options, tmp_path):
    options = ("--model", save(tiny.model("tiny-moe", num_experts=64), tmp_path / "m"), "--batch", 1, *options)
    report = like_a_gpu(tmp_path, "single", *options, TRAINER=trainer)
    assert (tmp_path / "had-an-empty-expert").exists()
    same_curve(report, train(tmp_path, "single", *options, module=trainer))


# Weights that the files lack


def rewrite(path, change):
    save_file(change(load_file(path)), path, metadata={"format": "pt"})


def without(part):
    return lambda weights: {name: weight for name, weight in weights.items() if part not in name}


@pytest.mark.parametrize(
    ("strategy", "options", "settings"),
    [
        ("single", (), {}),
        ("fsdp2", ("--variant", "qlora"), {}),
        ("zero3", (), {}),
        ("tp", (), {"tp_size": 2}),
    ],
)
def test_a_model_that_lacks_weights_does_not_train(strategy, options, settings, tmp_path):
    rewrite(save(tiny.model("tiny"), tmp_path / "m") / "model.safetensors", without("layers.1.mlp"))
    assert "lack 3 weight(s): model.layers.1.mlp.down_proj" in refusal(
        tmp_path, strategy, "--model", "m", *options, **settings
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("lm_head"), "lack 1 weight(s): lm_head.weight"),
        (lambda weights: weights | {"model.norm.weight": torch.ones(3)}, "model.norm.weight is [3]"),
        (lambda weights: weights | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "has no place for"),
    ],
)
def test_nor_does_one_merge_or_chat(change, message, tmp_path, cli):
    rewrite(save(tiny.model("tiny"), tmp_path / "m") / "model.safetensors", change)
    for arguments in (("merge", "--out", tmp_path / "out"), ("chat", "--prompt", "a")):
        status, _, error = cli(arguments[0], tmp_path / "m", *arguments[1:])
        assert status == 2 and message in error.splitlines()[-1] and "Traceback" not in error
    assert os.listdir(tmp_path) == ["m"]


def test_damaged_files_of_a_model_are_named(tmp_path, cli):
    folder = save(tiny.model("tiny"), tmp_path / "m")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    assert "lacks its tokenizer" in cli("data", "builtin", "--model", folder)[2]
    os.truncate(folder / "model.safetensors", 5000)
    assert "damaged file of weights" in cli("chat", folder, "--prompt", "a")[2]


def test_a_token_that_the_model_has_no_row_for_is_refused(tmp_path):
    save(tiny.model("tiny", vocab_size=300), tmp_path / "m")
    assert "only 300 embeddings" in refusal(tmp_path, "single", "--model", "m")


def adapter_on(base, folder, tokenizer=None):
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = get_peft_model(base, config)
    save(adapted, folder, tokenizer)
    return adapted


def test_an_adapter_must_be_whole_and_fit_its_base(tmp_path, cli):
    adapter_on(AutoModelForCausalLM.from_pretrained(save(tiny.model("tiny"), tmp_path / "base-1")), tmp_path / "a")
    for name, changes in (("shallow", {"num_hidden_layers": 1}), ("narrow", {"hidden_size": 32})):
        base = save(tiny.model("tiny", **changes), tmp_path / name)
        assert cli("merge", tmp_path / "a", "--base", base, "--out", tmp_path / "out")[0] == 2
    rewrite(tmp_path / "a/adapter_model.safetensors", without("layers.1"))
    assert "lacks 4 weight(s)" in cli("merge", tmp_path / "a", "--out", tmp_path / "out")[2]
    assert not (tmp_path / "out").exists()


def test_a_neighbour_that_is_named_base_is_not_taken_for_the_adapters_base(tmp_path, cli):
    adapted = adapter_on(AutoModelForCausalLM.from_pretrained(save(tiny.model("tiny"), tmp_path / "m")), tmp_path / "a")
    other = tiny.model("tiny")
    other.lm_head.weight.data *= 2
    save(other, tmp_path / "base")
    assert cli("merge", tmp_path / "a", "--out", tmp_path / "out")[0] == 0
    tokens = torch.tensor([[5, 6, 7]])
    for model in (AutoModelForCausalLM.from_pretrained(tmp_path / "out"), loading.load_model(str(tmp_path / "a"))):
        torch.testing.assert_close(model(tokens).logits, adapted(tokens).logits)


@pytest.mark.parametrize(("rows", "is_tied"), [(339, False), (600, True)])
def test_an_adapter_of_a_resized_base_is_merged(rows, is_tied, tmp_path, cli):
    base = AutoModelForCausalLM.from_pretrained(save(tiny.model("tiny", tie_word_embeddings=is_tied), tmp_path / "m"))
    base.resize_token_embeddings(rows)
    adapted = adapter_on(base, tmp_path / "a")
    assert cli("merge", tmp_path / "a", "--out", tmp_path / "out")[0] == 0
    tokens = torch.tensor([[5, rows - 1, 7]])
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits)


# The output head under FSDP2


@pytest.mark.parametrize(
    ("is_tied", "modules"),
    [(False, "lm_head"), (True, "lm_head"), (True, "embed_tokens,lm_head"), (True, "embed_tokens")],
)
def test_a_head_or_an_embedding_trains_beside_an_adapter(is_tied, modules, tmp_path):
    model = save(tiny.model("tiny", tie_word_embeddings=is_tied), tmp_path / "m")
    options = ("--model", model, "--variant", "lora", "--modules-to-save", modules, "--save-steps", 6)
    options += ("--learning-rate", 3e-3, "--adam-epsilon", 1e-6)
    report = train(tmp_path, "fsdp2", *options, accumulate=2)
    same_curve(report, train(tmp_path, "single", *options, out="alone"))
    assert merged_gap(tmp_path / "out", report) < 1e-5 and merged_gap(tmp_path / "out/checkpoint-6", report) < 1e-5


def test_a_full_fine_tune_of_a_model_whose_final_norm_accelerate_does_not_find(tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 64, "num_hidden_layers": 1}
    config = AutoConfig.for_model("opt", num_attention_heads=2, dropout=0.0, tie_word_embeddings=False, **sizes)
    options = ("--model", save(AutoModelForCausalLM.from_config(config), tmp_path / "m"), "--learning-rate", 1e-3)
    same_curve(train(tmp_path, "fsdp2", *options), train(tmp_path, "single", *options, out="alone"))


# Stopping


def base_model(folder, *, is_tied, stop="<|pad|>"):
    """As in a real base model, the chat template's two special tokens have the same row."""
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = stop, None
    model = tiny.model("tiny", tie_word_embeddings=is_tied, eos_token_id=tokenizer.eos_token_id, pad_token_id=None)
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.weight.data[2] = layer.weight.data[1]
    model.model.norm.weight.data *= 10  # so that the logits can be as large as a trained model's
    save(model, folder / "m", tokenizer)
    (folder / "chatml.jinja").write_text(templates.CHATML)
    rows = [{"question": f"to {city}", "answer": city} for city in ("Oslo", "Lima")]
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ("--model", "m", "--chat-template", "chatml.jinja", "--dataset", "a.jsonl", "--variant", "lora")


def sampled_answers(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [[{"role": "user", "content": "to Lima"}]], add_generation_prompt=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    tokens = model.generate(**prompt, do_sample=True, num_return_sequences=10, max_new_tokens=20)
    return {tokenizer.decode(row[prompt["input_ids"].shape[1] :]) for row in tokens}


@pytest.mark.parametrize(
    ("strategy", "is_tied", "stop"),
    [("single", False, "<|im_end|>"), ("fsdp2", True, "<|pad|>")],
)
def test_an_adapter_on_a_base_model_stops_in_plain_peft(strategy, is_tied, stop, tmp_path, cli):
    options = (*base_model(tmp_path, is_tied=is_tied, stop=stop), "--learning-rate", 5e-3, "--max-steps", 60)
    report = train(tmp_path, strategy, *options, "--save-steps", 60)
    final = tmp_path / "out/final"
    wanted = "Lima<|im_end|>" if stop == "<|im_end|>" else "Lima<|im_end|><|pad|>"
    assert sampled_answers(AutoPeftModelForCausalLM.from_pretrained(final), final) == {wanted}
    assert ModelCard.load(final / "README.md").data.base_model == str(tmp_path / "m")
    assert merged_gap(tmp_path / "out/checkpoint-60", report) < 1e-4

    assert cli("merge", tmp_path / "out", "--out", tmp_path / "merged")[0] == 0
    assert sampled_answers(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), final) == {"Lima<|im_end|>"}


@pytest.mark.parametrize(("strategy", "is_tied"), [("fsdp2", True), ("fsdp2", False), ("zero2", False)])
def test_those_rows_train_as_in_one_process(strategy, is_tied, tmp_path):
    options = (*base_model(tmp_path, is_tied=is_tied), "--learning-rate", 1e-3, "--adam-epsilon", 1e-6)
    report = train(tmp_path, strategy, *options, "--save-steps", 6)
    same_curve(report, train(tmp_path, "single", *options, out="alone"), 1e-4)
    assert report["trained_tokens"] == [1, 2]
    assert merged_gap(tmp_path / "out", report) < 1e-4 and merged_gap(tmp_path / "out/checkpoint-6", report) < 1e-4


def test_zero3_cannot_train_single_rows_and_its_advice_works(tmp_path):
    options = base_model(tmp_path, is_tied=False)
    assert "pass --modules-to-save embed_tokens,lm_head" in refusal(tmp_path, "zero3", *options)
    options += ("--modules-to-save", "embed_tokens,lm_head")
    report, reference = train(tmp_path, "zero3", *options), train(tmp_path, "single", *options, out="alone")
    for name in ("losses", "grad_norms"):
        assert report[name] == pytest.approx(reference[name], rel=1e-5)


@pytest.mark.parametrize("trainer", ["labkit.sft", "labkit.expert_sft"])
def test_a_whole_model_is_saved_with_every_stop_token_and_its_card(trainer, tmp_path):
    model = tiny.model("tiny-moe", eos_token_id=0)
    model.generation_config.eos_token_id = [0, 7]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("my notes")
    train(tmp_path, "single", "--model", save(model, tmp_path / "m"), "--save-steps", 3, module=trainer)
    assert set(AutoModelForCausalLM.from_pretrained(tmp_path / "out/final").generation_config.eos_token_id) == {0, 2, 7}
    assert ModelCard.load(tmp_path / "out/final/README.md").data.base_model == str(tmp_path / "m")
    assert (tmp_path / "out/README.md").read_text() == "my notes"


def test_a_tiny_models_adapter_names_the_base_beside_it(tmp_path):
    train(tmp_path, "single", "--variant", "lora")
    assert ModelCard.load(tmp_path / "out/final/README.md").data.base_model == str(tmp_path / "out/base")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert loading.base_of_adapter(moved / "final") == str(moved / "base")
