"""Supervised fine-tuning: a thin layer on TRL's SFTTrainer."""

from __future__ import annotations

import argparse
import hashlib
import os
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
from accelerate.utils import broadcast_object_list, gather_object
from peft import LoraConfig
from transformers import PrinterCallback
from trl import SFTConfig, SFTTrainer

from labkit import machine
from labkit.errors import UserError
from labkit.training import encoding, models, runs, tiny
from labkit.training.conversations import Data
from labkit.training.progress import Progress


def train(options: argparse.Namespace, data: Data, folder: Path | None) -> None:
    """`folder` is given on rank 0, which tells the others."""
    models.quieten()
    datasets.disable_progress_bars()
    config = _config(options)
    asked = int(os.environ.get("WORLD_SIZE", "1"))
    if config.world_size != asked:
        raise UserError(f"{asked} processes were launched, but the trainer sees {config.world_size}.")
    folder = broadcast_object_list([folder])[0]
    config.output_dir = str(folder)

    def say(text: str) -> None:
        if config.process_index == 0:
            print(text, flush=True)

    tokenizer = models.load_tokenizer(options.model, trust_remote_code=options.trust_remote_code)
    encoded = encoding.encode_all(data.examples, tokenizer, options.max_length)
    if not encoded.rows:
        raise UserError(f"At --max-length {options.max_length} every example is cut off before its answer.")
    if encoded.truncated:
        say(f"{encoded.truncated} examples were cut short; {encoded.dropped} of them had nothing left to learn.")
    frozen_in_bf16 = config.bf16 and options.variant != "full"
    model = models.load_model(
        options.model,
        dtype="bfloat16" if frozen_in_bf16 else "float32",
        trust_remote_code=options.trust_remote_code,
    )
    adapter = None
    if options.variant == "lora":
        adapter = LoraConfig(
            r=options.lora_rank,
            lora_alpha=options.lora_alpha,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        if options.model in tiny.NAMES:  # an adapter is useless without its base, and this one is on no hub
            model.name_or_path = str((folder / "base").resolve())
            if config.process_index == 0:
                model.save_pretrained(folder / "base")
    progress = Progress()
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=datasets.Dataset.from_list(encoded.rows),
        processing_class=tokenizer,
        peft_config=adapter,
        callbacks=[progress],
    )
    trainer.remove_callback(PrinterCallback)
    trainable = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
    total = sum(p.numel() for p in trainer.model.parameters())
    say(f"{options.model}: training {trainable:,} of {total:,} parameters on {len(encoded.rows):,} examples")
    say(f"{config.world_size} rank(s) on {config.device.type}, each taking {options.batch} examples at a time")
    trainer.train()
    trainer.save_model(str(folder / "final"))

    ranks = gather_object([{"rank": config.process_index, "weights_sha256": _fingerprint(trainer.model)}])
    if config.process_index == 0:
        report = {
            "strategy": "ddp" if config.world_size > 1 else "single",
            "world_size": config.world_size,
            "total_params": total,
            "trainable_params": trainable,
            "losses": [step["loss"] for step in progress.steps],
            "grad_norms": [step["grad_norm"] for step in progress.steps],
            "tokens_per_second": progress.tokens_per_second(),
            "ranks": ranks,
            "options": vars(options),
            "versions": machine.versions(),
            "hardware": machine.hardware(),
        }
        runs.write_report(folder, report)
    say(f"Saved the model in {folder / 'final'} and the report in {folder / 'report.json'}")
    if dist.is_initialized():
        dist.destroy_process_group()


def _config(options: argparse.Namespace) -> SFTConfig:
    on_gpu = torch.cuda.is_available()
    usual_rate = 3e-3 if options.model in tiny.NAMES else 2e-5 if options.variant == "full" else 2e-4
    return SFTConfig(
        output_dir=".",
        use_cpu=not on_gpu,  # without it, CPU ranks silently train separate models
        bf16=os.environ.get("ACCELERATE_MIXED_PRECISION", "bf16" if on_gpu else "no") == "bf16",
        activation_checkpointing=on_gpu,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=options.grad_accum,
        max_steps=options.max_steps or -1,
        num_train_epochs=1,
        learning_rate=options.learning_rate or usual_rate,
        max_length=options.max_length,
        pad_to_multiple_of="auto" if on_gpu else None,  # TRL pads to 128 tokens, which a CPU pays for in full
        dataset_kwargs={"skip_prepare_dataset": True},
        seed=options.seed,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=on_gpu,
        logging_steps=1,
        logging_nan_inf_filter=False,  # it would report a diverged step as the running average
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def _fingerprint(model: Any) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if parameter.requires_grad:
            digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
