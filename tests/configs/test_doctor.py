"""Each error is found, and each is shown to break or mislead the installed libraries."""

import contextlib
import json
import os
import socket
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from labkit import Layout, UserError, configs
from labkit.configs import doctor, templates
from tests.support import shared

FSDP = {"distributed_type": "FSDP", "num_processes": 4, "mixed_precision": "bf16"}
V2 = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
ZERO = {"distributed_type": "DEEPSPEED", "num_processes": 4}
JSON = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}}


def write(folder, config):
    path = folder / ("a.yaml" if config.keys() & {"distributed_type", "num_processes"} else "a.json")
    path.write_text(yaml.safe_dump(config) if path.suffix == ".yaml" else json.dumps(config))
    return path


def errors(path, **options):
    return [finding for finding in doctor.examine(path, **options) if finding.level == "error"]


def in_effect(path):
    """What the libraries make of a file, short of starting ranks. Raises where they raise."""
    if path.suffix == ".json":
        from accelerate.utils import DeepSpeedPlugin
        from deepspeed.runtime.config import DeepSpeedConfig

        DeepSpeedPlugin(hf_ds_config=str(path))
        with mock.patch("deepspeed.runtime.config.dist", get_rank=lambda: 0, get_world_size=lambda: 4):
            found = DeepSpeedConfig(json.loads(path.read_text()))
        return {
            "clip": found.gradient_clipping,
            "overlap": found.zero_config.overlap_comm,
            "save": found.zero_config.gather_16bit_weights_on_model_save,
        }
    from accelerate import PartialState
    from accelerate.commands import launch
    from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin, ParallelismConfig

    seen = {"ranks": 1}

    def ranks_start(args):
        seen.update(
            ranks=int(args.nproc_per_node) * int(getattr(args, "nnodes", 1)),
            port=args.main_process_port,
            fsdp=args.use_fsdp,
        )
        if args.use_fsdp:
            PartialState()
            with mock.patch.dict(os.environ, FSDP_SYNC_MODULE_STATES="false", FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
                plugin = FullyShardedDataParallelPlugin()
            seen.update(
                reshard=plugin.reshard_after_forward,
                prefetch=plugin.backward_prefetch,
                offload=str(plugin.cpu_offload),
                sharding=plugin.sharding_strategy,
            )
        if args.use_parallelism_config:
            ParallelismConfig()._validate_accelerator(mock.Mock(num_processes=seen["ranks"]))
        if args.use_deepspeed:
            seen["save"] = DeepSpeedPlugin().zero3_save_16bit_model

    with (
        mock.patch.object(launch, "_run_torchrun", ranks_start),
        mock.patch.object(launch, "simple_launcher"),
        mock.patch.dict(os.environ),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
    ):
        launch.launch_command(launch.launch_command_parser().parse_args(["--config_file", str(path), "x.py"]))
    return seen


def fsdp(**keys):
    return FSDP | {"fsdp_config": V2 | {f"fsdp_{key}": value for key, value in keys.items()}}


# (config, words of the finding, the libraries' own error, or what they end up with in spite of the file)
CASES = [
    (FSDP | {"num_proceses": 2}, "did you mean num_processes", "unknown keys.*num_proceses"),
    (FSDP | {"fsdp_version": 2}, "indent it under fsdp_config", "unknown keys.*fsdp_version"),
    (FSDP | {"distributed_type": "fsdp"}, "did you mean FSDP", "not a valid DistributedType"),
    (FSDP | {"num_processes": "four"}, "whole number", "invalid literal.*four"),
    (FSDP | {"mixed_precision": "bfloat16"}, "not one of its values", "Unknown mixed_precision"),
    ({"num_processes": 2}, "It is missing", "`distributed_type` must be specified"),
    (fsdp(reshard_after_forward="FULL_SHARD"), "value of FSDP1", "invalid truth value full_shard"),
    (fsdp(state_dict_type="LOCAL_STATE_DICT"), "value of FSDP1", "not support LOCAL_STATE_DICT"),
    (fsdp(auto_wrap_policy="TRANSFORMER_WRAP"), "did you mean TRANSFORMER_BASED_WRAP", "Invalid auto wrap policy"),
    (
        fsdp(version=1, sync_module_states=False, cpu_ram_efficient_loading=True),
        "RAM-efficient",
        "set `--fsdp_sync_module_states`",
    ),
    (fsdp(sharding_strategy="SHARD_GRAD_OP"), "belongs to FSDP1", {"reshard": True}),
    (fsdp(backward_prefetch="BACKWARD_PRE"), "belongs to FSDP1", {"prefetch": None}),
    (fsdp(version=1, reshard_after_forward=False), "FSDP2's setting", {"reshard": None}),
    (fsdp(reshard_after_foward=False), "did you mean fsdp_reshard_after_forward", {"reshard": True}),
    (fsdp() | {"distributed_type": "MULTI_GPU"}, "section is ignored", {"fsdp": False}),
    (
        fsdp() | {"parallelism_config": {"parallelism_config_dp_shard_size": 3}},
        "multiply to 3",
        "total_size .3. does not match",
    ),
    (fsdp() | {"num_machines": 3, "main_process_ip": "127.0.0.1"}, "does not divide", {"ranks": 3}),
    ({"distributed_type": "MULTI_CPU", "num_processes": 2}, "one process", {"ranks": 1}),
    ({"distributed_type": "MULTI_GPU", "num_processes": 2, "gpu_ids": "0"}, "names 1 GPU", "Less than two GPU ids"),
    (
        ZERO | {"deepspeed_config": {"deepspeed_config_file": "ok.json", "zero_stage": 2}},
        "owns this setting",
        "variables will be ignored",
    ),
    (
        ZERO | {"deepspeed_config": {"deepspeed_config_file": "ok.json"}, "mixed_precision": "bf16"},
        "owns this setting",
        "variables will be ignored",
    ),
    (
        ZERO | {"deepspeed_config": {"deepspeed_config_file": "absent.json"}},
        "does not exist",
        "existing deepspeed config",
    ),
    (ZERO | {"deepspeed_config": {"zero_stage": 3}}, "writes no weights", {"save": False}),
    (JSON | {"zero_optimization": {"stage": 4}}, "4 is refused", "input_value=4"),
    (
        JSON | {"zero_optimization": {"stage": 2, "overlap_com": True}},
        "did you mean overlap_comm",
        "overlap_com\\s+Extra inputs",
    ),
    (
        JSON | {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "ram"}}},
        "is refused",
        "input_value='ram'",
    ),
    (JSON | {"zero_optimization": {"stage": 2, "allgather_bucket_size": "big"}}, "is refused", "input_value='big'"),
    (JSON | {"zero_optimization": {"stage": 3}}, "writes no weights", {"save": False}),
    (JSON | {"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both on", "cannot be simultaneously enabled"),
    (JSON | {"train_batch_size": 20, "gradient_accumulation_steps": 2}, "20 is not 2 x 2 x 4", "20 != 2 . 2 . 4"),
    (JSON | {"gradient_cliping": 0.5}, "did you mean gradient_clipping", {"clip": 1.0}),
    (JSON | {"overlap_comm": True}, "outside its section", {"overlap": False}),
    ({"train_batch_size": 8}, "section is missing", "specify the ZeRO optimization"),
]


