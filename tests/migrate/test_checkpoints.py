"""The checkpoints and reports that each release stored still open, resume on their own curves, and merge."""

import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq

import labkit
from labkit import UserError, expert_sft, formats, sft
from labkit.finetune.data import batches, conversations
from labkit.finetune.models import tiny
from labkit.finetune.training import checkpoints
from labkit.migrate import preparations
from labkit.migrate.checkpoints import Opener, from_version_1, from_version_2
from tests import released
from tests.support import command, warm_server
from tests.support.launching import contents, same_curve

LAUNCHES = {version: json.loads(released.read(f"{version}/runs")["launches.json"]) for version in ("0.1.0", "0.2.0")}
RUNS = [(version, name) for version, launches in LAUNCHES.items() for name in launches]


# The steps


def stored_seal(version, name):
    return json.loads(released.read(f"{version}/runs")[f"{name}/checkpoint-2/labkit.json"])


def test_a_seal_of_version_1_becomes_one_of_version_2():
    then = stored_seal("0.1.0", "lora-packed")
    now = from_version_1(then | {"lora_targets": "q_proj, v_proj"})
    assert now == then | {"masks": "v1", "packer": "v1", "eval_losses": [], "eval_sha256": None}


@pytest.mark.parametrize(("masks", "begun_by"), [("trl", "0.2.0"), ("v1", "0.1.0")])
def test_a_seal_of_version_2_names_the_release_that_began_its_run(masks, begun_by):
    then = stored_seal("0.2.0", "qlora") | {"masks": masks, "packer": masks}
    now = from_version_2(then)
    assert now.pop("preparation") == begun_by
    assert now == {key: then[key] for key in then.keys() - {"masks", "packer"}}


@pytest.mark.parametrize("version", LAUNCHES)
def test_the_steps_lead_to_todays_version(version, tmp_path):
    seal = Opener().checkpoint(released.unpack(f"{version}/runs", tmp_path) / "ep/checkpoint-2").seal
    assert (seal["format_version"], seal["preparation"]) == (formats.CHECKPOINT, version)


def test_an_unknown_preparation_is_refused():
    with pytest.raises(UserError, match="upgrade labkit"):
        Opener().preparation("of a later release")


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_the_first_packer_keeps_every_example_whole(lengths):
    packs = preparations.OF_0_1_0.pack(lengths, 20)
    sizes = [sum(lengths[index] for index in members) for members in packs]
    assert sorted(index for members in packs for index in members) == list(range(len(lengths)))
    assert max(sizes) <= 20 and sum(size <= 10 for size in sizes) <= 1


def test_the_first_release_read_only_roles_and_tidied_texts(tmp_path):
    alpaca = {"instruction": " a ", "input": "\r\n b", "output": "c\r\nd ", "history": [["x", "y"]]}
    chat = [{"role": "user", "content": " a\n\nb"}, {"role": "assistant", "content": "c\r\nd", "weight": 0}]
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(alpaca)}\n{json.dumps(chat)}")
    data = conversations.load(str(tmp_path / "a.jsonl"), reader=preparations.OF_0_1_0.reader)
    wanted = {"messages": [{"role": "user", "content": "a\n\nb"}, {"role": "assistant", "content": "c\nd"}]}
    assert [data[0], data[1]] == [wanted, wanted]


# The stored runs


