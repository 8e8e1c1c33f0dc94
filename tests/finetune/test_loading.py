"""How the trainer brings a model in, and what it does on cards without bf16."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from labkit import read_report
from labkit.finetune.models import loading, quantized, tiny
from tests.support import command
from tests.support.launching import alone, merged_gap, same_curve, train, words

pytestmark = pytest.mark.slow


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_checkpoint_that_came_quantized_is_sharded_and_merged(tmp_path):
    tiny.save("tiny", tmp_path / "plain")
    packed = loading.load_base(str(tmp_path / "plain"), dtype="bfloat16", quantization_config=quantized.nf4("bfloat16"))
    packed.save_pretrained(tmp_path / "nf4")
    tiny.tokenizer().save_pretrained(tmp_path / "nf4")
    options = ("--model", "nf4", "--variant", "lora", "--learning-rate", 3e-3)

    report = train(tmp_path, "fsdp2", *options)
    same_curve(report, train(tmp_path, "single", *options, out="alone"))
    assert report["quantization"]["sharded"] and report["ranks"][1]["loaded_bytes"] == 0
    assert merged_gap(tmp_path / "out", report, "--base", str(tmp_path / "nf4")) < 1e-5
    refused = command(*words(tmp_path, "single", "--model", "nf4", out="full"), cwd=tmp_path, ok=False)
    assert "the checkpoint is quantized" in refused.stderr and not (tmp_path / "full").exists()


def test_a_checkpoint_in_fp8_is_unpacked_and_trains_in_full(tmp_path):
    for name in ("fp8", "rounded"):
        tiny.save("tiny", tmp_path / name)
    stored, rounded = (load_file(tmp_path / "fp8/model.safetensors") for _ in range(2))
    for name in [name for name in stored if "_proj" in name]:
        scale, (rows, columns) = 2.0**-10, stored[name].shape
        stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full((rows // 32, columns // 32), scale)
        rounded[name] = stored[name].float() * scale
    for name, tensors in (("fp8", stored), ("rounded", rounded)):
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / name / "model.safetensors")
    edit_config(tmp_path / "fp8", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    same_curve(train(tmp_path, "fsdp2", "--model", "fp8"), train(tmp_path, "single", "--model", "rounded", out="alone"))


def test_long_rows_fill_the_plan(tmp_path):
    report = train(tmp_path, "single", "--dataset", "builtin-long", "--max-length", 300, "--max-steps", 1)
    assert report["data"]["tokens"] == 300 * report["data"]["rows"] and report["plan"]["options"]["seq_len"] == 300


@pytest.mark.parametrize(
    ("strategy", "variant"), [("ddp", "lora"), ("fsdp2", "qlora"), ("fsdp2", "full"), ("zero3", "full")]
)
def test_fp16_follows_fp32(strategy, variant, tmp_path):
    report = train(tmp_path, strategy, "--variant", variant, "--precision", "fp16")
    reference = alone("--variant", variant)
    same_curve(report, reference, 0.02)
    assert report["losses"] != reference["losses"] and report["skipped_steps"] == []
    assert merged_gap(tmp_path / "out", report) < 0.01


@pytest.mark.parametrize("strategy", ["fsdp2", "zero2"])
def test_an_overflow_skips_the_step_and_the_scale_survives_a_resume(strategy, tmp_path):
    model = tiny.model("tiny")
    model.model.norm.weight.data *= 8  # so that gradients times 2**16 pass fp16's largest value
    model.save_pretrained(tmp_path / "loud")
    tiny.tokenizer().save_pretrained(tmp_path / "loud")
    options = ("--model", "loud", "--precision", "fp16", "--max-steps", 10, "--save-steps", 6, "--learning-rate", 1e-3)

    report = train(tmp_path, strategy, *options)
    skipped = report["skipped_steps"]
    assert skipped[0] == 1 and skipped[-1] <= 6 and report["losses"][-1] < report["losses"][0] - 0.5
    assert [
        step for step, norm in enumerate(report["grad_norms"], 1) if norm is None or not math.isfinite(norm)
    ] == skipped
    command(*words(tmp_path, strategy, *options, "--resume", "out/checkpoint-6", out="resumed"), cwd=tmp_path)
    resumed = read_report(tmp_path / "resumed")
    assert resumed["skipped_steps"] == skipped and resumed["losses"] == pytest.approx(report["losses"], abs=1e-5)


def test_sdpa_gets_a_mask_only_for_packed_rows_and_then_one_for_each(monkeypatch):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    from labkit.finetune.training import trl_model
    from labkit.finetune.training.trl_config import TrlConfig

    model, masks = tiny.model("tiny"), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def watch(*args, attn_mask=None, **others):
        masks.append(attn_mask)
        return attend(*args, attn_mask=attn_mask, **others)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watch)
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=trl_model.joins_packed_rows(model))
    padded = collate([{"input_ids": [5] * 8}, {"input_ids": [6] * 3}])
    with_mask = model(**padded).loss
    assert masks.pop() is not None
    trl_model.keep_attention_lean(model, TrlConfig())
    assert model(**padded).loss.item() == pytest.approx(with_mask.item(), abs=1e-6) and masks.pop() is None
    model(**collate([{"input_ids": [5] * 8, "seq_lengths": [5, 3]}] * 4), use_cache=False)
    assert masks.pop().shape == (4, 1, 8, 8)


def test_evaluating_leaves_packed_weights_as_they_are_on_any_cpu(tmp_path, monkeypatch):
    import bitsandbytes

    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    tiny.save("tiny", tmp_path)
    model = loading.load_base(str(tmp_path), quantization_config=quantized.nf4("float32"), device_map={"": "cpu"})
    before = {name: layer.weight.data.clone() for name, layer in quantized.packed_layers(model).items()}
    with torch.no_grad():
        model.eval()(torch.tensor([[5, 6, 7]]))
    assert before and all(
        layer.weight.data.equal(before[name]) for name, layer in quantized.packed_layers(model).items()
    )