@pytest.mark.parametrize(("config", "words", "outcome"), CASES, ids=[case[1] for case in CASES])
def test_an_error_is_found_and_is_real(config, words, outcome, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ok.json").write_text(json.dumps(JSON))
    path = write(tmp_path, config)
    assert words in " ".join(map(str, errors(path, gpus=4)))
    if isinstance(outcome, str):
        with pytest.raises((ValueError, AssertionError), match=outcome):
            in_effect(path)
    else:
        found = in_effect(path)
        assert {key: found[key] for key in outcome} == outcome


@pytest.mark.parametrize("config", [fsdp(), fsdp(version=1), JSON, ZERO | {"deepspeed_config": {"zero_stage": 2}}])
def test_the_files_that_those_cases_start_from_are_sound(config, tmp_path):
    assert not errors(write(tmp_path, config)) and in_effect(write(tmp_path, config))


def section(name, kind, **params):
    return JSON | {name: {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (
            section("scheduler", "WarmupCosineLR", total_num_steps="auto", warmup_max_lr="auto"),
            "scheduler.params.warmup_max_lr",
        ),
        (section("scheduler", "WarmupDecayLR", warmup_max_lr="auto"), "scheduler.params.total_num_steps"),
        (
            section("scheduler", "WarmupCosineLR", total_num_steps=9, warmup_num_steps=1, cos_min_ratio="auto"),
            "scheduler.params.cos_min_ratio",
        ),
        (section("scheduler", "WarmupLR", warmup_min_lr="0.0"), "scheduler.params.warmup_min_lr"),
        (section("scheduler", "cosine"), "scheduler.type"),
        (section("scheduler", "WarmupCosineLR", total_num_steps="auto", warmup_num_steps="auto"), None),
        (section("scheduler", "StepLR", step_size=3), None),
        (section("optimizer", "AdamW", torch_adam=True, learning_rate=0.1), "optimizer.params.learning_rate"),
        (section("optimizer", "sgd", lr="auto"), "optimizer.type"),
        (section("optimizer", "SGD", lr="auto", betas="auto"), "optimizer.params.betas"),
        (section("optimizer", "SGD", lr="auto", momentum=0.9), None),
        (
            section("optimizer", "AdamW", torch_adam=True, lr="auto", betas="auto", eps="auto", weight_decay="auto"),
            None,
        ),
    ],
)
def test_the_optimizer_and_scheduler_are_judged_as_deepspeed_builds_them(config, key, tmp_path):
    import torch
    from deepspeed.runtime.engine import DeepSpeedEngine

    assert [finding.key for finding in errors(write(tmp_path, config))] == ([key] if key else [])
    filled = as_the_trainer_fills(config)
    name = "scheduler" if "scheduler" in config else "optimizer"
    kind, params = filled[name]["type"], filled[name]["params"]
    weights = [torch.zeros(1, requires_grad=True)]
    engine = mock.Mock(scheduler_name=lambda: kind, scheduler_params=lambda: params, optimizer_params=lambda: params)
    engine.optimizer_name = lambda: kind.lower() if kind == "AdamW" else kind
    engine.get_optimizer_configuration = lambda params, _: (params.pop("torch_adam") and torch.optim.AdamW, {})
    with pytest.raises((TypeError, ValueError, AssertionError, AttributeError)) if key else contextlib.nullcontext():
        if name == "scheduler":
            scheduler = DeepSpeedEngine._scheduler_from_config(engine, torch.optim.SGD(weights))
            scheduler.optimizer.step()
            for _ in range(5):
                scheduler.step()
        else:
            DeepSpeedEngine._configure_basic_optimizer(engine, weights)


def as_the_trainer_fills(config, *, batch=2, grad_accum=1, max_steps=9, precision="fp32", **settings):
    from transformers import TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": grad_accum}
    with mock.patch.dict(os.environ):
        arguments = TrainingArguments(use_cpu=True, bf16=precision == "mixed", **sizes, **settings)
    theirs = HfTrainerDeepSpeedConfig(json.loads(json.dumps(config)))
    unset_hf_deepspeed_config()
    theirs.trainer_config_process(arguments)
    theirs.trainer_config_finalize(arguments, None, max_steps)
    return theirs.config


RUN = {"batch": 2, "grad_accum": 3, "max_steps": 9, "warmup_steps": 0, "precision": "mixed", "learning_rate": 1e-4}
RUN |= {"max_grad_norm": 1.0, "weight_decay": 0.1, "adam_epsilon": 1e-8, "adam_beta1": 0.9, "adam_beta2": 0.95}
AGREEING = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 3,
    "train_batch_size": 6,
    "gradient_clipping": 1,
    "bf16.enabled": True,
    "fp16.enabled": False,
    "optimizer.params.lr": 1e-4,
    "optimizer.params.betas": [0.9, 0.95],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.1,
    "scheduler.params.warmup_max_lr": 1e-4,
    "scheduler.params.warmup_num_steps": 1,
    "scheduler.params.total_num_steps": 9,
}


