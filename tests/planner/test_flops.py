"""The planner's counts of work, against what PyTorch sees a real model do."""

import pytest
import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from labkit import planner
from labkit.finetune import trace
from labkit.planner import elementwise

aten = torch.ops.aten


def grouped(a, b, *args, **kwargs):
    """Experts' rows against their weights, or, for the weights' gradient, two matrices that share their rows."""
    return 2 * a[0] * a[1] * b[-1]


# The counter has formulas for the GPU's attention kernels, and none for the CPU's twins or for grouped products.
FORMULAS = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *a, **kw: flop_counter.sdpa_flop_count(q, k, v),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda g, q, k, v, *a, **kw: (
        flop_counter.sdpa_backward_flop_count(g, q, k, v)
    ),
    aten._grouped_mm: grouped,
}


def counted_flops(config, plan):
    with torch.device("meta"):
        model = trace.build(config, plan)
    with trace._fake_tensors():
        trace._leave_meta(model)
        tokens = torch.zeros(plan.setup.batch, plan.setup.seq_len, dtype=torch.long)
        options = {"fused_lm_head": True} if plan.setup.loss == "fused" else {}
        with flop_counter.FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
            model(input_ids=tokens, labels=tokens, use_cache=False, **options).loss.backward()
    return counter.get_total_flops()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("Qwen3-8B", {"checkpointing": False}),
        ("Qwen3-8B", {"seq_len": 16384}),
        ("Qwen3-8B", {"method": "lora", "lora_rank": 128}),
        ("Llama-3.2-3B", {"method": "lora", "lora_targets": "q_proj,v_proj"}),
        ("Llama-2-7B", {"method": "lora", "checkpointing": False, "batch": 2}),
        ("Phi-4", {}),
        ("Gemma-2-9B", {}),
        ("Gemma-3-1B", {"seq_len": 512}),
        ("Mixtral-8x7B", {}),
        ("Qwen3-30B-A3B", {"checkpointing": False}),
        ("Qwen3-30B-A3B", {"method": "moe-lora"}),
        ("Qwen1.5-MoE-A2.7B", {}),
        ("DeepSeek-V2-Lite", {}),
    ],
)
def test_flops_agree_with_pytorchs_counter(model, options):
    config = planner.config_of(model) | {"num_hidden_layers": 6}
    plan = planner.plan(config, **{"precision": "bf16", "loss": "full"} | options)
    assert sum(plan.flops.values()) == pytest.approx(counted_flops(config, plan), rel=0.02)


@pytest.mark.slow
def test_the_fused_loss_forms_its_logits_twice():
    config = planner.config_of("tiny") | {"vocab_size": 8192}
    plan = planner.plan(config, precision="fp32", seq_len=64, checkpointing=False)
    model, tokens = trace.build(config, plan), torch.zeros(1, 64, dtype=torch.long)
    formulas = FORMULAS | {aten.addmm_: lambda total, a, b, **kwargs: 2 * a[0] * a[1] * b[1]}
    with flop_counter.FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(input_ids=tokens, labels=tokens, use_cache=False, fused_lm_head=True).loss.backward()
    assert sum(plan.flops.values()) == pytest.approx(counter.get_total_flops(), rel=0.02)


class Operators(TorchDispatchMode):
    kernels = moved = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and operator.overloadpacket not in (aten._unsafe_view, torch.ops.prim.device):
            self.kernels += 1
            if "mm" not in str(operator) and "attention" not in str(operator):
                self.moved += sum(x.nbytes for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor))
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method"), [("Qwen3-8B", "full"), ("Llama-2-7B", "full"), ("Qwen3-30B-A3B", "full"), ("Qwen3-8B", "lora")]
)
def test_bytes_and_kernels_between_the_products_are_those_of_a_real_layer(model, method):
    def of_depth(depth):
        config = planner.config_of(model) | {"num_hidden_layers": depth}
        plan = planner.plan(
            config, precision="mixed" if method == "lora" else "bf16", method=method, loss="full", checkpointing=False
        )
        with torch.device("meta"):
            built = trace.build(config, plan)
        with trace._fake_tensors(), torch.autocast("cpu", torch.bfloat16, enabled=method == "lora"):
            trace._leave_meta(built)
            tokens = torch.zeros(1, 2048, dtype=torch.long)
            with Operators() as seen:
                built(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        moved = elementwise.bytes_in_layers(plan.shape, plan.setup)
        moved += elementwise.AROUND_ATTENTION * (
            -2048 * depth * plan.shape.layers[0][0].attended
        )  # no operator shows it
        kernels = elementwise.kernels(plan.shape, plan.setup)
        return torch.tensor(
            [[moved.forward + moved.backward, kernels.forward + kernels.backward], [seen.moved, seen.kernels]]
        )

    planned, seen = (of_depth(3) - of_depth(2)).tolist()
    assert planned[0] == pytest.approx(seen[0], rel=0.1)
    assert planned[1] == pytest.approx(seen[1], rel=0.2)
