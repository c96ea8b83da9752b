import pytest

from mlindex import build_index
from mlindex.cli import main


def test_gc_prints_what_it_removes(tmp_path, capsys):
    for number in range(2):
        build_index([{"n": number}], tmp_path, overwrite=True)
    assert main(["gc", str(tmp_path)]) == 0
    assert capsys.readouterr() == ("", "Removed 0 files (0 B), keeping versions 1 to 2.\n")
    assert main(["gc", str(tmp_path), "--keep-days", "0", "--dry-run"]) == 0
    planned, message = capsys.readouterr()
    assert message.startswith("Would remove 4 files")  # A leaf, a branch, inputs and statistics.
    assert all((tmp_path / path).exists() for path in planned.split())
    assert main(["gc", str(tmp_path), "--keep-days", "0"]) == 0
    assert capsys.readouterr().out == planned
    assert not any((tmp_path / path).exists() for path in planned.split())


@pytest.mark.parametrize("days", ["-1", "nan", "soon"])
def test_bad_days_are_a_usage_error(tmp_path, days):
    with pytest.raises(SystemExit, match="2"):
        main(["gc", str(tmp_path), "--keep-days", days])
