"""One layout: from a name, to a config, back from that config, and into a rank."""

import json
import os
from unittest import mock

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import Layout, UserError, configs
from labkit.cli import training
from labkit.configs import layouts, templates
from labkit.layout import PRESETS

WORLD_SIZES = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 24])


@st.composite
def presets(draw, names=tuple(PRESETS)):
    name = draw(st.sampled_from(names))
    offload = name != "ddp" and draw(st.booleans())
    return Layout.preset(name, draw(WORLD_SIZES), reshard=draw(st.booleans()), offload=offload)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ddp", {}, Layout(replicas=16)),
        ("zero2", {"offload": True}, Layout(shards=16, engine="deepspeed", stage=2, offload=True)),
        ("zero3", {"reshard": False}, Layout(shards=16, engine="deepspeed", stage=3)),
        ("fsdp2", {"reshard": False}, Layout(shards=16, engine="fsdp2", stage=2)),
        ("hsdp", {}, Layout(replicas=2, shards=8, engine="fsdp2", stage=3)),
        ("hsdp", {"shard_size": 2, "ep_size": 4}, Layout(replicas=8, shards=2, ep_size=4, engine="fsdp2", stage=3)),
    ],
)
def test_a_name_stands_for_a_layout(name, options, expected):
    layout = Layout.preset(name, 16, **options)
    assert (layout, layout.name, layout.world_size) == (expected, name, 16)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tp_size": 0}, "at least 1"),
        ({"tp_size": 2, "ep_size": 2}, "data-parallel 1"),
        ({"shards": 2}, "in place of shards"),
        ({"stage": 3}, "ddp has no stage 3"),
        ({"engine": "megatron"}, "must be one of"),
        ({"engine": "deepspeed", "stage": 3, "replicas": 2, "shards": 2}, "only with fsdp2"),
        ({"offload": True}, "cannot offload"),
        ({"replicas": 4, "ep_size": 3}, "does not divide"),
        ({"replicas": 0}, "at least 1"),
        ({"replicas": 2.0}, "whole number"),
    ],
)
def test_what_cannot_run_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        Layout(**fields)


@given(presets())
def test_a_plan_keeps_the_layout_that_it_is_given(layout):
    assert labkit.plan("7.5B", layout=layout).layout == layout


def test_a_layout_and_its_options_are_not_mixed():
    with pytest.raises(UserError, match="already sets gpus"):
        labkit.plan("7.5B", layout=Layout(replicas=2), gpus=4)


@given(presets(names=[name for name in PRESETS if name != "fsdp1"]))
def test_a_config_says_the_layout_that_it_was_written_from(tmp_path_factory, layout):
    cluster = templates.Cluster("cuda")
    config = yaml.safe_load(templates.accelerate_config(layout, cluster, tmp_path_factory.getbasetemp()))
    assert layouts.of_accelerate(config, templates.deepspeed_config(layout, cluster), layout.world_size) == layout


def in_a_rank(path, function):
    """What `function` gives under the variables that accelerate's own launcher sets for this config."""
    from accelerate.commands import launch

    found = []

    def start_ranks(args):
        with mock.patch.dict(os.environ, WORLD_SIZE=str(args.nproc_per_node)):
            found.append(function())

    with mock.patch.object(launch, "_run_torchrun", start_ranks), mock.patch.dict(os.environ):
        launch.launch_command(launch.launch_command_parser().parse_args(["--config_file", str(path), "x.py"]))
    return found[0]


@pytest.mark.parametrize("options", [{}, {"reshard": False, "offload": True}])
def test_a_rank_finds_the_layout_of_its_config(options, tmp_path):
    paths = configs.write(tmp_path, processes=4, device="cpu", **options)
    assert len(paths) == 6
    for name, path in paths.items():
        expected = Layout.preset(name, 4, **({} if name == "ddp" else options))
        assert in_a_rank(path, layouts.of_this_launch) == expected


def with_mesh(folder, **sizes):
    path = configs.write(folder, processes=4, device="cpu")["fsdp2"]
    mesh = {f"parallelism_config_{axis}_size": size for axis, size in sizes.items()}
    path.write_text(path.read_text() + yaml.safe_dump({"parallelism_config": mesh}))
    return path


