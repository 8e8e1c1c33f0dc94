"""The planner's memory and traffic under tensor, pipeline and context parallelism, against real ranks.

The ranks run the labs' own scripts and answers, or load the model as labkit.sft does.
"""

import functools
import sys
import warnings

import cloudpickle
import peft
import pytest
import torch
import torch.distributed as dist
from trl.trainer import utils

import labkit
from labkit import labs, noise, planner
from labkit.classroom import build
from labkit.finetune import trace
from labkit.finetune.models import tiny
from labkit.finetune.models.adapters import lora_config
from labkit.finetune.parallel import tensor_parallel
from labkit.labs.common.answers import load_answers

pytestmark = pytest.mark.slow
# Send the ranks' functions as a notebook does. The fork server then imports their libraries once, and no rank has to.
cloudpickle.register_pickle_by_value(sys.modules[__name__])
SIZES = {"num_hidden_layers": 6, "hidden_size": 128, "intermediate_size": 384, "head_dim": 16, "vocab_size": 2048}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}
CONFIG = planner.config_of("tiny") | SIZES


@pytest.fixture(scope="module", autouse=True)
def preload_trl():
    """The fork server imports only labkit's modules and a few others. This one brings TRL and PEFT with it."""
    from labkit.finetune.training import trl_loop

    labkit.spawn(lambda rank, world_size: trl_loop.__name__, world_size=1, timeout=300)


@pytest.fixture(autouse=True)
def narrow_tile(monkeypatch):
    """TRL's tile of logits would dwarf this model, so the ranks and the plan both make it as wide as the vocabulary."""
    monkeypatch.setattr("labkit.planner.step.TILE_WORDS", SIZES["vocab_size"])


@functools.cache
def script(lab):
    (cell,) = [c.source for c in build.solved(labs.find(lab)).cells if c.source.startswith("%%writefile train_")]
    return cell.partition("\n")[2]


def names_in(text):
    names = {"__name__": "script"}
    exec(text, names)
    return names


