"""The methods and the strategies, against one process."""

import json
import os

import psutil
import pytest

from labkit import noise, processes
from labkit.finetune.models import tiny
from tests.support import ROOT, command, eventually, gone
from tests.support.launching import VALIDATED, alone, gap, merged_gap, same_curve, shared_run, start, train, words

pytestmark = pytest.mark.slow
METHODS = {
    "full": (),
    "lora": ("--variant", "lora"),
    "qlora": ("--variant", "qlora"),
    "moe-lora": ("--variant", "moe-lora", "--model", "tiny-moe"),
}


def reload(folder, method):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    loader = AutoModelForCausalLM if method == "full" else AutoPeftModelForCausalLM
    return loader.from_pretrained(folder / "final", **({"quantization_config": nf4} if method == "qlora" else {}))


# With the tests of resuming, below, these cover every pair of a method and a strategy.
@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        ("full", "ddp"),
        ("full", "zero3"),
        ("lora", "ddp"),
        ("lora", "fsdp2"),
        ("lora", "zero3"),
        ("qlora", "ddp"),
        ("qlora", "zero3"),
        ("moe-lora", "fsdp2"),
    ],
)
def test_the_table(method, strategy, tmp_path):
    report = train(tmp_path, strategy, *METHODS[method], *VALIDATED, "--save-steps", 6)
    same_curve(report, alone(*METHODS[method], *VALIDATED))
    assert (report["strategy"], report["world_size"]) == (strategy, 2)
    holds_and_saves_what_it_should(report, method, tmp_path / "out")


def holds_and_saves_what_it_should(report, method, out):
    assert report["trainable_params"] == report["plan"]["trainable_params"]
    shards = 1 if report["strategy"] in ("single", "ddp") else report["world_size"]
    assert {rank["local_params"] for rank in report["ranks"]} == {report["total_params"] // shards}
    if report["strategy"] == "fsdp2":  # only rank 0 reads the weights
        assert [rank["loaded_bytes"] > 0 for rank in report["ranks"]] == [True] + [False] * (report["world_size"] - 1)
    assert len({rank["weights_sha256"] for rank in report["ranks"]}) == 1
    assert [entry["step"] for entry in report["eval_losses"]] == [2, 4, 6]
    for saved in (out, out / "checkpoint-6"):
        assert merged_gap(saved, report) < 1e-5
    model = reload(out, method)
    assert gap(model, report) < 1e-5
    if method != "full":
        assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
        with model.disable_adapter():
            untrained = gap(model, report)
        assert untrained > 1e-2
        # Merging into NF4 rounds the sum to 4 bits again.
        assert gap(model.merge_and_unload(), report) < (untrained if method == "qlora" else 1e-5)
    if method == "qlora":
        assert report["quantization"] == {
            "storage": "uint8" if report["strategy"] == "fsdp2" else "float32",
            "quantized_params": 98_304,
            "unchecked_layers": 0,
            "sharded": shards > 1,
        }


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("zero1", {"accumulate": 2}),
        ("zero2", {"offload": True}),
    ],
)
def test_the_other_strategies(strategy, settings, tmp_path):
    report = train(tmp_path, strategy, "--checkpointing", *VALIDATED, **settings)
    same_curve(report, alone(*VALIDATED))
    assert report["strategy"] == strategy and gap(reload(tmp_path / "out", "full"), report) < 1e-5


COUNTING = """
import os, runpy, torch.distributed as dist
def all_reduce(tensor, *args, plain=dist.all_reduce, **kwargs):
    if os.environ["RANK"] == "0" and tensor.numel() > 100:
        print(tensor.numel(), file=open("reduced", "a"), flush=True)
    return plain(tensor, *args, **kwargs)
dist.all_reduce = all_reduce
runpy.run_module("labkit.sft", run_name="__main__")
"""


