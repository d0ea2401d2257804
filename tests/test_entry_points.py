"""The demo, the notebook and the docs, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import tables

ROOT = Path(__file__).parent.parent


def test_the_demo():
    result = subprocess.run([sys.executable, "-m", "thunder_lossfuse"], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "The losses agree" in result.stdout
    assert re.search(r"cross_entropy +__main__.py:\d+ +1 +linear, view", result.stdout)


def test_the_notebook():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "notebooks" / "traces.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": ROOT}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "lossfuse_cross_entropy(" in printed and "lossfuse_kl_div(" in printed


def test_the_readme_example(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(compile(example, "example.py", "exec"), {"__name__": "example"})
    assert re.search(r"cross_entropy +example.py:\d+ +1 +linear, slice", capsys.readouterr().out)


def test_the_functional_example():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "functional.md").read_text(), re.DOTALL)
    names = {}
    exec("".join(examples), names)
    assert names["hidden"].grad[:, :-1].any() and not names["hidden"].grad[:, -1].any()
    assert names["loss"].dtype == torch.float32 and "Eager" in names["loss"].grad_fn.name()
    assert names["logits"].grad[:, :-1].any() and not names["logits"].grad[:, -1].any()


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_match_the_stored_results(page):
    text = page.read_text()
    assert "<!-- table:" in text and tables.refreshed(text) == text, "run `make tables`"
