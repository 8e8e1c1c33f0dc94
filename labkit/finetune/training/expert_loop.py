"""Full fine-tuning with expert parallelism, in a plain PyTorch loop."""

from __future__ import annotations

import contextlib
import json
import math
import statistics
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from labkit import kernel_support
from labkit.errors import UserError
from labkit.finetune.data.encoding import Row
from labkit.finetune.models import stopping
from labkit.finetune.parallel import expert_parallel, moe_model, moe_weights
from labkit.finetune.parallel.expert_parallel import ExpertMesh
from labkit.finetune.training import checkpoints, folders, report, settings
from labkit.finetune.training.expert_config import ExpertConfig
from labkit.finetune.training.loop import Loop
from labkit.finetune.training.run import Run
from labkit.kernel_support import KernelChoice
from labkit.ranks import launcher
from labkit.ranks.api import all_gather_object
from labkit.ranks.timing import Mark

# For each step, its entries in four lists of the report: step_ms, losses, grad_norms and learning_rates.
History = list[dict[str, float]]


def compute_gradients(
    model: Any,
    mesh: ExpertMesh,
    choice: KernelChoice,
    batches: list[moe_model.PackedBatch],
    loss_tokens: int,
    aux_loss_weight: float = 0,
) -> torch.Tensor:
    """Give the model the gradients that one process would get from the global batch, and return that batch's loss.

    `loss_tokens` is the number of tokens that carry loss, on all ranks together.
    Each rank's loss is its share of the global mean, so every reduction is a plain sum, with no scale to get wrong.
    """
    shares = []
    for batch in batches:
        with moe_model.autocast(choice):
            summed, aux_loss = moe_model.losses(model, batch, with_aux_loss=aux_loss_weight > 0)
        share = summed / loss_tokens
        if aux_loss is not None:
            share = share + aux_loss_weight * aux_loss / (len(batches) * mesh.world_size)
        share.backward()
        shares.append(share.detach())
    loss = torch.stack(shares).sum()
    expert_parallel.sum_gradients(model, mesh, along_with=loss)
    return loss


def make_optimizer(model: Any, options: dict[str, Any]) -> torch.optim.AdamW:
    """Return a fused AdamW. As in TRL's loop, norms and biases get no weight decay."""
    groups: list[dict[str, Any]] = [{"params": list(model.parameters())}]
    if options["weight_decay"] > 0:
        matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
        vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
        groups = [{"params": matrices, "weight_decay": options["weight_decay"]}, {"params": vectors}]
    betas = (options["adam_beta1"], options["adam_beta2"])
    return torch.optim.AdamW(groups, betas=betas, eps=options["adam_epsilon"], weight_decay=0, fused=True)