def test_hsdp_trains_as_one_process_and_crosses_between_replicas_once_a_step(tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    report = train(
        tmp_path, "hsdp", "--checkpointing", *VALIDATED, ranks=4, accumulate=2, reshard=False, module="counting"
    )
    same_curve(report, alone(*VALIDATED))
    assert report["strategy"] == "hsdp" and gap(reload(tmp_path / "out", "full"), report) < 1e-5
    assert sum(map(int, (tmp_path / "reduced").read_text().split())) == 6 * report["total_params"] // 2
    assert report["speed"]["measured_tokens_per_second"] == report["tokens_per_second"] > 0


@pytest.mark.parametrize(("method", "strategy"), [("full", "zero3"), ("qlora", "fsdp2")])
def test_a_model_whose_head_is_its_embedding(method, strategy, tmp_path):
    """As SmolLM2 is, which the labs fine-tune."""
    tiny.model("tiny", tie_word_embeddings=True).save_pretrained(tmp_path / "tied")
    tiny.tokenizer().save_pretrained(tmp_path / "tied")
    # Two of the adapters' first gradients are as small as Adam's default epsilon, which turns their rounding into a step.
    # One process then strays from itself by 3e-5 when it adds up the batch in another order.
    options = ("--model", tmp_path / "tied", "--learning-rate", 3e-3, "--adam-epsilon", 1e-6, *METHODS[method])
    report = train(tmp_path, strategy, *options)
    same_curve(report, train(tmp_path, "single", *options, out="alone"))
    assert gap(reload(tmp_path / "out", method), report) < 1e-5


def test_packed_examples_do_not_see_each_other(tmp_path):
    """All eight fit in one row, so one packed row is the same batch as eight padded ones."""
    few = ("--max-examples", 8)
    same_curve(
        train(tmp_path, "single", *few, "--packing", "--batch", 1, out="packed"), train(tmp_path, "single", *few)
    )


def test_mixed_precision_qlora_shards_and_stays_near_fp32(tmp_path):
    report = train(tmp_path, "fsdp2", "--variant", "qlora", "--precision", "mixed", *VALIDATED)
    same_curve(report, alone(*METHODS["qlora"], *VALIDATED), 0.1)
    assert report["quantization"]["storage"] == "uint8" and report["quantization"]["sharded"]
    assert (
        merged_gap(tmp_path / "out", report) < 0.03
        and merged_gap(tmp_path / "out", report, "--dtype", "float32") < 0.02
    )


@pytest.mark.parametrize(
    ("strategy", "method", "ranks", "cold"),
    [
        ("fsdp2", "full", 4, True),
        ("fsdp2", "qlora", 2, False),
        ("zero3", "moe-lora", 2, False),
        ("ddp", "moe-lora", 1, False),
    ],
)
def test_a_run_killed_while_saving_resumes_on_its_curve(strategy, method, ranks, cold, tmp_path):
    """It is saved by two ranks, and resumed by `ranks`."""
    options, out = (*METHODS[method], *VALIDATED, "--save-steps", 2), tmp_path / "out"
    argv = words(tmp_path, strategy, *options, module="stalling_sft", cold=cold)
    launcher = start(argv, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT / "tests/support")})
    try:
        eventually(lambda: len(list(tmp_path.glob("stalled-*"))) == 2 or launcher.poll() is not None, 600)
        assert launcher.poll() is None
        pids = [launcher.pid, *(int(path.name.removeprefix("stalled-")) for path in tmp_path.glob("stalled-*"))]
        sockets = [found for pid in pids for found in psutil.Process(pid).net_connections()]
        assert {found.laddr.ip for found in sockets if found.status == "LISTEN"} == {"127.0.0.1"}
        pids += [process.pid for process in processes.descendants(launcher.pid)]
    finally:
        launcher.kill()
        launcher.wait()
    eventually(lambda: all(map(gone, pids)))

    report = train(tmp_path, "single" if ranks == 1 else strategy, *options, "--resume", ranks=ranks)
    assert report["resumed_from"].endswith("checkpoint-2")
    assert not list(out.glob("*-checkpoint-*")) and (out / "checkpoint-4/labkit.json").is_file()
    same_curve(report, alone(*METHODS[method], *VALIDATED))
    holds_and_saves_what_it_should(report, method, out)


def test_a_different_run_is_not_resumed(tmp_path):
    argv = words(tmp_path, "single", "--seed", 1, "--resume", shared_run("--save-steps", 2) / "checkpoint-4")
    assert "saved with seed 0, and this run has 1" in command(*argv, cwd=tmp_path, ok=False).stderr


@pytest.mark.parametrize(
    ("strategy", "edit", "options", "message"),
    [
        ("ddp", ("MULTI_GPU", "MULTI_CPU"), (), "silently has one rank"),
        ("zero3", ("", ""), ("--variant", "qlora", "--quant-storage", "uint8"), "only as float32"),
        ("fsdp2", ("", ""), ("--optimizer", "adamw-8bit"), "cannot update sharded weights"),
        ("zero2", ("", ""), ("--variant", "qlora", "--quant-storage", "float16"), "only as float32"),
        ("zero3", ("", ""), ("--variant", "lora", "--trainable-token-indices", "1,2"), "not supported under ZeRO-3"),
    ],
)
def test_a_run_that_would_mislead_is_refused(strategy, edit, options, message, tmp_path):
    argv = words(tmp_path, strategy, *options, cold=strategy == "ddp")  # the doctor needs the real launcher
    argv[3].write_text(argv[3].read_text().replace(*edit))
    done = command(*argv, cwd=tmp_path, ok=False)
    assert done.returncode and message in done.stderr and not (tmp_path / "out" / "final").exists()


@pytest.mark.parametrize(("own_rendezvous", "status"), [(True, 2), (False, 143)])
def test_a_refusal_is_one_sentence_under_the_real_launcher(own_rendezvous, status, tmp_path):
    argv = words(tmp_path, "zero2", cold=True, ranks=2 if own_rendezvous else 1)
    path = argv[3].with_suffix(".json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"train_micro_batch_size_per_gpu": 1}))
    if not own_rendezvous:  # one process needs none, and so opens no port
        argv[3].write_text("distributed_type: 'NO'\nnum_processes: 1\n")
        argv += ["--dataset", "absent.jsonl"]
    done = command(*argv, cwd=tmp_path, ok=False)
    (sentence,) = noise.without_known_lines(done.stderr).splitlines()
    assert done.returncode == status and ('write "auto"' if own_rendezvous else "absent.jsonl") in sentence


@pytest.mark.skipif(
    not os.environ.get("LABKIT_TEST_GRANITE"), reason="set LABKIT_TEST_GRANITE=1: it downloads 2.7 GB and needs 12 GB"
)
def test_a_real_mixture_of_experts(tmp_path):
    from safetensors.torch import load_file

    report = train(
        tmp_path,
        "single",
        "--model",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "--variant",
        "moe-lora",
        "--batch",
        1,
        "--max-steps",
        4,
        "--learning-rate",
        1e-3,
        cold=True,
    )
    assert (
        report["trainable_params"] == report["plan"]["trainable_params"] and report["losses"][-1] < report["losses"][0]
    )
    moved = [
        tensor.any()
        for name, tensor in load_file(tmp_path / "out/final/adapter_model.safetensors").items()
        if "experts" in name and "lora_B" in name
    ]
    assert len(moved) == 48 and all(moved)
