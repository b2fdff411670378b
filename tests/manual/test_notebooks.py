"""The manual's links and install commands, the launcher scripts and the notebooks."""

import re
import subprocess
import tomllib
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
# By notebook, the patterns that its printed text must match.
EXPECTED_OUTPUTS = {
    "5-your-own-method": [
        r"Model & Macro F1, \\% & AUROC",
        r"Contrastive, fine-tuned & (\\textbf\{)?(9\d|100)\..*& \S*\d\S* & \S+ \\\\\n",
    ]
}


def find_readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_ci_runs_readme_test_command():
    (command,) = [
        line for block in find_readme_blocks("sh") for line in block.splitlines() if "pytest" in line
    ]
    assert command in (ROOT / ".ci" / "run").read_text()


def test_ci_runs_documented_monitor_only_install():
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    commands = re.findall(r"^(?:python3 -m venv plant|plant/bin/pip).*", manual, re.MULTILINE)
    assert len(commands) == 4
    assert [
        command for command in commands if command not in (ROOT / ".ci" / "monitor-only").read_text()
    ] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(project["dependency-groups"]["monitor"]) < set(project["project"]["dependencies"])


def test_manual_links_resolve():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert len(links) > 10
    assert [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("script", ["train.sh", "search.sh", "train.slurm"])
def test_launchers_parse(script):
    assert subprocess.run(["bash", "-n", ROOT / "scripts" / script]).returncode == 0


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_produce_figures(path, monkeypatch):
    monkeypatch.setenv("WCNN_SMALL", "1")
    notebook = NotebookClient(nbformat.read(path, 4), timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
    text = "".join(output.get("text", "") for output in outputs)
    for pattern in EXPECTED_OUTPUTS.get(path.stem, []):
        assert re.search(pattern, text)
