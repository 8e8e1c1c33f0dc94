import pytest

from tests.support.term import Course


@pytest.fixture
def course(tmp_path, cli, monkeypatch):
    return Course(tmp_path, cli).stand_in(monkeypatch)
