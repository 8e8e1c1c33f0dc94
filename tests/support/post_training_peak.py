"""Run TRL's DPOTrainer or GRPOTrainer on CPU ranks as a plan describes it, and count the tensors of its later steps.

    accelerate launch --config_file CONFIG post_training_peak.py MODEL OPTIONS_AS_JSON

Each rank writes peak-RANK.json, with its peaks while it precomputes, while it generates, and in the rest of a step.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from datasets import Dataset, load_from_disk
from peft import LoraConfig
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from labkit.finetune.acceptance import counted
from labkit.planner.setups import Setup
from labkit.ranks import memory

tracker = memory.Tracker()
peaks = {"generating": 0, "precomputing": 0, "training": 0}


def end_phase(name):
    peaks[name] = max(peaks[name], tracker.peak)
    tracker.reset_peak()


class Counter(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        end_phase("training")
        if state.global_step == 1:  # The optimizer's state now exists. No operator has shown the weights.
            tracker.follow([found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)])
            tracker.reset_peak()
            peaks.update(generating=0, training=0)


class CountedDPOTrainer(DPOTrainer):
    def _precompute_ref_logps(self, *args):
        tracker.reset_peak()
        dataset = super()._precompute_ref_logps(*args)
        end_phase("precomputing")
        return dataset


class CountedGRPOTrainer(GRPOTrainer):
    def _generate(self, *args, **options):
        end_phase("training")
        completions = super()._generate(*args, **options)
        end_phase("generating")
        return completions


def text(tokens):
    return "~" * tokens  # The tiny tokenizer makes a token of each of these.


def dpo(setup, shared):
    """The rejected answers are shorter, as in real data, so every batch has padding."""
    pair = {"prompt": text(8), "chosen": text(setup.seq_len - 9), "rejected": text(setup.seq_len // 2)}
    config = DPOConfig(max_length=None, precompute_ref_log_probs=setup.reference == "precomputed", **shared)
    if config.process_index == 0:
        Dataset.from_list([pair] * 3 * setup.gpus * setup.batch * setup.grad_accum).save_to_disk("pairs")
    config.distributed_state.wait_for_everyone()
    return CountedDPOTrainer, config, {"train_dataset": load_from_disk("pairs")}


def grpo(setup, shared):
    """An untrained model seldom ends its completion early. One prompt in eight is shorter, and so needs padding."""
    config = GRPOConfig(
        num_generations=2,
        shuffle_dataset=False,
        max_completion_length=setup.completion_tokens,
        beta=0.04 if setup.reference == "model" else 0,
        **shared,
    )
    longest = setup.seq_len - setup.completion_tokens
    prompts = Dataset.from_list([{"prompt": text(longest - (row % 8 == 7))} for row in range(256)])

    def reward(completions, **_):
        return [float(number % 2) for number in range(len(completions))]

    return CountedGRPOTrainer, config, {"train_dataset": prompts, "reward_funcs": reward}


def main():
    setup = Setup(**json.loads(sys.argv[2]))
    shared = {
        "output_dir": "out",
        "max_steps": 3,
        "per_device_train_batch_size": setup.batch,
        "gradient_accumulation_steps": setup.grad_accum,
        "activation_checkpointing": setup.checkpointing,
        "optim": "adamw_torch_fused" if setup.optimizer == "adamw-fused" else "adamw_torch",
        "bf16": setup.is_mixed,
        "use_cpu": True,
        "save_strategy": "no",
    }
    trainer_class, config, inputs = {"dpo": dpo, "grpo": grpo}[setup.objective](setup, shared)
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        PartialState().distributed_type = DistributedType.MULTI_GPU
        torch._C._get_accelerator = lambda: torch.device("cpu")
    is_stored_in_bf16 = setup.precision == "bf16" or (setup.is_mixed and not setup.trains_base)
    model = AutoModelForCausalLM.from_pretrained(
        sys.argv[1], dtype=torch.bfloat16 if is_stored_in_bf16 else torch.float32
    )
    adapter = None if setup.trains_base else LoraConfig(r=setup.lora_rank, target_modules="all-linear")

    register_optimizer_step_pre_hook(counted._update_all_at_once)
    with counted._loss_kernels_uncounted(tracker), tracker:
        trainer = trainer_class(model, args=config, peft_config=adapter, callbacks=[Counter()], **inputs)
        trainer.train()
    Path(f"peak-{config.process_index}.json").write_text(json.dumps(peaks))
    trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
