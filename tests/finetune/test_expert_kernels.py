"""Which kernel and precision the expert loop takes on each card, and how each kernel stores its weights."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from labkit import kernel_support
from labkit.finetune.models import tiny
from labkit.finetune.parallel import kernels, moe_model
from labkit.finetune.training import expert_checkpoints
from labkit.finetune.training.checkpoints import Checkpoint
from labkit.parallel import ExpertMesh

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
    expert_checkpoints.fill(merged, Checkpoint(tmp_path, {"experts": experts, "precision": "mxfp8", "ep_size": 2}))
    torch.testing.assert_close(merged.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_interleaving_goes_both_ways():
    rows = torch.arange(8)[:, None]
    assert kernels.interleave(rows, 2).flatten().tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    assert kernels.deinterleave(kernels.interleave(rows, 2), 2).equal(rows)


@given(
    st.sampled_from(kernel_support.EXPERTS),
    st.sampled_from(kernel_support.PRECISIONS),
    st.sampled_from([None, (7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (11, 0), (12, 0)]),
    st.booleans(),
)
def test_a_refusal_names_a_choice_that_works(experts, precision, card, installed):
    asked = {"--experts": experts, "--precision": precision}
    for _ in range(2):  # an old card can refuse the first suggestion too
        if reason := kernel_support.why_not(*asked.values(), card, installed):
            advice = reason.rpartition(": use ")[2].partition(",")[0].split()
            asked |= dict(zip(advice[::2], advice[1::2], strict=True))
    assert kernel_support.why_not(*asked.values(), card, installed) is None or asked["--experts"] == "hf"


def test_recipes_by_card():
    cards = [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]
    allowed = {
        p: [card for card in cards if not kernel_support.why_not("te-grouped", p, card, True)] for p in ("fp8", "mxfp8")
    }
    assert allowed == {"fp8": cards[1:], "mxfp8": [(10, 0)]}
