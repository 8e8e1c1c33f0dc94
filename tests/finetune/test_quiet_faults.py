"""Defaults, messages and configs that could hide a fault until a run is on a GPU, or for ever."""

import ast
import json
import logging
import socket
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from labkit import kernel_support, labs, noise, planner
from labkit.classroom import build
from labkit.finetune.models import tiny
from labkit.finetune.parallel import kernels, moe_model
from labkit.finetune.training import expert_checkpoints
from labkit.parallel import ExpertMesh
from labkit.planner import meta
from tests.support import command

CARDS = {"T4": (7, 5), "A100": (8, 0), "H100": (9, 0), "B200": (10, 0)}


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_experts_have_master_weights_unless_bf16_is_named(card):
    assert kernel_support.choose("auto", None, card, installed=True).precision == ("fp32" if card < (8, 0) else "mixed")


@pytest.mark.parametrize("precision", kernel_support.PRECISIONS)
def test_only_bf16_keeps_its_weights_in_bf16(precision, tmp_path):
    tiny.save("tiny-mixtral", tmp_path)
    choice = kernel_support.KernelChoice("loop", precision)
    model, _ = moe_model.load(str(tmp_path), choice, ExpertMesh(), torch.device("cpu"))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16 if precision == "bf16" else torch.float32}


@pytest.mark.parametrize("card", [None, *CARDS.values()])
def test_the_ladder_starts_with_a_rung_that_the_card_can_run(card):
    assert kernel_support.why_not(*kernel_support.ladder_for(card)[0], card, installed=False) is None


@pytest.mark.parametrize("experts", ["te-loop", "te-grouped", "te-fused"])
def test_transformer_engines_checkpoints_merge_without_it(experts, tmp_path):
    trained, state = tiny.model("tiny-mixtral"), {}
    for name, weight in trained.named_parameters():
        weight.data += 1
        if ".experts." not in name:
            state[name] = {"weight": weight.detach()}
            continue
        block, _, matrix = name.removesuffix("_proj").rpartition(".")
        for expert, own in enumerate(weight.detach()):
            if experts == "te-fused" and matrix == "gate_up":
                own = kernels.interleave(own, kernels.FUSED_INTERLEAVING)
            ep_rank, local = divmod(expert, len(weight) // 2)
            leaf = f"{local}.weight" if experts == "te-loop" else f"weight{local}"
            state[f"ep_rank_{ep_rank}.{block}.kernel.{matrix}.{leaf}"] = {"weight": own.clone()}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)

    merged = tiny.model("tiny-mixtral")
    expert_checkpoints.fill(
        merged, tmp_path, {"format_version": 2, "experts": experts, "precision": "mxfp8", "ep_size": 2}
    )
    torch.testing.assert_close(merged.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_transformers_warnings_and_a_scripts_mismatch_are_shown():
    noise.hush()
    noise.quieten_hugging_face()
    meta.shape_of(planner.config_of("tiny"), "tiny")  # as a trainer's plan does for an unknown family
    assert logging.getLogger("transformers.modeling_utils").isEnabledFor(logging.WARNING)
    warning = "Gradient accumulation steps mismatch: GradientAccumulationPlugin has 1, DeepSpeed config has 4.\n"
    assert noise.without_known_lines(warning) == warning


def test_no_script_of_the_labs_downloads_kernels():
    cells = [cell.source for source in labs.everything().values() for cell in build.solved(source).cells]
    scripts = [cell.partition("\n")[2] for cell in cells if cell.startswith("%%writefile") and ".py\n" in cell[:80]]
    scripts += [path.read_text() for path in labs.FOLDER.glob("*/designs/*.py")]
    calls = [ast.unparse(node) for text in scripts for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    loads = [call for call in calls if call.startswith("AutoModelForCausalLM.from_pretrained")]
    assert len(loads) >= 10 and [call for call in loads if "use_kernels=False" not in call] == []


@pytest.mark.slow
def test_a_network_failure_is_not_a_file_that_the_model_lacks(tmp_path):
    with socket.socket() as closed:  # bound, and not listening, so every connection is refused
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        code = "import time; time.sleep = lambda _: None\nfrom labkit.finetune.models import loading\nloading.find_file('a/b', 'c.json')"
        assert "the Hub could not be reached" in command(sys.executable, "-c", code, env=hub, ok=False).stderr


@pytest.mark.parametrize("key", ["hidden_size", "num_key_value_heads", "max_position_embeddings", "sliding_window"])
@pytest.mark.parametrize("digits", [30, 400, 5000])
def test_an_absurd_integer_in_a_config_is_refused(key, digits, tmp_path, cli):
    text = json.dumps(planner.config_of("Qwen3-8B") | {key: "NUMBER"}).replace('"NUMBER"', "9" * digits)
    (tmp_path / "config.json").write_text(text)
    status, _, error = cli("plan", tmp_path / "config.json")
    assert status == 2 and len(error) < 400 and (key in error or "thousands of digits" in error)
