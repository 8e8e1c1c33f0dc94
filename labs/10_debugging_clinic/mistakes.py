"""The first of each is the fault that the lab presents."""

from ..common.mutants import reasons

MISTAKES = {
    "train_together": [
        ("wrapped(x)", "wrapped.module(x)", "through the DDP wrapper"),
        ("        optimizer.step()  # together", "", "Nothing was trained"),
    ],
    "train_uneven": [
        ("with wrapped.join(divide_by_initial_world_size=False):", "if True:", "skipped"),
        ("divide_by_initial_world_size=False", "", "divided by all the ranks"),
    ],
    "epoch_orders": [
        ("sampler.set_epoch(epoch)", "pass", "same order"),
        ("set_epoch(epoch)", "set_epoch(max(0, epoch - 1))", "before the epoch"),
        ("set_epoch(epoch)", "set_epoch(epoch + 9 * dist.get_rank())", "each example once"),
        (
            "orders.append(torch.cat(list(loader)).tolist())",
            "sampler.set_epoch(0)\n        orders.append(torch.cat(list(loader)).roll(epoch).tolist())",
            "same examples in every",
        ),
    ],
    "save_whole": [
        ("model.state_dict().items()}", "model.state_dict().items() if dist.get_rank() == 0}", "all_gather"),
        ("tensor.full_tensor()", "tensor.to_local()", "only rank 0's shard"),
        ("if dist.get_rank() == 0:", "if True:", "all wrote the file"),
    ],
    "learning_rates": [
        ("steps * accelerator.num_processes", "steps", "too fast"),
        ("steps * accelerator.num_processes", "steps * 2", "two ranks only"),
        (
            "    total = steps *",
            "    return [1 - step / steps for step in range(steps)]\n    total = steps *",
            "took 0 steps",
        ),
    ],
    "busy_experts": [
        (
            "            out[rows] = expert(x[rows])",
            "            if rows.any():\n                out[rows] = expert(x[rows])",
            "rank",
        ),
        (
            "out[rows] = expert(x[rows])",
            "out[rows] = expert(x[rows]) + 1e-3 * expert(x).sum()",
            "differ from the expected ones",
        ),
        ("out[rows] = expert(x[rows])", "out[rows] = expert(x)[rows]", "every expert gets every token"),
    ],
    "padded_labels": [
        ("return ids, labels", "return ids, ids.masked_fill(ids == pad, -100)", "by position"),
        ("return ids, labels", "return ids, ids", "padding carries loss"),
    ],
    "packed_logits": [
        ("position_ids=positions, ", "", "still see each other"),
        ("use_cache=False", "use_cache=True", "hides the boundaries"),
    ],
    "descend": [
        ("master = weight.float()", "master = weight", "rounded away"),
        ("gradient_of(master.bfloat16())", "gradient_of(master)", "from bf16 weights"),
    ],
    "adapter_state": [
        ("with deepspeed.zero.GatheredParameters(p):", "if True:", "are empty"),
        ("p.detach().clone()", "p", "are empty"),
    ],
    "steady_memory": [
        (".detach().clone()", ".detach()", "FAIL  memory does not grow"),
        (
            "with torch.no_grad():",
            "with torch.enable_grad():",
            "FAIL  nor with the validation",
            "nor with the validation set",
        ),
        ("model.eval()", "pass", "validation losses"),
        ("torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)", "pass", "The weights"),
    ],
    "finite_losses": [
        (" | itself", "", "NaN"),
        ("(earlier & real[:, None, :]) | itself", "earlier", "differ from the expected ones"),
    ],
    "lean_steps": [
        ("with wrapped.no_sync():", "if True:", "4 times the model"),
        (
            "        optimizer.step()\n",
            "        optimizer.step()\n        dist.barrier()\n        dist.barrier()\n",
            "4 collectives",
        ),
    ],
    "preflight": [
        (
            "if any(from_all(any(p.grad is None for p in trainable))):",
            "if any(p.grad is None for p in trainable):",
            "FAIL  a gradient that is missing",
        ),
        ("> 1e-6 * want.norm()", "> 1e-6", "FAIL  three ranks", "three ranks, very small gradients, and slight faults"),
        (
            "> 1e-6 * want.norm()",
            "> 0.03 * want.norm()",
            "FAIL  three ranks",
            "three ranks, very small gradients, and slight faults",
        ),
        ("torch.cat(from_all(batch))", "batch", "deserves 'ok'"),
    ],
}

STYLES = {
    "epoch_orders": [("set_epoch(epoch)", "set_epoch(epoch + 1)")],
    "finite_losses": [(".masked_fill(~visible, -torch.inf)", ".masked_fill(~(earlier & real[:, None, :]), -1e9)")],
    "learning_rates": [
        (
            "    optimizer, schedule = accelerator.prepare(optimizer, schedule)",
            "    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)\n    optimizer = accelerator.prepare(optimizer)",
        )
    ],
}

RIGHT_MUTANTS = {
    "adapter_state": {
        "in adapter_state: p.detach().clone() -> p.detach()": "DeepSpeed gives the parameter another tensor, so the detached one keeps its values.",
        "in adapter_state: p.detach() -> p": reasons.NO_GRADIENT_NEEDED,
    },
    "steady_memory": {
        "in steady_memory: logits[0, :4].detach() -> logits[0, :4]": "The copy's graph has been freed by the backward pass, so it keeps no activations.",
    },
    "finite_losses": {
        "in finite_losses: loss.detach() -> loss": reasons.NO_GRADIENT_NEEDED,
    },
    "lean_steps": {
        "in lean_steps: sum(losses).detach() -> sum(losses)": reasons.NO_GRADIENT_NEEDED,
    },
    "preflight": {
        "in flat: tensor.detach() -> tensor": reasons.NO_GRADIENT_NEEDED,
        "in differ: (got - want).norm() > 1e-06 * want.norm() -> (got - want).norm() >= 1e-06 * want.norm()": "No error is exactly at the limit.",
        "in preflight: 0 -> 1 in differ(other, weights[0])": "Any rank's vector serves as the one that the others are compared with.",
        "in preflight: 0 -> 1 in differ(other, gradients[0])": "Any rank's vector serves as the one that the others are compared with.",
        "in preflight: 0 -> 1 in differ(gradients[0], reference)": "Any rank's vector serves as the one that the others are compared with.",
        "in preflight: 0 -> 1 in gradients[0].dot": "Any rank's vector serves as the one that the others are compared with.",
        "in preflight: 0 -> 1 in differ(gradients[0], factor * reference)": "Any rank's vector serves as the one that the others are compared with.",
    },
}