@pytest.mark.parametrize("changed", [None, *AGREEING])
def test_a_fixed_value_must_be_the_runs(changed, tmp_path, cli):
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupDecayLR"}}
    for path, value in AGREEING.items():
        *parents, key = path.split(".")
        place = config
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = value
        if path == changed:
            place[key] = {bool: not value, list: [0.9, 0.999]}.get(type(value), 2 * value)
    flags = [word for name, value in RUN.items() for word in ("--" + name.replace("_", "-"), value)]
    status, out, _ = cli("doctor", write(tmp_path, config), "--gpus", 1, *flags, "--json")
    advised = [found["key"] for found in json.loads(out)["findings"] if found["fix"].startswith('write "auto"')]
    assert (status, advised) == ((1, [changed]) if changed else (0, []))
    with pytest.raises(ValueError, match=f"ds {changed}=") if changed else contextlib.nullcontext():
        as_the_trainer_fills(config, **RUN)


def test_a_flag_that_the_file_would_overrule(tmp_path):
    path = write(tmp_path, section("scheduler", "WarmupLR") | section("optimizer", "AdamW", lr="auto"))
    assert [finding.key for finding in errors(path, optimizer="sgd", lr_scheduler_type="cosine")] == [
        "optimizer",
        "scheduler",
    ]
    inline = write(tmp_path, ZERO | {"deepspeed_config": {"zero_stage": 2, "gradient_accumulation_steps": 4}})
    assert "--grad-accum 2" in str(errors(inline, grad_accum=2)[0]) and not errors(inline, grad_accum=4)


