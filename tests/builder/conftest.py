import pytest

from mlindex.builder import tasks


@pytest.fixture
def out(tmp_path):
    return tmp_path / "index"


@pytest.fixture
def small_tasks(monkeypatch):
    """Makes a few thousand records as much work to divide as many gigabytes."""
    monkeypatch.setattr(tasks, "TASK_BYTES", 8_000)
