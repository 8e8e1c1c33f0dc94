"""A family of models is one description, in labkit/families.py."""

import ast
import dataclasses
import random
import re
from pathlib import Path

import pytest

import labkit
from labkit import families, planner
from labkit.families import FAMILIES
from labkit.planner import commands, counting, meta

SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias")
SIZES = "hidden_size intermediate_size vocab_size moe_intermediate_size shared_expert_intermediate_size kv_lora_rank"


def small_config(model_type, switch=None):
    """With transformers' defaults for the three switches, or with one on and the others off."""
    import transformers

    rng = random.Random(f"{model_type} {switch}")
    config = {key: 16 * rng.randint(2, 9) for key in SIZES.split()}
    if switch:
        config |= {key: key == switch for key in SWITCHES}
    stored_keys = transformers.AutoConfig.for_model(model_type).to_dict()
    config |= {key: 8 for key in ("num_local_experts", "num_experts", "n_routed_experts") if key in stored_keys}
    return config | {
        "model_type": model_type,
        "num_attention_heads": 4,
        "num_key_value_heads": rng.choice([2, 4]),
        "pad_token_id": 0,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 3,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32 if switch else None,
        "decoder_sparse_step": 1 if switch else 2,
    }


def counts(shape):
    return shape.total_params, shape.active_params, shape.layer_class


@pytest.mark.parametrize("model_type", [name for name, f in FAMILIES.items() if f.is_counted and not f.text_type])
def test_each_family_counts_as_transformers_builds_it(model_type):
    for switch in (None, *SWITCHES):
        config = small_config(model_type, switch)
        assert counts(counting.shape_of(config, "x")) == counts(meta.shape_of(config, "x")), switch


def test_each_description_is_of_a_type_that_transformers_knows():
    import transformers

    assert not FAMILIES.keys() - transformers.CONFIG_MAPPING.keys()


def test_a_new_family_needs_only_its_description(monkeypatch):
    config = small_config("granite")
    assert counting.shape_of(config, "x") is None
    before = labkit.plan(config, gpus=2, tp_size=2, strategy="fsdp2")
    assert before.evidence == "none" and "granite" in before.no_launch

    described = families.Family(name="Granite", layer_class="GraniteDecoderLayer", trains_with_tensor_parallelism=True)
    monkeypatch.setitem(FAMILIES, "granite", described)
    assert counts(counting.shape_of(config, "x")) == counts(meta.shape_of(config, "x"))
    after = labkit.plan(config, gpus=2, tp_size=2, strategy="fsdp2")
    assert after.evidence == "cpu" and after.no_launch is None


def test_a_description_decides_what_the_expert_trainer_takes(monkeypatch):
    assert "trains Mixtral and Qwen3-MoE models" in labkit.plan("OLMoE-1B-7B", gpus=8, ep_size=8).refusal
    monkeypatch.setitem(FAMILIES, "olmoe", dataclasses.replace(FAMILIES["olmoe"], trains_with_expert_parallelism=True))
    assert "-m labkit.expert_sft" in commands.for_shell(labkit.plan("OLMoE-1B-7B", gpus=8, ep_size=8))


def test_no_other_module_of_the_core_names_a_family():
    """A preset's name is a model, such as Qwen3-8B, and so is not a match."""
    package = Path(labkit.__file__).parent
    stems = {re.match("[a-z]+", name)[0] for name in FAMILIES} - {"gpt"}
    is_a_family = re.compile(rf"gpt_oss|({'|'.join(stems)})\w*", re.I).fullmatch
    found = []
    for path in package.rglob("*.py"):
        name = path.relative_to(package)
        # published.py is data: the configs of other people's runs.
        if name.parts[0] in ("families.py", "finetune", "classroom", "migrate") or name.name == "published.py":
            continue
        constants = [node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)]
        found += [f"{name}: {text}" for text in constants if isinstance(text, str) and is_a_family(text)]
    assert not found


def test_a_checkpoints_own_names_are_lora_targets():
    def trained(targets):
        return planner.plan("Mixtral-8x7B", method="lora", lora_targets=targets).trainable_params

    assert trained("w1,w2,w3") == trained("gate_proj,up_proj,down_proj") > 0
