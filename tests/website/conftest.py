import os
import shutil

import filelock
import pytest

from tests.support import ROOT, command


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """Built once for all of pytest's workers."""
    if not shutil.which("npm"):
        pytest.skip("needs npm")
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    folder = root / "served" / "a-course"
    with filelock.FileLock(root / "site.lock"):
        if not folder.exists():
            command("make", "site", f"SITE={folder}", cwd=ROOT)
    return folder
