from mlindex.cli import main
from tests.commands import mlindex
from tests.indexes import write_index


def test_a_whole_index_exits_with_0(tmp_path, capsys):
    write_index(tmp_path, {"a": 1234}, run_rows=512)
    assert main(["verify", str(tmp_path), "--index-version", "1"]) == 0
    assert "Version 1 is whole: 1,234 records in 3 files" in capsys.readouterr().out


def test_each_bad_file_gets_a_line_and_the_status_is_1(tmp_path, capsys):
    write_index(tmp_path, {"a": 24}, leaf_blocks=1)
    first, second, _ = sorted((tmp_path / "leaves").iterdir())
    first.unlink()
    second.write_bytes(b"")
    assert main(["verify", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    missing, cut = out.splitlines()
    assert missing == f"{first} does not exist."
    assert cut.startswith(f"{second} is cut short")
    assert "2 of the 5 files of version 1" in err


def test_a_missing_index_is_an_error(tmp_path, capsys):
    assert main(["verify", str(tmp_path)]) == 1
    assert "There is no index at" in capsys.readouterr().err


def test_media_is_checked_when_asked_for(tmp_path):
    (tmp_path / "list.csv").write_text("path\na.png\nb.png\n")
    (tmp_path / "a.png").touch()
    assert mlindex("build", tmp_path / "list.csv", "-o", tmp_path / "i").status == 0
    command = ("verify", tmp_path / "i", "--prefix", f"path={tmp_path}/")
    assert mlindex(*command).status == 2
    failed = mlindex(*command, "--media")
    assert (failed.status, failed.out.splitlines()[1]) == (1, f"{tmp_path}/b.png does not exist.")
    (tmp_path / "b.png").touch()
    assert "1 path of 1 record" in mlindex(*command, "--media", "--sample", "1").out
