"""Which layers get an adapter."""

import pytest
import torch

import labkit
from labkit import UserError, planner
from labkit.finetune.models import adapters
from labkit.planner import meta


@pytest.mark.parametrize("method", ["lora", "moe-lora"])
@pytest.mark.parametrize("preset", ["Qwen3-30B-A3B", "Mixtral-8x7B", "OLMoE-1B-7B", "Granite-3.1-1B-A400M"])
def test_each_family_gets_the_adapters_that_the_planner_counts(preset, method):
    from peft import get_peft_model

    config = planner.config_of(preset) | {"num_hidden_layers": 2}
    with torch.device("meta"):
        model = meta.build(config, preset)
        model = get_peft_model(model, adapters.lora_config(model, method, 16, 32))
    assert model.get_nb_trainable_parameters()[0] == labkit.plan(config, method=method).trainable_params
    assert {module.scaling["default"] for module in model.modules() if hasattr(module, "lora_A")} == {2}


def test_a_target_that_matches_nothing_is_an_error():
    model = meta.build(planner.config_of("tiny"), "tiny")
    with pytest.raises(UserError, match="did you mean q_proj"):
        adapters.lora_config(model, "lora", 4, 8, ["qproj"])
    with pytest.raises(UserError, match="has none"):
        adapters.lora_config(model, "moe-lora", 4, 8)
