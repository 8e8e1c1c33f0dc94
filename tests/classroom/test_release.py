"""How a release for students is written. tests/labs shows that it holds no answer."""

import re
import sys

from labkit.classroom import release
from tests.support import command
from tests.support.classroom import save


def test_a_release_has_its_make_target_and_no_dead_link(tmp_path):
    assert release.main([str(tmp_path), "00"]) == 0
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"labkit", "labs", "notebooks", "docs"}
    assert "labkit lab work" in command("make", "--dry-run", "lab", cwd=tmp_path).stdout
    for page in tmp_path.rglob("*.md"):
        assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w./-]+\.md)", page.read_text()))


def test_a_release_grows_and_shrinks_and_keeps_what_is_not_its_own(tmp_path, capsys):
    release.main([str(tmp_path), "0-2"])
    save(tmp_path / ".git/HEAD", b"mine")
    save(tmp_path / "README.md", b"our course")
    release.main([str(tmp_path), "01,03"])
    assert [path.name[:2] for path in sorted((tmp_path / "notebooks").iterdir())] == ["01", "03"]
    assert {path.parent.name[:2] for path in tmp_path.glob("labs/*/checks.py")} == {"01", "03"}
    assert (tmp_path / "README.md").read_text() == "our course" and (tmp_path / ".git/HEAD").exists()
    assert "Kept your edited README.md" in capsys.readouterr().out
    assert release.main([str(tmp_path / "docs")]) == 2 == release.main([str(tmp_path), "99"])


def test_a_release_has_hints_and_only_the_solutions_that_were_chosen(tmp_path):
    def ask(question):
        return command(sys.executable, "-c", f"import labkit; print(labkit.{question})", cwd=tmp_path).stdout

    release.main([str(tmp_path), "01-02"])
    assert "Hint 1 of 3" in ask("hint('global_mean')") and "no solutions for lab 01" in ask("solution('global_mean')")
    release.main([str(tmp_path), "01-02", "--solutions", "01"])
    assert "dist.all_reduce(totals)" in ask("solution('global_mean')")
    assert "no solutions for lab 02" in ask("solution('shard_indices')")
    assert release.main([str(tmp_path), "01", "--solutions", "02"]) == 2