@pytest.mark.parametrize(
    ("config", "run", "key"),
    [
        (JSON, {"grad_accum": 4}, "gradient_accumulation_steps"),
        (JSON, {"max_grad_norm": 0.3}, "gradient_clipping"),
        (JSON, {"max_grad_norm": 1.0, "grad_accum": 1, "weight_decay": 0.1}, None),
        (
            section("optimizer", "AdamW", lr="auto"),
            {"weight_decay": 0.1, "optimizer": "adamw"},
            "optimizer.params.weight_decay",
        ),
        (section("optimizer", "SGD", lr="auto"), {"optimizer": "adamw"}, "optimizer"),
        (JSON | {"fp16": {"enabled": "auto", "loss_scale": "auto"}}, {}, "fp16.loss_scale"),
    ],
)
def test_what_the_trainer_does_not_fill_in(config, run, key, tmp_path):
    assert {finding.key for finding in errors(write(tmp_path, config), **run)} == ({key} if key else set())


def test_findings_that_need_the_model_or_the_run(tmp_path):
    from accelerate.utils import FullyShardedDataParallelPlugin

    from labkit.finetune.models import tiny

    path = write(tmp_path, fsdp(transformer_layer_cls_to_wrap="LlamaDecoderLayer"))
    assert "write Qwen3DecoderLayer" in str(errors(path, model="tiny")[0]) and not errors(path, model="Llama-2-7B")
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="TRANSFORMER_BASED_WRAP", transformer_cls_names_to_wrap=["LlamaDecoderLayer"]
    )
    with pytest.raises(ValueError, match="LlamaDecoderLayer"):
        plugin.set_auto_wrap_policy(tiny.model("tiny"))
    path = write(tmp_path, fsdp(activation_checkpointing=True))
    assert "on twice" in str(errors(path, checkpointing=True)[0]) and not errors(path)
    assert "stay whole" in str(errors(path, quant_storage="uint8")[0])  # lab 06 measures that they do
    assert "out of memory" in str(errors(path, model="Qwen3-32B", gpu="24GB")[0]) and not errors(
        path, model="Qwen3-8B", gpu="H100"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"processes": 1},
        {"processes": 4, "offload": True},
        {"processes": 16, "nodes": 2, "device": "cuda", "reshard": False},
    ],
)
def test_our_own_configs_pass(options, tmp_path, cli):
    configs.write(tmp_path, **{"device": "cpu"} | options)
    assert (tmp_path / "hsdp.yaml").exists() == (options["processes"] >= 4)
    assert cli("doctor", *tmp_path.glob("*.yaml"), *tmp_path.glob("z*.json"))[0] == 0


def test_published_configs_pass_and_nothing_is_contacted(cli, monkeypatch):
    paths = [path for path in shared("launch_configs").iterdir() if path.suffix in (".yaml", ".json")]
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, lambda *_: pytest.fail("the doctor opened a connection"))
    status, out, _ = cli("doctor", *paths, "--json")
    assert len(paths) == 10 and status == 0 and json.loads(out)["ok"]


