"""The planner against real ranks, for what a trace cannot follow: loading, the expert loop, packing and FSDP1."""

import functools
import os
import warnings

import pytest
import torch
from torch import nn

import labkit
from labkit import planner
from labkit.finetune.models import quantized, tiny
from labkit.ranks import memory

pytestmark = pytest.mark.slow
DEEP = {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 512, "head_dim": 32}


def save(folder, name, **changes):
    tiny.model(name, **changes).save_pretrained(folder)
    return planner.config_of(name) | changes


def load_and_shard(rank, world_size, folder, method, ours):
    """On a CPU, rank 1's tensors are exactly what its card would hold."""
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
    from peft import get_peft_model

    from labkit import noise
    from labkit.finetune.models import adapters, loading
    from labkit.finetune.parallel import sharded_loading
    from labkit.finetune.training import trl_model
    from labkit.finetune.training.trl_config import TrlConfig

    noise.quieten_hugging_face()
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator, cpu = Accelerator(cpu=True, fsdp_plugin=plugin), torch.device("cpu")
    layout = labkit.Layout.preset("fsdp2", world_size)
    storage = "float32" if method == "qlora" else None
    if ours:
        model = trl_model.load(
            folder, TrlConfig(layout=layout, method=method, precision="fp32", quant_storage=storage), cpu
        )
    else:
        model = loading.load_base(folder, quantization_config=quantized.nf4("float32", storage))
    if method != "full":
        model = get_peft_model(model, adapters.lora_config(model, method, 16, 32))
    with memory.Tracker([p for p in model.parameters() if not p.is_meta]) as tracker:
        if ours:
            sharded_loading.match_main(model, cpu)
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    return tracker.peak


@pytest.mark.parametrize("method", ["full", "qlora"])
def test_loading_stays_within_its_moment(method, tmp_path):
    plan = labkit.plan(save(tmp_path, "tiny", **DEEP), gpus=2, strategy="fsdp2", method=method, precision="fp32")
    (planned,) = [moment.total for moment in plan.moments if "load" in moment.name]
    peaks = labkit.spawn(load_and_shard, str(tmp_path), method, True, timeout=300)
    assert 0.7 * planned < peaks[1] <= planned
    assert peaks[0] <= planned + plan.host_parts["loading_or_saving"]  # rank 0's card and its host
    if method == "qlora":  # the control: the libraries' own way
        assert labkit.spawn(load_and_shard, str(tmp_path), method, False, timeout=300)[1] > 2 * planned


def expert_step(rank, world_size, folder, options):
    from labkit.finetune.parallel import expert_parallel, moe_model
    from labkit.finetune.training import expert_loop, settings
    from labkit.kernel_support import KernelChoice
    from labkit.parallel import ExpertMesh

    expert_parallel.BUCKET_BYTES = 1  # at this size, one bucket of 25 MiB would be all the gradients
    choice, mesh = KernelChoice("grouped", options["precision"]), ExpertMesh.build("cpu", world_size)
    model, _ = moe_model.load(folder, choice, mesh, torch.device("cpu"))
    if options["checkpointing"]:
        moe_model.enable_checkpointing(model, choice)
    for layer in model.model.layers:  # the plan is for tokens that spread evenly
        layer.mlp.experts.register_forward_pre_hook(
            lambda block, args: (args[0], torch.arange(args[1].numel()).view_as(args[1]) % block.experts, args[2])
        )
    optimizer = expert_loop.make_optimizer(model, settings.OPTIMIZER_DEFAULTS)
    tokens = torch.randint(500, (options["seq_len"],)).tolist()
    batch = moe_model.collate([{"input_ids": tokens, "labels": tokens}], choice)
    for _ in range(2):
        with memory.Tracker(model, optimizer) as tracker:
            expert_loop.compute_gradients(model, mesh, choice, [batch], len(tokens))
            optimizer.step()
            optimizer.zero_grad()
    return tracker.peak


@pytest.mark.parametrize(
    ("vocabulary", "seq_len", "precision", "checkpointing"),
    [(512, 32, "mixed", True), (512, 256, "mixed", False), (8000, 512, "fp32", True), (512, 512, "bf16", False)],
)
def test_the_expert_loop(vocabulary, seq_len, precision, checkpointing, tmp_path):
    config = save(tmp_path, "tiny-mixtral", num_hidden_layers=6, intermediate_size=512, vocab_size=vocabulary)
    options = {"seq_len": seq_len, "precision": precision, "checkpointing": checkpointing}
    measured = max(labkit.spawn(expert_step, str(tmp_path), options, timeout=300))
    assert labkit.plan(config, gpus=2, ep_size=2, **options).peak_bytes == pytest.approx(measured, rel=0.05)


def test_the_mask_of_packed_rows():
    options = {"batch": 2, "seq_len": 512, "precision": "fp32", "loss": "full", "checkpointing": False}
    model, tokens = tiny.model("tiny").train(), torch.zeros(2, 512, dtype=torch.long)

    def measured(positions):
        with memory.Tracker() as tracker:
            model(tokens, position_ids=positions.expand(2, -1), labels=tokens, use_cache=False).loss.backward()
        return tracker.peak

    for_mask = measured(torch.arange(512) % 64) - measured(torch.arange(512))
    planned = labkit.plan("tiny", packing=True, **options).peak_bytes - labkit.plan("tiny", **options).peak_bytes
    assert for_mask <= planned < 1.15 * for_mask


def fsdp1_peak(rank, world_size, depth, reentrant):
    """In layers' inputs. The checkpoint is around FSDP's wrapper, as in transformers 4."""
    from torch.distributed import fsdp
    from torch.utils.checkpoint import checkpoint

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8).requires_grad_(False) for _ in range(depth))
            self.adapter = nn.Parameter(torch.ones(8))

        def forward(self, x):
            x = x * self.adapter
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x.sum()

    with warnings.catch_warnings(action="ignore"):
        wrap = functools.partial(fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"))
        model = wrap(Model(), auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]))
    x = torch.ones(4096, 8)
    with memory.Tracker() as tracker:
        model(x).backward()
    return tracker.peak / x.nbytes


def test_frozen_layers_keep_two_inputs_each_under_fsdp1():
    def growth(reentrant):
        return (labkit.spawn(fsdp1_peak, 20, reentrant)[0] - labkit.spawn(fsdp1_peak, 10, reentrant)[0]) / 10

    assert (growth(reentrant=True), growth(reentrant=False)) == pytest.approx((2, 1), rel=0.02)
    config, options = planner.config_of("Llama-2-70B"), {"gpus": 2, "strategy": "fsdp1", "method": "qlora", "batch": 4}
    shallow, deep = (labkit.plan(config | {"num_hidden_layers": depth}, **options) for depth in (70, 80))
    assert deep.peak.parts["activations"] - shallow.peak.parts["activations"] == 10 * 2 * (4 * 2048 * 8192 * 2)
