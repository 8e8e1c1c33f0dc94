"""Run one training step of the real model on fake tensors, and follow its memory. No GPU and no weights are needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from labkit.errors import UserError
from labkit.finetune.models.adapters import lora_config
from labkit.layout import Layout
from labkit.planner import Plan, activations, adapters, meta
from labkit.ranks import memory


def peak_bytes(config: dict[str, Any], plan: Plan) -> int:
    """Return the peak memory of one rank in the traced step."""
    _require_traceable(plan)
    layout = plan.layout
    with torch.device("meta"):
        model = build(config, plan)
    with fake_ranks(layout.world_size):
        mesh = _mesh(layout)  # it needs real tensors
        with _fake_tensors():
            _leave_meta(model)
            if layout.uses_fsdp:
                shard(model, plan, mesh)
            trained = [p for p in model.parameters() if p.requires_grad]
            buckets = []
            if layout.engine == "ddp" and layout.replicas > 1:
                # DDP's reducer reads real values, so one copy of the gradients stands in for its buckets.
                buckets = [torch.empty_like(p) for p in trained]
            optimizer = _optimizer(trained, plan.setup.optimizer)
            step(model, optimizer, plan)  # the first step makes the optimizer's state, and fills DTensor's caches
            with memory.Tracker(model, optimizer, buckets) as tracker:
                step(model, optimizer, plan)
            return tracker.peak


def _require_traceable(plan: Plan) -> None:
    setup = plan.setup
    layout = plan.layout
    if layout.engine not in ("ddp", "fsdp2") or setup.method == "qlora" or layout.offload or layout.ep_size > 1:
        raise UserError("--trace covers ddp, fsdp2 and hsdp, without QLoRA, offload or expert parallelism.")
    if setup.objective != "sft":
        raise UserError("--trace follows only supervised fine-tuning: leave out --trace or --objective.")
    if layout.model_axes:
        raise UserError("--trace cannot follow tensor, pipeline or context parallelism.")
    if plan.shape.traits.packed_as or setup.packing or setup.fused_kernels:
        raise UserError("--trace cannot follow a quantized checkpoint, packing or fused kernels.")
    grouped_in_bf16 = setup.expert_layout == "fused" and activations.residual_bytes(setup) == 2
    if setup.optimizer == "adamw-8bit" or (plan.shape.experts and not grouped_in_bf16):
        raise UserError("--trace cannot follow 8-bit AdamW, or experts that are separate or computed in fp32.")


def _mesh(layout: Layout) -> Any:
    mesh = dist.init_device_mesh("cpu", (layout.replicas, layout.shards), mesh_dim_names=("replicate", "shard"))
    return mesh if layout.is_hybrid else mesh["shard"]


def _optimizer(parameters: list[torch.Tensor], name: str) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(parameters, momentum=0.9, foreach=True)
    # One tensor at a time stands in for the fused kernel, which needs a GPU.
    return torch.optim.AdamW(parameters, foreach=name == "adamw")


@contextlib.contextmanager
def fake_ranks(world_size: int) -> Iterator[None]:
    """Inside this block, collectives do nothing. Private API: the fake process group is among torch's test tools."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        raise UserError("A trace cannot run inside a rank.")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _fake_tensors() -> Iterator[None]:
    """Inside this block, tensors have a shape and no values.

    Private API: besides the mode itself, we tell transformers that no row is packed, which it cannot see without
    values.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode

    with (
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", _attend_as_on_a_gpu),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def _attend_as_on_a_gpu(query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
    """Call SDPA. Where the values are narrower than the keys, as in DeepSeek, a CPU would keep all the scores.

    Private API: a GPU takes its memory-efficient kernel there, which fake tensors can run only by its operator's name.
    """
    if value.shape[-1] == key.shape[-1]:
        return scaled_dot_product_attention(query, key, value, **options)
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, None, True, is_causal=True)[0]


def build(config: dict[str, Any], plan: Plan) -> Any:
    """Return the plan's model, with its adapter and its loss, on the current default device."""
    setup = plan.setup
    fp32 = setup.precision == "fp32" or (setup.is_mixed and setup.trains_base)
    options = {"experts_implementation": "grouped_mm"} if plan.shape.experts else {}
    model = meta.build(config, plan.shape.name, dtype=torch.float32 if fp32 else torch.bfloat16, **options)
    if setup.checkpointing:
        _enable_checkpointing(model, setup.selective)
    if setup.loss == "fused":
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model)
    if not setup.trains_base:
        from peft import get_peft_model

        names = {m.name for layer, _ in plan.shape.layers for m, _ in adapters.in_layer(layer, setup)}
        targets = sorted(names) if setup.lora_targets else []
        model = get_peft_model(model, lora_config(model, setup.method, setup.lora_rank, 32, targets)).base_model.model
    return model.train()


