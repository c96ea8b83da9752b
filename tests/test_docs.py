"""The docs' examples run, and their links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlindex import build_index
from tests.integrations.launching import output_of

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(python|bash)\n(.*?)^```$", re.M | re.S)


def examples(page):
    return [(kind, code) for skip, kind, code in BLOCK.findall(page.read_text()) if not skip]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)  # A comment is no heading.
    headings = re.findall(r"^#+ (.*)$", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("ignore")  # Examples may show warnings, and fork with threads about.
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "README.md"))
        for page in filter(examples, PAGES)
    ],
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {"__name__": "example"}
    for kind, code in examples(page):
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)


@pytest.mark.frameworks
def test_the_validation_loop_gives_one_loss_on_any_number_of_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [{"width": 10 * n, "height": n**2, "split": "val"} for n in range(13)]
    build_index([*records, {**records[0], "split": "train"}], "index")
    blocks = [code for kind, code in examples(ROOT / "docs/training.md") if kind == "python"]
    definitions = [code.rpartition("\n\n\n")[0] for code in blocks if "\ndef " in code]
    main = "dist.init_process_group('gloo')\nprint(f'loss {validate(torch.zeros_like)};')"
    Path("validate.py").write_text("\n".join([*definitions, main, "dist.destroy_process_group()"]))

    losses = re.findall(r"loss (.*?);", output_of("validate.py", processes=3))
    expected = sum((record["height"] / 1000) ** 2 for record in records) / len(records)
    assert [float(loss) for loss in losses] == pytest.approx([expected] * 3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_files_that_the_pages_cite_exist():
    cited = {path for page in PAGES for path in re.findall(r"\w+/[\w/]+\.py\b", page.read_text())}
    assert cited
    folders = (ROOT, ROOT / "mlindex")
    assert [path for path in sorted(cited) if not any((f / path).exists() for f in folders)] == []


def test_the_pages_that_the_code_cites_exist():
    files = [file for name in ("mlindex", "examples") for file in (ROOT / name).rglob("*.py")]
    cited = {page for file in files for page in re.findall(r"docs/\w+\.md", file.read_text())}
    assert cited
    assert [page for page in sorted(cited) if not (ROOT / page).exists()] == []