@pytest.mark.parametrize("processes", [2, 4])
def test_a_rank_finds_the_layout_of_tp_yaml(processes, tmp_path, cli):
    path = configs.write(tmp_path, processes=processes, tp_size=2, device="cpu")["tp"]
    assert in_a_rank(path, layouts.of_this_launch) == Layout.preset("fsdp2", processes, tp_size=2)
    assert cli("doctor", path, "--model", "tiny")[0] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--tp-size", 3), "does not divide 4"),
        (("--tp-size", 2, "--offload"), "offload"),
        (("--tp-size", 2, "--gpu", "T4"), "fp16"),
    ],
)
def test_a_tp_yaml_that_could_not_launch_is_not_written(options, words, tmp_path, cli):
    status, _, err = cli("configs", tmp_path / "c", "--processes", 4, *options)
    assert status == 2 and words in err and not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("sizes", "options", "words"),
    [
        ({"dp_shard": 2, "cp": 2}, (), "train_context.py"),
        ({"dp_shard": 2, "sp": 2}, (), "train_context.py"),
        ({"tp": 4}, (), "does not divide the 2 key and value heads"),
        ({"dp_shard": 2, "tp": 2}, ("--variant", "qlora"), "quantized weights"),
        ({"dp_shard": 2, "tp": 2}, ("--model", "tiny-moe"), "qwen3_moe architecture"),
        ({"dp_replicate": 2, "tp": 2}, (), "hsdp in place of fsdp2"),
        ({"tp": 3}, (), "does not divide 4"),
    ],
)
def test_a_mesh_that_is_not_trained_gets_one_sentence(sizes, options, words, tmp_path, capsys):
    path = with_mesh(tmp_path, **sizes)
    assert in_a_rank(path, lambda: training.sft(["--output-dir", str(tmp_path / "out"), *options])) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("sizes", "model", "level", "words"),
    [
        ({"dp_shard": 4, "tp": 2}, "tiny", "error", "multiply to 8, not 4"),
        ({"tp": 3}, "tiny", "error", "multiply to 3, not 4"),
        ({"dp_shard": 2, "tp": 2}, "SmolLM2-135M", "error", "does not divide the 9 attention heads"),
        ({"dp_shard": 2, "cp": 2}, "tiny", "error", "needs GPUs"),
        ({"dp_shard": 2, "cp": 2}, "tiny", "warning", "no launch for context parallelism"),
        ({"dp_shard": 2, "sp": 2}, "tiny", "error", "needs DeepSpeed"),
        ({"cp": 2, "sp": 2}, "tiny", "error", "both split the sequence"),
        ({"dp_replicate": 2, "cp": 2}, "tiny", "error", "needs a dp_shard_size above 1"),
        ({"tp": 4}, "Qwen3-8B", "warning", "FSDP has none to shard over"),
        ({"dp_shard": 2, "tp": 2}, "Qwen3-32B", "error", "--tp-size 2"),
    ],
)
def test_the_doctor_reads_a_mesh(sizes, model, level, words, tmp_path, cli):
    out = cli("doctor", with_mesh(tmp_path, **sizes), "--model", model, "--gpu", "H200", "--json")[1]
    assert any(f["level"] == level and words in f["problem"] + f["fix"] for f in json.loads(out)["findings"]), out


def test_axes_of_one_rank_are_no_axes(tmp_path, cli):
    status, out, _ = cli("doctor", with_mesh(tmp_path, dp_shard=4, tp=1), "--model", "Qwen3-32B", "--gpu", "24GB")
    assert status == 1 and "--gpus 4 --gpu 24GB --strategy fsdp2 --precision fp32`" in out and "parallelism" not in out


def test_fsdp1_without_sharding_is_planned_as_ddp(tmp_path, cli):
    config = {"distributed_type": "FSDP", "num_processes": 8, "fsdp_config": {"fsdp_sharding_strategy": "NO_SHARD"}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    assert "--strategy ddp`" in cli("doctor", tmp_path / "a.yaml", "--model", "Qwen3-8B", "--gpu", "H100")[1]
