"""The demo, the notebooks and the docs, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

from benchmarks import plots, tables
from tests.support.deferred import NanoGpt, is_fused, tokens
from tests.support.heads import head_inputs
from tests.support.helpers import check
from thunder_lossfuse._recognition.records import RULES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_demo():
    result = subprocess.run([sys.executable, "-m", "thunder_lossfuse"], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "The losses agree" in result.stdout
    assert re.search(r"cross_entropy +_demo.py:\d+ +1 +linear, view", result.stdout)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("traces", r"(?s)lossfuse_cross_entropy\(.*lossfuse_kl_div\(.*class vector, replaced entries"),
        ("nvfuser_and_torch_compile", r"(?s)stock Thunder +2.00.*nvFuser +0.00.*nvFuser: \['exp', 'iota', 'where'\]"),
        pytest.param("fine_tuning", r"(?s)cross_entropy .* linear, .*The curves agree", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_a_notebook(name, expected, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert re.search(expected, printed), printed


def snippets(page):
    return "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def run_snippets(page, **given):
    names = {"__name__": "example", **given}
    exec(compile(snippets(page), "example.py", "exec"), names)
    return names


def test_each_page_with_snippets_has_a_test_below():
    assert {page.stem for page in PAGES if snippets(page)} == {
        "README",
        "api",
        "architecture",
        "deferred",
        "fp8",
        "linear",
        "softmaxes",
        "huggingface",
        "distributed",
    }


@pytest.mark.parametrize("program", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda path: path.stem)
def test_the_last_releases_programs_still_run(program, tmp_path):
    """One that a page still shows runs in that page's test."""
    if not any(program.read_text() in snippets(page) for page in PAGES):
        (script := tmp_path / "script.py").write_text(program.read_text())
        result = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stderr


def test_the_readme():
    class Model(NanoGpt):
        def forward(self, batch):
            return super().forward(batch, batch)[1]

    names = run_snippets("README.md", model=Model())
    for ours in (names["compiled"], names["model"]):
        ours(tokens()).backward()
        assert is_fused(ours)


def test_the_page_on_the_head(capsys):
    run_snippets("docs/linear.md")
    assert re.search(r"(?s)cross_entropy +example.py:\d+ +1 +linear.*32 × 64 × 32000", capsys.readouterr().out)


def test_the_page_on_other_softmaxes(capsys):
    run_snippets("docs/softmaxes.md")
    assert "linear, class vector, replaced entries" in capsys.readouterr().out


def test_the_deferred_page(capsys):
    names = run_snippets("docs/deferred.md")
    assert re.findall(r"(\w+) +example.py:\d+ +1 +linear", capsys.readouterr().out) == [
        "cross_entropy",
        "logsumexp",
        "argmax",
    ]
    assert names["model"][1].weight.grad.any()


def test_the_page_on_8_bits(capsys):
    run_snippets("docs/fp8.md")
    assert "default precision, as 8 bits need a GPU" in capsys.readouterr().out


def test_the_architecture_page(monkeypatch):
    def program(hidden, weight, bias, labels):
        logits = torch.nn.functional.linear(hidden, weight, bias).reshape_as(labels.view(4, 6, 1).expand(4, 6, 43))
        return logits.softmax(-1).sqrt().sum(-1)

    check(program, *head_inputs(), uses="softmax")
    for name in ("reshape_as", "sqrt"):
        monkeypatch.setitem(RULES, name, [])
    run_snippets("docs/architecture.md")
    check(program, *head_inputs(), uses="linear_readout", scale=1.0)


def test_the_api_page(capsys):
    names = run_snippets("docs/api.md")
    printed = capsys.readouterr().out
    assert len(re.findall(r"log_softmax .* 1 +- +(?:torch|Triton)", printed)) == 3 and "peak memory" in printed
    assert names["hidden"].grad[:, :-1].any() and not names["hidden"].grad[:, -1].any()
    assert names["loss"].dtype == torch.float32 and "Eager" in names["loss"].grad_fn.name()
    assert names["logits"].grad[:, :-1].any() and not names["logits"].grad[:, -1].any()


@pytest.mark.usefixtures("quick_inductor")
def test_the_hugging_face_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)
    names = run_snippets("docs/huggingface.md")
    assert len(re.findall(r"cross_entropy .* linear, ", capsys.readouterr().out)) == 2
    batch = names["tokens"].to(names["model"].device)
    assert names["model"].eval()(batch, labels=batch).loss < 10.6  # it starts at log(50257) = 10.82


def test_the_distributed_page(tmp_path):
    # On a busy machine, gloo's threads may still free the last gather while Python shuts down, which aborts it.
    without_shutdown = "import os, sys\nsys.stdout.flush()\nos._exit(0)\n"
    (script := tmp_path / "script.py").write_text(snippets("docs/distributed.md") + without_shutdown)
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, *launcher, script]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"cross_entropy +script.py:\d+ +1 +linear", result.stdout)) == 2
    torch.manual_seed(0)
    hidden, labels, head = torch.randn(8, 64), torch.randint(1000, (8,)), torch.nn.Linear(64, 1000)
    expected = torch.nn.functional.cross_entropy(head(hidden), labels).item()
    assert [float(each) for each in re.findall(r"\d\.\d{4}(?!\d* MiB)", result.stdout)] == pytest.approx(
        [expected] * 6, abs=1e-4
    )


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_match_the_stored_results(page):
    text = page.read_text()
    assert "<!-- table:" in text and tables.refreshed(text) == text, "run `make figures`"


@pytest.mark.parametrize("name", plots.PLOTS)
def test_a_plot_draws_each_of_its_contenders(name):
    panel = plots.PLOTS[name]().axes[0]
    drawn = [len(line.get_xdata()) for line in panel.lines] or [bar.get_width() for bar in panel.patches]
    assert len(drawn) >= 5 and all(drawn)
    assert f"plots/{name}.png)" in "".join(page.read_text() for page in tables.PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
