"""The README and the labs say what the kept reports say, and a rehearsal is never taken for a card."""

import json
import subprocess
import zipfile

import pytest

import labkit
from gpu_kit import gather
from labkit.verify import gpu_reports
from tests.support import ROOT


def keep(folder, name, date, checks, **changes):
    report = {"format_version": 1, "is_rehearsal": False, "date": date, "cards": 1, "versions": {"torch": "2.11.0"}}
    report |= {"hardware": {"gpus": [{"name": "A card"}]}, "parts": {"ladder": {"checks": checks}}}
    (folder / name).write_text(json.dumps(report | changes))


def test_the_readme_says_what_the_kept_reports_say():
    lines = (ROOT / "README.md").read_text().splitlines()
    assert set(gpu_reports.readme_rows()) <= set(lines)
    assert any(line.startswith("| any GPU") for line in lines) == (not gpu_reports.kept())


def test_the_newest_result_of_each_check_counts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_reports, "FOLDER", tmp_path)
    gpu_reports.show("ladder", speed_up="speed-up")
    assert gpu_reports.NOTHING_YET in capsys.readouterr().out

    passed, failed = ({"status": status, "figures": {"speed_up": 1.5}} for status in ("passed", "failed"))
    keep(tmp_path, "b.json", "2027-01-01", {"hf": failed, "loop": passed, "grouped": failed})
    keep(tmp_path, "a.json", "2027-02-01", {"hf": passed, "loop": {"status": "skipped"}})
    (row,) = gpu_reports.readme_rows()
    assert "1 x A card, torch 2.11.0" in row and "2 checks have passed, and **these have failed:** grouped |" in row
    gpu_reports.show("ladder", speed_up="speed-up")
    assert capsys.readouterr().out.count("1.50") == 3


@pytest.mark.parametrize(
    ("changes", "words"), [({"is_rehearsal": True}, "rehearsal"), ({"format_version": 99}, "newer")]
)
def test_a_report_that_cannot_be_quoted_is_refused(changes, words, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_reports, "FOLDER", tmp_path)
    keep(tmp_path, "a.json", "2027-01-01", {}, **changes)
    with pytest.raises(labkit.UserError, match=words):
        gpu_reports.kept()


def test_the_kit_keeps_two_of_bitsandbytes_libraries(tmp_path):
    names = [f"b/libbitsandbytes_{kind}.so" for kind in ("cpu", "cuda128", "cuda130")] + ["b/nn.py"]
    with zipfile.ZipFile(tmp_path / "b.whl", "w") as wheel:
        for name in names:
            wheel.writestr(name, name)
        wheel.writestr("b.dist-info/RECORD", "".join(f"{name},hash,1\n" for name in names))
    gather.drop_unused_libraries(tmp_path / "b.whl")
    with zipfile.ZipFile(tmp_path / "b.whl") as wheel:
        listed = [line.partition(",")[0] for line in wheel.read("b.dist-info/RECORD").decode().splitlines()]
        assert listed == wheel.namelist()[:-1] == [name for name in names if "128" not in name]


def test_the_kits_script_refuses_another_python(tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\nexec python3 -c "import sys; sys.version_info = (3, 10); $2"\n')
    (tmp_path / "python").chmod(0o755)
    done = subprocess.run(["env", f"PYTHON={tmp_path}/python", ROOT / "gpu_kit/run.sh"], capture_output=True, text=True)
    assert done.returncode == 1 and "Python 3.12" in done.stderr
