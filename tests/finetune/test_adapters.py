"""Which layers get an adapter."""

import pytest
import torch

import labkit
from labkit import UserError, planner
from labkit.finetune.models import adapters, quantized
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


@pytest.mark.parametrize("width", [7, 16, 64, 96, 160])
def test_a_4_bit_layer_of_any_width_computes_with_its_own_codes_and_scales(width):
    bnb = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(width, 32, bias=False, quant_type="nf4", compress_statistics=False)
    layer.weight.data *= torch.rand(32, 1)
    layer.to("cpu")
    quantized.keep_packing(layer)
    packed, state = layer.weight.data.flatten(), layer.weight.quant_state
    codes = torch.stack([packed >> 4, packed & 15], dim=1).flatten().long()
    weight = (state.code[codes] * state.absmax.repeat_interleave(64)[: len(codes)]).view(32, width)
    torch.testing.assert_close(layer(torch.eye(width)), weight.T)