def _enable_checkpointing(model: Any, selective: str) -> None:
    if selective == "attention":
        from trl.models import enable_selective_activation_checkpointing

        enable_selective_activation_checkpointing(model)
    if selective == "products":
        model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": _keep_every_second_product})
    else:
        model.activation_checkpointing_enable()


def _keep_every_second_product() -> Any:
    """Return the two contexts of a checkpoint that keeps attention's output, and the first, third, fifth... product."""
    products = {False: 0, True: 0}  # so far, in forward and in the recomputation

    def keeps(context: Any, operator: Any, *_: Any, **__: Any) -> bool:
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            products[context.is_recompute] += 1
            return products[context.is_recompute] % 2 == 1
        return "scaled_dot_product" in str(operator)

    return create_selective_checkpoint_contexts(keeps)


def _leave_meta(model: Any) -> None:
    """Replace meta tensors with fake CPU tensors. On the meta device, attention would keep all its scores."""
    twins: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            new = torch.empty(old.shape, dtype=old.dtype)
            if isinstance(old, torch.nn.Parameter):
                new = torch.nn.Parameter(new, old.requires_grad)
            setattr(module, name, twins.setdefault(old, new))  # a tied weight stays one tensor


def shard(model: Any, plan: Plan, mesh: Any) -> None:
    """Apply FSDP2 as accelerate does: to each layer, to the embedding, and to the final norm with the head."""
    half = torch.bfloat16 if plan.setup.is_mixed else None
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(half, half)}
    reshard = not plan.layout.keeps_weights_gathered
    for layer in meta.decoder_layers(model):
        fully_shard(layer, reshard_after_forward=reshard, **options)
    if plan.setup.ends_in_root:
        fully_shard(model, **options)
        return
    tail = [model.get_decoder().norm, model.get_output_embeddings()]
    if plan.shape.tied:
        tail.insert(1, model.get_input_embeddings())
    else:
        fully_shard(model.get_input_embeddings(), reshard_after_forward=reshard, **options)
    fully_shard(tail, reshard_after_forward=False, **options)
    fully_shard(model, **options)


def step(model: Any, optimizer: Any, plan: Plan) -> None:
    setup = plan.setup
    tokens = torch.zeros(setup.batch, setup.seq_len, dtype=torch.long, device=model.device)
    options = {"fused_lm_head": True} if setup.loss == "fused" else {}
    for _ in range(min(setup.grad_accum, 2)):  # every pass after the second is like it
        with (
            torch.autocast(tokens.device.type, torch.bfloat16, enabled=setup.is_mixed and not plan.layout.uses_fsdp),
            _fused_kernel(setup.loss),
        ):
            output = model(input_ids=tokens, labels=tokens, use_cache=False, **options)
        with _fused_kernel(setup.loss):
            output.loss.backward()
        del output
    optimizer.step()
    optimizer.zero_grad()


@contextlib.contextmanager
def _fused_kernel(loss: str) -> Iterator[None]:
    """Skip the CPU versions of TRL's loss kernels. Private API: they make copies, and the GPU versions do not."""
    with contextlib.ExitStack() as stack:
        if loss == "fused":
            for name in ("_forward_tile", "_backward_tile", "_addmm_fp32"):
                stack.enter_context(mock.patch(f"trl.kernels.chunked_logprob.{name}", lambda *args, **kwargs: None))
        yield
