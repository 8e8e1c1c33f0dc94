"""What each release gave its users still works: their notebooks, checkpoints, reports, grading folders and programs."""

import ast
import json
import os
import re

import nbformat
import pytest

import labkit
from labkit import formats
from labkit.classroom import reading
from labkit.finetune.training import checkpoints
from tests import released
from tests.support import command, warm_server
from tests.support.classroom import table
from tests.support.launching import same_curve

NOTEBOOKS = released.read("0.1.0/notebooks")
LAUNCHES = {version: json.loads(released.read(f"{version}/runs")["launches.json"]) for version in ("0.1.0", "0.2.0")}
RUNS = [(version, name) for version, launches in LAUNCHES.items() for name in launches]


def differences(then, now, path=""):
    """Where `now` lacks or has changed something of `then`. A key that has been added since is no break."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [found for key in then for found in differences(then[key], now.get(key, "absent"), f"{path}.{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [
            found for i, pair in enumerate(zip(then, now, strict=True)) for found in differences(*pair, f"{path}[{i}]")
        ]
    return [] if then == now else [f"{path} was {then!r}, and is {now!r}"]


def test_the_comparison_sees_a_lost_key_and_a_changed_value():
    assert len(differences({"a": [{"b": 1}], "c": None, "d": 2}, {"a": [{"b": 2}], "d": 2, "new": 0})) == 2


def was_wrong(options):
    """The kinds of plan whose figures have been corrected since."""
    return (
        options["strategy"] == "fsdp1"  # it counted the logits for what frozen layers keep
        or options["ep_size"] > 1  # DDP's buckets, TRL's loss, and too wide an all-reduce
        or (options["strategy"] == "zero3" and not options["reshard"])  # FSDP's setting reached ZeRO-3
    )


def differences_of_plan(then, now):
    """Moments and notes have been added. Where the figures were wrong, or left out loading, only the keys must stay."""
    if was_wrong(then["options"]) or now["peak_moment"] == "load the model":
        return sorted(then.keys() - now.keys()) + differences(then["options"], now["options"])

    def by_name(plan):
        moments = {moment["name"]: moment["bytes"] for moment in plan["moments"]}
        on_memory = re.search(r"[\d,.]+ GB with headroom|$", plan.get("verdict", ""))[0]  # its advice is worded anew
        return plan | {"moments": moments, "notes": dict.fromkeys(plan["notes"]), "verdict": on_memory}

    return differences(by_name(then), by_name(now))


def test_plans_keep_their_keys_and_values(cli):
    plans = json.loads(released.read("0.1.0/plans")["plans.json"])
    assert len(plans) == 400
    for words, then in plans.items():
        everything = ["--all"] if "--fit" in words else []
        now = json.loads(cli(*words.split(), *everything, "--json")[1])
        assert then.keys() <= now.keys() or not now["plans"], words
        today = {plan["command"]: plan for plan in now.get("plans", [now])}
        for plan in then.get("plans", [then]):
            if plan["command"] in today:
                assert differences_of_plan(plan, today[plan["command"]]) == [], words
            else:  # --fit no longer lists what cannot run, or does not fit after all
                again = labkit.plan(plan["model"], **plan["options"])
                assert everything and not again.is_approved, words


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_every_name_that_a_notebook_takes_from_labkit_exists(name):
    """Also those in branches that only a GPU takes."""
    cells = [cell.source for cell in reading.parse(NOTEBOOKS[name], name).cells if cell.cell_type == "code"]
    nodes = list(ast.walk(ast.parse("\n".join(source for source in cells if not source.startswith("%%")))))
    imported = {"labkit": labkit}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("labkit"):
            exec(ast.unparse(node), {}, imported)
    reassigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported.keys() - reassigned:
            assert hasattr(imported[node.value.id], node.attr), ast.unparse(node)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_solved_notebook_runs(name, tmp_path):
    """The grader judges its answers, below. Here only the checks that a later cell waits for are run."""
    notebook = reading.parse(NOTEBOOKS[name], name)
    waiting = " ".join(re.findall(r"if .*labkit\.passed.*", "\n".join(cell.source for cell in notebook.cells)))
    for cell in notebook.cells:
        if (check := reading.CHECK.fullmatch(cell.source.strip())) and f'"{check[1]}"' not in waiting:
            cell.source = ""
    nbformat.write(notebook, tmp_path / name)
    done = command("labkit", "run", tmp_path / name, "--out", tmp_path / "out", "--json", env=warm_server()[1])
    (outcome,) = json.loads(done.stdout)["notebooks"]
    assert outcome["ok"] and not outcome["checks_not_attempted"]
    assert "Come back to it" not in (tmp_path / "out" / name).read_text()


@pytest.mark.slow
def test_the_solved_notebooks_get_full_marks(tmp_path):
    released.unpack("0.1.0/notebooks", tmp_path / "in" / "ana")
    rows = json.loads(command("labkit", "grade", tmp_path / "in", "--json").stdout)["rows"]
    assert [row["lab"] for row in rows] == [name[:2] for name in NOTEBOOKS]
    assert [case for row in rows for found in row["exercises"] for case in found["cases"] if not case["passed"]] == []
    assert sum(len(row["exercises"]) for row in rows) == 59  # those that they had, and none that came later
    assert all(row["flags"] == ["edition-0.1.0"] for row in rows)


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
    now = resume(tmp_path, name, f"{name}/checkpoint-2", "resumed")
    same_curve(now, then)
    assert now["resumed_from"] == f"{name}/checkpoint-2"

    of_this_process = ["losses", "grad_norms", "tokens_per_second", "step_ms", "median_step_ms", "last_step_ms"]
    of_this_process += ["ranks", "sample", "resumed_from", "checkpoints", "versions", "hardware", "collective_bytes"]
    assert then.keys() <= now.keys() and then["ranks"][0].keys() <= now["ranks"][0].keys()
    if "packed" in name or then["strategy"] == "ep":  # their plans left out the mask, and counted DDP's buckets
        assert then.pop("plan").keys() <= now["plan"].keys()
    if then.get("speed"):
        del then["speed"]["measured_tokens_per_second"]
    if name == "qlora":  # FSDP2 now holds the same codes as bytes
        then["quantization"]["storage"] = then["options"]["quant_storage"] = "uint8"
    then["options"].update(resume=f"{name}/checkpoint-2", output_dir="resumed")
    assert differences({key: then[key] for key in then.keys() - of_this_process}, now) == []

    seal = json.loads((tmp_path / "resumed/checkpoint-4/labkit.json").read_text())
    assert seal["format_version"] == formats.CHECKPOINT
    if "packed" in name:  # the new checkpoint must remember how the old run packed its rows
        same_curve(resume(tmp_path, name, "resumed/checkpoint-4", "again"), then)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_finished_run_is_still_finished_and_can_be_merged(version, name, tmp_path, monkeypatch, cli):
    released.unpack(f"{version}/runs", tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / name / "final").mkdir(exist_ok=True)  # the archive leaves it out
    launch = LAUNCHES[version][name]
    words = [warm_server()[0] / "accelerate", "launch", "--config_file", launch["config"], "-m", launch["trainer"]]
    assert "finished already" in command(*words, *launch["options"], "--resume", "--output-dir", name).stdout
    assert cli("merge", f"{name}/checkpoint-2", "--out", "merged")[0] == 0


@pytest.mark.slow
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
    assert checkpoints.damage(checkpoint) is None
    (file,) = checkpoint.glob(pattern)
    os.truncate(file, file.stat().st_size // 2)
    assert "cut short" in checkpoints.damage(checkpoint)
    file.unlink()
    assert "is missing" in checkpoints.damage(checkpoint)


@pytest.mark.parametrize("version", LAUNCHES)
def test_reports_open_whole(version, tmp_path):
    released.unpack(f"{version}/runs", tmp_path)
    for name in LAUNCHES[version]:
        assert labkit.read_report(tmp_path / name) == json.loads((tmp_path / name / "report.json").read_text())


@pytest.mark.slow
def test_a_grading_folder_goes_on_with_its_seed_and_its_grades(tmp_path):
    released.unpack("0.1.0/grades", tmp_path)
    then, seed = table(tmp_path / "grades/gradebook.csv"), (tmp_path / "grades/records/settings.json").read_text()
    (tmp_path / "grades/files.csv").write_text("my notes")
    report = json.loads(command("labkit", "grade", "class", "--out", "grades", "--json", cwd=tmp_path).stdout)
    assert report["seed"] == json.loads(seed)["seed"]
    now = table(tmp_path / "grades/gradebook.csv")
    for row in now:  # the one thing that has been added
        row["flags"] = row["flags"].replace("edition-0.1.0", "").strip()
    assert differences(then, now) == []
    assert [path.name for path in (tmp_path / "grades").rglob("*.edited-*")] == ["files.edited-1.csv"]
