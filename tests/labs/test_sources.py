"""Building a notebook from a lab's folder."""

import pytest

from labkit import UserError, labs
from labkit.classroom import build


@pytest.mark.parametrize(
    "cells",
    [
        "# %%\ndef f():\n    ### BEGIN SOLUTION\n    pass\n    ### END SOLUTION\n",
        '# %% nbgrader={"solution": true, "grade_id": "f"}\ndef f():\n    ### BEGIN SOLUTION\n    pass\n',
        '# %% nbgrader={"solution": true, "grade_id": "f"}\n### BEGIN SOLUTION\nf = 1\n### END SOLUTION\n',
        "# %% [markdown]\n# ### BEGIN SOLUTION\n# Because.\n# ### END SOLUTION\n",
        "# %% [markdown]\n# ![A picture](figures/absent.png)\n",
    ],
    ids=["no metadata", "no end marker", "no check", "a model answer with no metadata", "no such drawing"],
)
def test_a_source_that_would_leak_or_skip_an_answer_is_refused(cells, tmp_path):
    lab = labs.Lab(tmp_path / "99_x")
    lab.folder.mkdir()
    lab.source.write_text(cells)
    with pytest.raises(UserError):
        build.solved(lab)


def test_no_notebook_lacks_a_lab():
    assert sorted(labs.NOTEBOOKS.glob("*.ipynb")) == [lab.notebook for lab in labs.everything().values()]