def second_step(model, step):
    """Return the second step's peak memory, and the bytes that this rank would send in it with ring collectives."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=False)

    def whole_step():
        step()
        optimizer.step()
        optimizer.zero_grad()

    whole_step()
    with labkit.record() as recording, labkit.MemoryTracker(model, optimizer) as tracker:
        whole_step()
    sent = 0
    for call in recording.calls:
        share = 1 - 1 / len(call.group[1])
        sent += call.bytes * {"send": 1, "recv": 0, "all_reduce": 2 * share}.get(call.kind, share)
    return tracker.peak, sent


def holds(plan, measured, *, traffic=True):
    peak, sent = max(measured)
    assert plan.peak_bytes == pytest.approx(peak, rel=0.05)
    assert not traffic or plan.traffic_bytes == pytest.approx(sent, rel=0.15)


def as_labkit_sft(rank, world_size, folder, plan):
    warnings.simplefilter("ignore")
    noise.quieten_hugging_face()
    setup = plan.setup
    options = {
        "dtype": "bfloat16" if setup.is_mixed and not setup.trains_base else "float32",
        "trust_remote_code": False,
    }
    model = tensor_parallel.load(folder, plan.layout, options, is_mixed=setup.is_mixed).train()
    for parameter in model.parameters():  # on a CPU a slice is a view of the file, and on a card it is a copy
        if hasattr(parameter, "to_local"):
            parameter._local_tensor = parameter._local_tensor.clone()
    utils._CHUNKED_LOGPROB_CHUNK_SIZE = SIZES["vocab_size"]  # a real vocabulary fills TRL's tile
    utils.add_fused_lm_head(model)
    if setup.checkpointing:
        model.activation_checkpointing_enable()
    if not setup.trains_base:
        model = peft.get_peft_model(model, lora_config(model, "lora", setup.lora_rank, 32)).base_model.model
    ids = torch.ones(setup.batch, setup.seq_len, dtype=torch.long)

    def step():
        with trace._fused_kernel("fused"):
            with torch.autocast("cpu", torch.bfloat16, enabled=setup.is_mixed):
                loss = model(input_ids=ids, labels=ids, use_cache=False, fused_lm_head=True).loss
            loss.backward()

    return second_step(model, step)


@pytest.mark.parametrize(
    "options",
    [
        {"gpus": 2, "precision": "fp32", "checkpointing": False},
        {"gpus": 2, "precision": "mixed", "batch": 4},
        {"gpus": 4, "precision": "mixed", "checkpointing": False},
        {"gpus": 4, "precision": "fp32", "seq_len": 16},
        {
            "gpus": 4,
            "precision": "mixed",
            "method": "lora",
            "lora_rank": 2,
            "checkpointing": False,
        },  # far below the width, as a real rank is
    ],
    ids=str,
)
def test_tensor_parallelism(options, tmp_path):
    tiny.model("tiny", **SIZES).save_pretrained(tmp_path)
    plan = labkit.plan(
        CONFIG, **{"strategy": "fsdp2", "tp_size": 2, "seq_len": 256, "optimizer": "adamw-fused"} | options
    )
    holds(plan, labkit.spawn(as_labkit_sft, str(tmp_path), plan, world_size=options["gpus"], timeout=300))


def as_lab_13(rank, world_size, model, text, plan):
    warnings.simplefilter("ignore")
    names = names_in(text)
    mesh = dist.init_device_mesh("cpu", (world_size // 2, 2), mesh_dim_names=("dp", "tp"))
    names["split"](model.train(), mesh, names["MixedPrecisionPolicy"]())
    ids = torch.ones(plan.setup.batch, plan.setup.seq_len, dtype=torch.long)
    return second_step(model, lambda: names["backward"](model, ids, ids, mesh))


BY_HAND = {"precision": "fp32", "loss": "full", "optimizer": "adamw-fused", "checkpointing": False}


def test_sequence_parallelism():
    plan = labkit.plan(CONFIG, gpus=4, strategy="fsdp2", tp_size=2, sequence_parallel=True, seq_len=512, **BY_HAND)
    holds(plan, labkit.spawn(as_lab_13, tiny.model("tiny", **SIZES), script("13"), plan, world_size=4, timeout=300))


def as_lab_14(rank, world_size, model, pipeline_class, plan):
    pipeline = pipeline_class(model.train(), plan.stage_layers)
    returned = {}  # with a full loss, the planner takes the loop to hold the logits until backward ends
    model.lm_head.register_forward_hook(lambda module, args, logits: returned.update(logits=logits))
    ids = torch.ones(plan.setup.batch, plan.setup.seq_len, dtype=torch.long)
    return second_step(pipeline.stage, lambda: pipeline.step([(ids, ids)] * plan.setup.grad_accum))


@pytest.mark.parametrize(
    ("stages", "micro_batches", "vocabulary", "fullest"), [(4, 6, 512, 0), (2, 1, 8192, 1), (3, 2, 512, 0)]
)
def test_a_pipeline(stages, micro_batches, vocabulary, fullest):
    sizes = SIZES | {"vocab_size": vocabulary, "num_hidden_layers": 12}
    plan = labkit.plan(CONFIG | sizes, gpus=stages, pp_size=stages, grad_accum=micro_batches, seq_len=256, **BY_HAND)
    pipeline = load_answers(labs.find("14"))["pipelined_model"]
    measured = labkit.spawn(as_lab_14, tiny.model("tiny", **sizes), pipeline, plan, world_size=stages, timeout=300)
    assert plan.fullest_stage == measured.index(max(measured)) == fullest
    holds(plan, measured)


def as_lab_15(rank, world_size, model, ulysses, ring, plan):
    from transformers import AttentionInterface

    warnings.simplefilter("ignore")
    positions = torch.arange(plan.setup.seq_len).chunk(world_size)

    def attention(module, q, k, v, mask, **_):
        return (ring.apply(q, k, v, positions) if ring else ulysses(q, k, v)).transpose(1, 2), None

    AttentionInterface.register("split", attention)
    model.train().set_attn_implementation("split")
    if plan.setup.checkpointing:
        model.activation_checkpointing_enable()
    trace.shard(model, plan, dist.init_device_mesh("cpu", (world_size,)))
    ids = torch.ones(plan.setup.batch, len(positions[rank]), dtype=torch.long)

    def step():
        output = model(ids, position_ids=positions[rank][None], labels=ids, use_cache=False)
        output.loss.backward()

    return second_step(model, step)


@pytest.mark.parametrize(("kind", "checkpointing"), [("ring", False), ("ring", True), ("ulysses", False)])
def test_context_parallelism(kind, checkpointing):
    """The lab's ring has no grouped queries and keeps a block's scores, so the blocks are short. Plans assume a ring."""
    sizes = SIZES | {"num_key_value_heads": 8}
    options = BY_HAND | {"checkpointing": checkpointing, "batch": 16, "seq_len": 64}
    plan = labkit.plan(CONFIG | sizes, gpus=4, strategy="fsdp2", cp_size=4, **options)
    answers = load_answers(labs.find("15"))
    ring = answers["ring_attention"] if kind == "ring" else None
    measured = labkit.spawn(
        as_lab_15, tiny.model("tiny", **sizes), answers["ulysses_attention"], ring, plan, world_size=4, timeout=300
    )
    holds(plan, measured, traffic=kind == "ring")