def differences(then, now, path=""):
    """Where `now` lacks or has changed something of `then`. A key that has been added since is no break."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [found for key in then for found in differences(then[key], now.get(key, "absent"), f"{path}.{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [
            found for i, pair in enumerate(zip(then, now, strict=True)) for found in differences(*pair, f"{path}[{i}]")
        ]
    return [] if then == now else [f"{path} was {then!r}, and is {now!r}"]


def resume(folder, name, checkpoint, out):
    launch = json.loads((folder / "launches.json").read_text())[name]
    launcher = [warm_server()[0] / "accelerate", "launch", "--config_file", launch["config"], "-m", launch["trainer"]]
    command(*launcher, *launch["options"], "--resume", checkpoint, "--output-dir", out, cwd=folder)
    return labkit.read_report(folder / out)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_checkpoint_resumes_on_its_curve_and_so_does_the_next(version, name, tmp_path):
    released.unpack(f"{version}/runs", tmp_path)
    then = labkit.read_report(tmp_path / name)
    original = contents(tmp_path / name)
    now = resume(tmp_path, name, f"{name}/checkpoint-2", "resumed")
    assert contents(tmp_path / name) == original
    same_curve(now, then)
    assert now["resumed_from"] == f"{name}/checkpoint-2"

    of_this_process = ["losses", "grad_norms", "tokens_per_second", "step_ms", "median_step_ms", "last_step_ms"]
    of_this_process += ["ranks", "sample", "resumed_from", "checkpoints", "versions", "hardware", "collective_bytes"]
    assert then.keys() <= now.keys() and then["ranks"][0].keys() <= now["ranks"][0].keys()
    if "packed" in name or then["strategy"] == "ep":  # their plans left out the mask, and counted DDP's buckets
        assert then.pop("plan").keys() <= now["plan"].keys()
    else:  # these counted TRL's tile of logits only as wide as the tiny vocabulary
        assert then["plan"].pop("breakdown").keys() == now["plan"]["breakdown"].keys()
        assert then["plan"].pop("peak_bytes") < now["plan"]["peak_bytes"]
    if then.get("speed"):
        del then["speed"]["measured_tokens_per_second"]
    if name == "qlora":  # FSDP2 now holds the same codes as bytes
        then["quantization"]["storage"] = then["options"]["quant_storage"] = "uint8"
    then["options"].update(resume=f"{name}/checkpoint-2", output_dir="resumed")
    expected = {key: then[key] for key in then.keys() - of_this_process}
    if "eval_losses" in then:  # Another kind of CPU rounds differently.
        expected["eval_losses"] = [pytest.approx(entry, abs=1e-6) for entry in then["eval_losses"]]
    assert differences(expected, now) == []

    seal = json.loads((tmp_path / "resumed/checkpoint-4/labkit.json").read_text())
    assert seal["format_version"] == formats.CHECKPOINT
    if (version, name) in (("0.1.0", "ep-packed"), ("0.2.0", "qlora")):  # the new checkpoint must remember the old rows
        same_curve(resume(tmp_path, name, "resumed/checkpoint-4", "again"), then)


@pytest.mark.slow
@pytest.mark.parametrize("version", LAUNCHES)
def test_a_run_resumes_in_its_own_folder_and_prunes_its_old_checkpoint_on_request(version, tmp_path):
    released.unpack(f"{version}/runs", tmp_path)
    then = labkit.read_report(tmp_path / "lora-packed")
    options = [*LAUNCHES[version]["lora-packed"]["options"], "--batch", 8, "--keep-checkpoints", 2]
    command(warm_server()[0] / "python", "-m", "labkit.sft", *options, "--resume", "lora-packed", cwd=tmp_path)
    same_curve(labkit.read_report(tmp_path / "lora-packed"), then)
    assert [path.name for path in checkpoints.sealed(tmp_path / "lora-packed")] == ["checkpoint-4", "checkpoint-6"]


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_finished_run_is_still_finished(version, name, tmp_path, monkeypatch, capsys):
    released.unpack(f"{version}/runs", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "2"})
    (tmp_path / name / "final").mkdir()  # the archive leaves it out
    launch = LAUNCHES[version][name]
    main = {"labkit.sft": sft.main, "labkit.expert_sft": expert_sft.main}[launch["trainer"]]
    words = [*launch["options"], "--resume", "--output-dir", name]
    assert main(words) == 0 and "finished already" in capsys.readouterr().out
    assert main([*words, "--eval-fraction", "0.5"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_checkpoint_merges_and_chats_and_nothing_is_written_beside_it(version, name, tmp_path, monkeypatch, cli):
    stored = released.unpack(f"{version}/runs", tmp_path / "stored")
    monkeypatch.chdir(stored)

    def times():
        return {path: path.stat().st_mtime_ns for path in [stored, *stored.rglob("*")]}

    before = times()  # a folder's time would also show a file that was made and deleted again
    assert cli("merge", f"{name}/checkpoint-2", "--out", tmp_path / "merged")[0] == 0
    assert cli("chat", f"{name}/checkpoint-2", "--prompt", "x", "--max-new-tokens", 1)[0] == 0
    assert times() == before

    report = Opener().report(labkit.read_report(name))
    assert loss_of_step_3(tmp_path / "merged", report) == pytest.approx(report["losses"][2], abs=1e-5)


@torch.no_grad()
def loss_of_step_3(folder, report):
    """Return a model's loss on the third batch of the report's run, which met the weights of checkpoint-2."""
    options = report["options"]
    preparation = Opener().preparation(report["data"]["preparation"])
    data = conversations.load("rows.jsonl", reader=preparation.reader)
    if options.get("eval_fraction"):
        data.hold_out(options["eval_fraction"], 0, preparation.split_keys(data))
    examples = [tokens.as_row() for tokens in preparation.encoder(tiny.tokenizer()).encode_each(data)]
    rows = [[index] for index in range(len(examples))]
    if options["packing"]:
        rows = preparation.pack([len(example["labels"]) for example in examples], 128)

    batch = [examples[index] for row in batches.order(len(rows), 8, 3, seed=0)[16:] for index in rows[row]]
    padded = DataCollatorForSeq2Seq(tiny.tokenizer())(batch)
    return AutoModelForCausalLM.from_pretrained(folder)(**padded).loss.item()


@pytest.mark.parametrize(
    ("version", "name", "pattern"),
    [
        ("0.1.0", "lora-packed", "optimizer.pt"),
        ("0.1.0", "ep", "ep-rank-1.pt"),
        ("0.2.0", "fsdp2", "optimizer_0/__1_0.distcp"),
        ("0.2.0", "zero3", "global_step*/*rank_1_mp*optim_states.pt"),
        ("0.2.0", "ep", "__0_0.distcp"),
    ],
)
def test_a_seal_that_lists_no_files_still_shows_damage(version, name, pattern, tmp_path):
    checkpoint = released.unpack(f"{version}/runs", tmp_path) / name / "checkpoint-2"
    assert Opener().checkpoint(checkpoint).damage() is None
    (file,) = checkpoint.glob(pattern)
    os.truncate(file, file.stat().st_size // 2)
    assert "cut short" in Opener().checkpoint(checkpoint).damage()
    file.unlink()
    assert "is missing" in Opener().checkpoint(checkpoint).damage()


@pytest.mark.parametrize("version", LAUNCHES)
def test_reports_open_whole(version, tmp_path):
    released.unpack(f"{version}/runs", tmp_path)
    for name in LAUNCHES[version]:
        assert labkit.read_report(tmp_path / name) == json.loads((tmp_path / name / "report.json").read_text())