class ExpertLoop(Loop[ExpertConfig]):
    @staticmethod
    def resolve(config: ExpertConfig) -> ExpertConfig:
        if config.experts == "hf" and config.layout.ep_size > 1:
            raise UserError(
                "--experts hf is the baseline without expert parallelism: use --ep-size 1, or --experts loop."
            )
        card, has_te = kernel_support.this_machine()
        choice = kernel_support.choose(config.experts, config.precision, card, has_te)
        return config.but(
            experts=kernel_support.default_experts(card) if config.experts == "auto" else config.experts,
            precision=choice.precision,
            checkpointing=card is not None if config.checkpointing is None else config.checkpointing,
        )

    def __init__(self, config: ExpertConfig) -> None:
        super().__init__(config)
        self.options = settings.OPTIMIZER_DEFAULTS | config.settings
        self.choice = kernel_support.choose(config.experts, config.precision, *kernel_support.this_machine())
        on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", launcher.local_rank()) if on_gpu else torch.device("cpu")
        if on_gpu:
            torch.cuda.set_device(self.device)
        if config.layout.world_size > 1:
            dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(seconds=launcher.TIMEOUT_SECONDS))
        self.mesh = ExpertMesh.build(self.device.type, config.layout.ep_size)

    def load_model(self, run: Run, source: str) -> None:
        self.model, self.bytes_read = moe_model.load(source, self.choice, self.mesh, self.device)
        run.require_known_tokens(self.model.config.vocab_size)
        self.model.generation_config = run.generation_config
        stopping.add_stop_tokens(self.model, run.tokenizer)
        if self.config.checkpointing:
            moe_model.enable_checkpointing(self.model, self.choice)

    def train(self, run: Run) -> report.Outcome:
        config = self.config
        mesh = self.mesh
        choice = self.choice
        torch.manual_seed(config.seed + mesh.rank)  # for dropout, which should differ between ranks
        self.optimizer = make_optimizer(self.model, self.options)
        peak = config.peak_learning_rate
        share_of_peak = settings.learning_rate_factor(self.options, peak, config.warmup_steps, run.steps)

        precision = f"{choice.precision} (emulated by torchao)" if choice.emulated else choice.precision
        run.announce(
            f"{config.model}: DP {mesh.dp_size} x EP {mesh.ep_size} on {self.device.type}, "
            f"{choice.experts} experts, {precision}, global batch {config.global_batch}"
        )
        history = self._load_checkpoint(run)
        first_step = len(history)
        self._evaluate_if_due(run, first_step)  # a pre-empted run may have had no time for this
        run.begin_steps()
        tokens = 0
        for step in range(first_step, run.steps):
            rows = run.rows_of_step(step)
            history.append(self._step(rows, peak * share_of_peak(step)))
            tokens += sum(len(row["input_ids"]) for row in rows)
            run.end_step(step + 1, history[-1]["losses"], history[-1]["grad_norms"], tokens)
            self._evaluate_if_due(run, step + 1)
            if run.saves_after(step + 1):
                self._save_checkpoint(run, history)

        ranks = report.describe_ranks(local_params=_count(self.model.parameters()), bytes_read=self.bytes_read)
        sample = self._sample(run.sample_ids)
        run.before_final(self.model, sample)
        self._save_final(run)

        untimed_steps = max(1, config.warmup_steps - first_step)
        return report.Outcome(
            total_params=self._total_params(),
            trainable_params=self._total_params(),
            losses=[entry["losses"] for entry in history],
            grad_norms=[entry["grad_norms"] for entry in history],
            tokens_per_second=run.progress.tokens_per_second(untimed_steps),
            ranks=ranks,
            sample=sample,
            details={
                "ep_size": mesh.ep_size,
                "dp_size": mesh.dp_size,
                "experts": choice.experts,
                "precision": choice.precision,
                "emulated": choice.emulated,
                "learning_rates": [entry["learning_rates"] for entry in history],
                **_summarise_times([entry["step_ms"] for entry in history[first_step + untimed_steps :]]),
            },
            model_config=self.model.config.to_dict(),
        )

    def _step(self, global_batch: list[Row], learning_rate: float) -> dict[str, float]:
        """Take one optimizer step, and return its entry in the history."""
        model = self.model
        mesh = self.mesh
        size = self.config.batch
        # Deal the micro-batches out in turn, as accelerate does for TRL's loop.
        micro_batches = [global_batch[start : start + size] for start in range(0, len(global_batch), size)]
        mine = [moe_model.collate(rows, self.choice) for rows in micro_batches[mesh.rank :: mesh.world_size]]
        loss_tokens = torch.tensor(sum(len(batch.targets) for batch in mine), device=self.device)
        if mesh.world_size > 1:
            dist.all_reduce(loss_tokens)

        start = Mark(self.device)
        loss = compute_gradients(model, mesh, self.choice, mine, int(loss_tokens), self.config.router_aux_loss)
        grad_norm = expert_parallel.clip_grad_norm(model, mesh, self.options["max_grad_norm"] or math.inf)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        if moe_model.spans_cards(self.choice, mesh):  # `Mark` waits only for one card
            for card in range(torch.cuda.device_count()):
                torch.cuda.synchronize(card)
        return {
            "step_ms": Mark(self.device).ms(start),
            "losses": loss.item(),
            "grad_norms": grad_norm.item(),
            "learning_rates": learning_rate,
        }

    def _evaluate_if_due(self, run: Run, steps_done: int) -> None:
        def summed_loss(rows: list[Row]) -> torch.Tensor:
            with moe_model.autocast(self.choice):
                summed, _ = moe_model.losses(self.model, moe_model.collate(rows, self.choice), with_aux_loss=False)
            return summed.to(self.device)

        if run.evaluates_after(steps_done):
            self.model.eval()
            run.evaluate(steps_done, summed_loss)
            self.model.train()

    def _total_params(self) -> int:
        dense = _count(expert_parallel.dense_parameters(self.model).values())
        local_experts = _count(self.model.parameters()) - dense
        return dense + local_experts * self.mesh.ep_size

    def _state_to_store(self, optimizer_state: dict[str, Any]) -> dict[str, Any]:
        """Return each weight with its moments. Two ranks use the same key only where they hold the same values.

        torch.distributed.checkpoint writes each key once, so the dense weights are stored once, and so is each expert.
        """
        dense = expert_parallel.dense_parameters(self.model)
        state = {}
        for name, parameter in self.model.named_parameters():
            key = name if name in dense else f"ep_rank_{self.mesh.ep_rank}.{name}"
            state[key] = {"weight": parameter.detach(), **optimizer_state["state"][name]}
        return state

    def _save_checkpoint(self, run: Run, history: History) -> None:
        run.before_saving(len(history), self.model)
        path = run.checkpoint_path(len(history))
        state = self._state_to_store(get_optimizer_state_dict(self.model, self.optimizer))
        # Copying ahead waits only for the current card, but with --experts hf the tensors are on several cards.
        writer = dcp.FileSystemWriter(path, per_thread_copy_ahead=0)
        with _explaining_failure(f"{path} could not be saved"):
            dcp.save(state, storage_writer=writer)
        if launcher.is_main_process():
            (path / checkpoints.HISTORY).write_text(json.dumps(history))
        run.seal_checkpoint(len(history))

    def _load_checkpoint(self, run: Run) -> History:
        if run.checkpoint is None:
            return []
        optimizer_state = get_optimizer_state_dict(self.model, self.optimizer)  # this makes the moments, to be filled
        with _explaining_failure(f"{run.checkpoint.path} is damaged, so resume from an earlier checkpoint"):
            run.checkpoint.load_tensors(self._state_to_store(optimizer_state))
        set_optimizer_state_dict(self.model, self.optimizer, optimizer_state)
        return run.checkpoint.history()

    @torch.no_grad()
    def _sample(self, input_ids: list[int]) -> dict[str, Any]:
        batch = moe_model.collate([{"input_ids": input_ids, "labels": input_ids}], self.choice)
        self.model.eval()
        with moe_model.autocast(self.choice):
            logits = self.model(**batch.model_inputs(self.model.device)).logits
        return report.describe_sample(input_ids, logits)

    def _save_final(self, run: Run) -> None:
        """Save the trained model. Every rank writes its own experts, so every rank must see the run's folder."""
        with contextlib.ExitStack() as stack:
            draft = Path()
            if launcher.is_main_process():
                draft = stack.enter_context(folders.final_folder(run.folder))
            draft = all_gather_object(draft)[0]
            moe_weights.save_pretrained(self.model, draft, self.mesh)
            if launcher.is_main_process():
                run.describe_final(draft, self.model)


@contextlib.contextmanager
def _explaining_failure(what: str) -> Iterator[None]:
    """Turn an error of torch.distributed.checkpoint, which holds each failed rank's traceback, into a sentence."""
    try:
        yield
    except dcp.CheckpointException as failure:
        cause, _ = next(iter(failure.failures.values()))
        raise UserError(f"{what}: {str(cause) or type(cause).__name__}") from None


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _summarise_times(step_ms: list[float]) -> dict[str, Any]:
    if not step_ms:
        return {"step_ms": [], "median_step_ms": None, "last_step_ms": None}
    median = statistics.median(step_ms)
    last = step_ms[-1]
    launcher.print_on_main(f"After warm-up, the median step took {median:.1f} ms, and the last {last:.1f} ms.")
    return {"step_ms": step_ms, "median_step_ms": median, "last_step_ms": last}
