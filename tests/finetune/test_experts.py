"""Expert parallelism against plain transformers in one process."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import labkit
from labkit import expert_sft
from labkit.finetune.models import loading, tiny
from labkit.finetune.parallel import expert_parallel, moe_model
from labkit.finetune.training import expert_loop
from labkit.kernel_support import KernelChoice
from labkit.parallel import ExpertMesh
from tests.support import command
from tests.support.launching import same_curve, train

CPU = torch.device("cpu")
EP = {"module": "labkit.expert_sft"}


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3), min_size=1, max_size=4), st.sampled_from([1, 4, 32])
)
def test_the_layout_gives_each_row_its_own_place_with_its_expert(counts, alignment):
    shifts, sizes = expert_parallel.group_by_expert(counts, alignment)
    runs_of_rows = [(expert, count) for row in counts for expert, count in enumerate(row)]
    rows = [(expert, shift) for (expert, count), shift in zip(runs_of_rows, shifts, strict=True) for _ in range(count)]
    owners = [expert for expert, size in enumerate(sizes) for _ in range(size)]
    assert [owners[i + shift] for i, (_, shift) in enumerate(rows)] == [expert for expert, _ in rows]
    assert len({i + shift for i, (_, shift) in enumerate(rows)}) == len(rows) and not any(
        size % alignment for size in sizes
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "experts", "world_size", "ep_size", "lopsided"),
    [
        ("tiny-moe", "grouped", 2, 2, False),
        ("tiny-mixtral", "loop", 4, 4, False),
        ("tiny-mixtral", "grouped", 4, 2, False),
        ("tiny-moe", "grouped", 4, 2, True),
        ("tiny-moe", "loop", 4, 4, True),
    ],
)
def test_every_gradient_equals_one_processs(name, experts, world_size, ep_size, lopsided, tmp_path):
    reference = tiny.model(name)
    if lopsided:  # every token picks experts 0 and 1, so the other experts and ranks get none
        reference.model.embed_tokens.weight.data[:, 0] = 1
        for layer in reference.model.layers:
            layer.mlp.gate.weight.data[:2, 0] = 1
    reference.save_pretrained(tmp_path, save_original_format=not lopsided)
    torch.manual_seed(0)
    texts = [torch.randint(3, 512, (3 + 5 * i % 17,)).tolist() for i in range(4 * world_size)]
    learned = sum(len(text) - 1 for text in texts)

    def work(rank, world_size):
        grid, choice = ExpertMesh.build("cpu", ep_size), KernelChoice(experts, "fp32")
        model, read = moe_model.load(str(tmp_path), choice, grid, CPU)
        rows = [{"input_ids": text, "labels": text} for text in texts[rank::world_size]]
        expert_parallel.BUCKET_BYTES, moe_model.LOSS_CHUNK = 50_000, 20
        batches = [moe_model.collate(rows[:1], choice), moe_model.collate(rows[1:], choice)]
        loss = expert_loop.compute_gradients(model, grid, choice, batches, learned)
        norm = expert_parallel.clip_grad_norm(model, grid, 0.1)
        found = {(key, ...): p.grad for key, p in expert_parallel.dense_parameters(model).items()}
        for prefix, block in expert_parallel.expert_blocks(model).items():
            for local, expert in enumerate(grid.own_experts(8)):
                found[f"{prefix}.gate_up_proj", expert], found[f"{prefix}.down_proj", expert] = block.kernel.get(
                    local, gradients=True
                )
        return loss, norm, found, read == 4 * sum(p.numel() for p in model.parameters())

    loss = sum(reference(torch.tensor([t]), labels=torch.tensor([t])).loss * (len(t) - 1) for t in texts) / learned
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    assert lopsided == (not reference.model.layers[0].mlp.experts.down_proj.grad[2:].any())
    for got_loss, got_norm, found, read_only_its_own in labkit.spawn(work, world_size=world_size, timeout=300):
        assert abs(got_loss - loss) < 1e-5 and abs(got_norm - norm) < 1e-5 and read_only_its_own
        for (key, part), gradient in found.items():
            torch.testing.assert_close(gradient, reference.get_parameter(key).grad[part], atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.layers.1.mlp.experts.7.up_proj.weight"), "lacks weights"),
        (lambda t: t.update(extra=torch.ones(1)), "unexpected"),
        (lambda t: t.update({"model.norm.weight": torch.ones(1)}), "implies"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused(edit, message, tmp_path):
    tiny.save("tiny-moe", tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(labkit.UserError, match=message):
        moe_model.load(str(tmp_path), KernelChoice("loop", "fp32"), ExpertMesh(0, 2, 2), CPU)


def test_sizes_that_do_not_divide_are_refused(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert expert_sft.main(["--ep-size", "3"]) == 2
    assert "does not divide the 4 ranks" in capsys.readouterr().err
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert expert_sft.main(["--ep-size", "3"]) == 2
    assert "does not divide the 8 experts" in capsys.readouterr().err


@pytest.mark.slow
def test_launches_follow_trls_curve_resume_and_export(tmp_path):
    options = ("--model", "tiny-mixtral", "--warmup-steps", 2)
    reference = train(tmp_path, "single", *options, out="trl")
    same_curve(train(tmp_path, "single", *options, "--experts", "hf", out="hf", **EP), reference)
    options += ("--ep-size", 2, "--checkpointing")
    report = train(tmp_path, "ddp", *options, "--save-steps", 4, ranks=4, accumulate=2, **EP)
    same_curve(report, reference)
    assert report["learning_rates"] == pytest.approx([3e-3 * share for share in (0, 0.5, 1, 0.75, 0.5, 0.25)])
    assert (report["dp_size"], len(report["step_ms"]), report["total_params"]) == (2, 4, reference["total_params"])
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out/final", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    logits = model(torch.tensor([report["sample"]["input_ids"]])).logits[0, -1, :32]
    torch.testing.assert_close(logits, torch.tensor(report["sample"]["last_logits"]), atol=1e-5, rtol=0)
    # Each expert and each dense weight is stored once, with its two moments.
    stored = sum(path.stat().st_size for path in (tmp_path / "out/checkpoint-4").glob("*.distcp"))
    assert 1 < stored / (3 * 4 * report["total_params"]) < 1.2
    launcher = ("torchrun", "--nproc-per-node", 2, "--rdzv-backend", "loopback", "-m", "labkit.expert_sft")
    command(
        *launcher, *options, "--max-steps", 6, "--resume", "out/checkpoint-4", "--output-dir", "again", cwd=tmp_path
    )
    same_curve(labkit.read_report(tmp_path / "again"), reference)


@pytest.mark.slow
@pytest.mark.parametrize("experts", ["hf", "loop", "grouped"])
def test_mixed_precision_keeps_the_small_updates_that_bf16_loses(experts, tmp_path):
    options = ("--model", "tiny-mixtral", "--experts", experts, "--learning-rate", 2e-5)
    start = tiny.model("tiny-mixtral").model.layers[0].mlp.experts.down_proj
    stuck, losses = {}, {}
    for precision in ("fp32", "mixed", "bf16"):
        spread = ("--ep-size", 1 if experts == "hf" else 2)
        report = train(tmp_path, "ddp", *options, *spread, "--precision", precision, out=precision, **EP)
        model = loading.load_base(str(tmp_path / precision / "final"), dtype="auto")
        weight = model.model.layers[0].mlp.experts.down_proj
        stuck[precision], losses[precision] = (weight == start.to(weight.dtype)).float().mean(), report["losses"]
    assert stuck["mixed"] < 0.01 and stuck["bf16"] > 0.5
    assert 0 < max(abs(a - b) for a, b in zip(losses["mixed"], losses["fp32"], strict=True)) < 0.02


@pytest.mark.slow
def test_one_process_resumes_with_packing_and_the_routers_loss(tmp_path):
    options = ("--model", "tiny-moe", "--packing", "--max-length", 128, "--router-aux-loss", 0.1, "--save-steps", 3)
    report = train(tmp_path, "single", *options, **EP)
    same_curve(report, train(tmp_path, "single", *options, out="trl"), 1e-4)
    same_curve(train(tmp_path, "single", *options, "--resume", "out/checkpoint-3", out="again", **EP), report)