def test_each_finding_has_a_kind(tmp_path, cli):
    path = write(tmp_path, fsdp(backward_prefetch="BACKWARD_PRE"))
    (found,) = json.loads(cli("doctor", path, "--json")[1])["findings"]
    assert found.keys() == {"level", "kind", "file", "key", "problem", "consequence", "fix", "stops_labkit"}
    assert found["kind"] == "setting"

    path = write(tmp_path, fsdp())
    (refused,) = errors(path, optimizer="adamw-8bit")
    assert (refused.kind, refused.fix) == ("run", "use DDP, or another --optimizer.")
    assert [finding.kind for finding in errors(path, model="Qwen3-32B", gpu="24GB")] == ["memory"]
    path = tmp_path / "windows.json"
    path.write_text(json.dumps(JSON), encoding="utf-8-sig")
    assert {finding.kind for finding in doctor.examine(path)} == {"file"}


def test_exit_statuses(tmp_path, cli):
    (tmp_path / "windows.YML").write_bytes(yaml.safe_dump(fsdp()).replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "cut.json").write_text('{"zero_optimization": {')
    (tmp_path / "twice.yaml").write_text("distributed_type: FSDP\nnum_processes: 2\nnum_processes: 4")
    assert [cli("doctor", tmp_path / name)[0] for name in ("windows.YML", "twice.yaml", "cut.json", "absent")] == [
        0,
        1,
        2,
        2,
    ]


VALUES = st.sampled_from([None, True, -1, 0, 3, 2.5, "", "auto", "x", "2", [1], {"a": 1}])


@given(st.data())
def test_no_value_crashes_the_doctor(tmp_path_factory, data):
    cluster = templates.Cluster("cuda")
    config = data.draw(
        st.sampled_from(
            [
                yaml.safe_load(templates.accelerate_config(Layout.preset("hsdp", 4), cluster, Path())),
                templates.deepspeed_config(Layout.preset("zero3", 4), cluster),
                ZERO | {"deepspeed_config": {"zero_stage": 3, "deepspeed_config_file": None}},
            ]
        )
    )
    config = json.loads(json.dumps(config))
    for _ in range(2):
        part = data.draw(
            st.sampled_from([config, *(value for value in config.values() if isinstance(value, dict) and value)])
        )
        part[data.draw(st.sampled_from(sorted(part)))] = json.loads(json.dumps(data.draw(VALUES)))
    with contextlib.suppress(UserError):
        assert all(
            f.key and f.consequence and f.fix
            for f in doctor.examine(write(tmp_path_factory.mktemp("d"), config), model="tiny", gpu=24)
        )


@pytest.mark.slow
def test_the_environment(cli):
    status, out, _ = cli("doctor", "--json")
    report = json.loads(out)
    assert status == 0 and report["two_ranks"]["ok"] and report["tiers"]["cpu"]["runs"]


def test_checkpointing_needs_a_policy_that_picks_layers(tmp_path):
    settings = V2 | {"fsdp_auto_wrap_policy": "NO_WRAP", "fsdp_activation_checkpointing": True}
    assert "picks none" in str(errors(write(tmp_path, FSDP | {"fsdp_config": settings}))[0])


@pytest.mark.parametrize(("device", "count"), [("nvme", 1), ("cpu", 0)])
def test_a_partial_offload_needs_the_cpu(device, count, tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": device, "nvme_path": "swap", "ratio": 0.5}}
    found = errors(write(tmp_path, JSON | {"zero_optimization": zero}))
    assert sum("A ratio below 1 needs device: cpu" in str(finding) for finding in found) == count


def test_codes_in_floats_are_an_error_only_under_fsdp2(tmp_path):
    path = write(tmp_path, FSDP | {"fsdp_config": V2})
    assert "read as NaN" in str(errors(path, quant_storage="bfloat16")[0])
    path = write(tmp_path, JSON | {"zero_optimization": {"stage": 3}})
    assert errors(path, quant_storage="bfloat16") == errors(path) != errors(path, quant_storage="uint8")
