"""What the wheel holds, and what a user is told when a dependency is missing, broken or of another version."""

import importlib
import os
import re
import sys
import zipfile
from importlib import metadata

import pytest
import thunder
import torch
import torch.nn.functional as F
from packaging.metadata import Metadata
from packaging.requirements import Requirement

import _thunder_lossfuse_shim
from tests.support.helpers import extended
from tests.support.processes import ROOT, built, run_python
from thunder_lossfuse import _kernels, _thunder, explain, functional, lossfuse_ex
from thunder_lossfuse._platform import versions
from thunder_lossfuse._thunder import nvfuser

DEFAULTS = thunder.get_default_executors()


def test_the_wheel(tmp_path):
    wheel = zipfile.ZipFile(tmp_path / built("build_wheel", tmp_path))
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("thunder_lossfuse/**/*.py")}
    others = {"thunder_lossfuse/py.typed", "_thunder_lossfuse_shim.py", "thunder_lossfuse_hook.pth"}
    assert {name for name in wheel.namelist() if "dist-info" not in name} == sources | others
    assert any(name.endswith("licenses/LICENSE") for name in wheel.namelist())

    (text,) = (wheel.read(name) for name in wheel.namelist() if name.endswith("METADATA"))
    needs = {each.name: each.specifier for each in Metadata.from_email(text).requires_dist if not each.marker}
    assert [*needs["torch"].filter(f"2.{minor}" for minor in range(20))] == [*versions.TORCH]
    assert str(needs["lightning-thunder"]) == f"=={versions.THUNDER}"


def test_the_triton_that_torch_brings():
    (needed,) = (each for each in map(Requirement, metadata.requires("torch")) if each.name == "triton")
    assert {versions.series(each.version) for each in needed.specifier} == {
        versions.TORCH[versions.series(torch.__version__)]
    }


def load_thunder():
    """Returns the error, if there is one."""
    try:
        importlib.reload(_thunder)
    except ImportError as error:
        return error


def load_again(monkeypatch, torch_version="2.11.0+cu130", **others):
    installed = {"lightning-thunder": versions.THUNDER, "triton": "3.6.0"} | others
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", torch_version)
        patch.setattr(versions, "installed", installed.get)
        return load_thunder()


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        (
            {"torch_version": "2.17.1"},
            r"2.17.1 is not supported, only 2.10 to 2.16.*pip install 'torch==2.16.\*'",
        ),
        ({"torch_version": "2.1.0"}, "torch 2.1.0 is not supported"),
        ({"lightning-thunder": "0.2.6"}, "0.2.6 is not supported.*pip install lightning-thunder==0.2.7"),
        ({"triton": "3.5.1"}, r"Triton 3.5.1 is not supported.*pip install 'triton==3.6.\*'"),
    ],
)
def test_another_version_warns_or_explains_the_failed_import(monkeypatch, installed, message):
    with pytest.warns(UserWarning, match=f"thunder_lossfuse: .*{message}"):
        assert load_again(monkeypatch, **installed) is None
    monkeypatch.setitem(sys.modules, "thunder_lossfuse._thunder.internals", None)
    assert re.search(f"(?s)Thunder does not load.*{message}", str(load_again(monkeypatch, **installed)))


@pytest.mark.filterwarnings("error")
def test_supported_versions_say_nothing(monkeypatch):
    for torch_series, triton_series in versions.TORCH.items():
        assert load_again(monkeypatch, f"{torch_series}.1+cu130", triton=f"{triton_series}.0") is None
    assert load_again(monkeypatch, "2.10.0", triton=None) is None


def test_an_nvfuser_that_takes_thunder_down(monkeypatch):
    failing = compile("raise OSError('libnvrtc.so.13')", "site-packages/nvfuser_direct/__init__.py", "exec")
    monkeypatch.setattr(_thunder_lossfuse_shim, "import_thunder", lambda: exec(failing))
    assert re.search(r"(?s)libnvrtc.*nvFuser is broken. Uninstall", str(load_thunder()))


@pytest.mark.parametrize("hook", ["1", extended("0")])
def test_thunder_is_loaded_only_when_the_program_imports_it(hook):
    script = """
import sys, torch, torch.nn.functional as F, thunder_lossfuse
assert not {"thunder", "torch._dynamo"} & sys.modules.keys()
h, w, y = torch.randn(4, 3), torch.randn(5, 3), torch.tensor([1, -100, 0, 4])
fused = lambda h, w, y: thunder_lossfuse.functional.linear_cross_entropy(h, w, y)
plain = lambda h, w, y: F.cross_entropy(h @ w.T, y)
torch.testing.assert_close(torch.compile(fused, backend="eager", fullgraph=True)(h, w, y), plain(h, w, y))
thunder_lossfuse.defer_logits, thunder_lossfuse.explain, thunder_lossfuse.patch_trl
assert "thunder" not in sys.modules

import thunder
for compiled in (thunder.jit(plain, executors=["lossfuse"]), thunder.jit(fused)):
    torch.testing.assert_close(compiled(h, w, y), plain(h, w, y))
    assert "linear" in thunder_lossfuse.explain(compiled)
"""
    run_python(script, THUNDER_LOSSFUSE_HOOK=hook)


def test_the_name_works_if_thunder_comes_first():
    assert "LossFuseExecutor" in run_python("import thunder, thunder_lossfuse; print(thunder.get_executor('lossfuse'))")


def test_without_thunder(tmp_path):
    (tmp_path / "thunder.py").write_text("raise AttributeError('a name that torch has removed')")
    script = """
import pytest, torch, torch.nn.functional as F
import thunder_lossfuse
from thunder_lossfuse import functional

h, w, y = torch.randn(4, 3, requires_grad=True), torch.randn(5, 3), torch.tensor([1, -100, 0, 4])
losses = functional.linear_cross_entropy(h, w, y), functional.cross_entropy(h @ w.T, y), F.cross_entropy(h @ w.T, y)
*ours, eager = ((loss, torch.autograd.grad(loss, h)) for loss in losses)
torch.testing.assert_close(ours, [eager, eager])
assert functional.linear_kl_div(h, w, h, w).abs() < 1e-6
head = torch.nn.Linear(3, 5)
F.cross_entropy(thunder_lossfuse.defer_logits(head, head=head)(h), y)
assert "linear" in thunder_lossfuse.explain(head)
assert "gain" in thunder_lossfuse.compare(head, lambda: F.cross_entropy(head(h), y))
for name in ("LossFuseExecutor", "LossFusePlugin", "lossfuse_ex", "loss_only"):
    with pytest.raises(ImportError, match="(?s)Thunder does not load.*torch has removed.*functional works without"):
        exec(f"from thunder_lossfuse import {name}")
assert not hasattr(thunder_lossfuse, "no_such_name")
"""
    run_python(script, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))


@pytest.fixture
def broken_nvfuser(monkeypatch, tmp_path):
    """As pip leaves it when torch is upgraded."""
    (tmp_path / "nvfuser_direct.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    (folder := tmp_path / "nvfuser_cu128_torch210-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: nvfuser-cu128-torch210\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvfuser_direct", raising=False)
    monkeypatch.setattr(nvfuser, "get_executor", lambda name: None)
    monkeypatch.setattr(nvfuser, "why_broken", nvfuser.why_broken.__wrapped__)


BROKEN = "undefined symbol.*built for torch 2.10 with CUDA 12.8, and this is.*pip uninstall nvfuser-cu128-torch210"


def test_the_reason_for_no_nvfuser(broken_nvfuser, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        assert nvfuser.why_unavailable() == "nvFuser needs a GPU"
        patch.setattr(torch.cuda, "is_available", lambda: True)
        assert re.search(BROKEN, nvfuser.why_unavailable())
        patch.setattr(nvfuser, "_installed_build", lambda: None)
        assert re.search(r"not installed.*\[nvfuser-cu128\]", nvfuser.why_unavailable())


def _assert_warns_and_is_right(fn, message):
    x, y = torch.randn(4, 5, device="cuda"), torch.tensor([1, -100, 0, 4], device="cuda")
    with pytest.warns(UserWarning, match=f"thunder_lossfuse: .*{message}"):
        torch.testing.assert_close(fn(x, y, label_smoothing=0.2), F.cross_entropy(x, y, label_smoothing=0.2))


@pytest.mark.gpu
def test_a_broken_nvfuser_warns(broken_nvfuser):
    compiled = thunder.jit(F.cross_entropy, executors=[lossfuse_ex])
    _assert_warns_and_is_right(compiled, BROKEN)
    assert re.search(f"Triton +nvFuser does not import.*{BROKEN}", explain(compiled))


@pytest.mark.gpu
@pytest.mark.nvfuser
def test_a_gpu_without_triton_warns(monkeypatch):
    monkeypatch.setattr(_kernels, "why_unavailable", lambda device: "Triton is not installed")
    compiled = thunder.jit(F.cross_entropy, executors=[lossfuse_ex, *DEFAULTS])
    for fn in (compiled, functional.cross_entropy):
        _assert_warns_and_is_right(fn, "Triton is not installed")
    assert re.search("nvFuser +Triton is not installed", explain(compiled))


def test_without_triton():
    script = """
import sys
sys.modules["triton.compiler"] = sys.modules["triton"] = None
from thunder_lossfuse import LossFuseExecutor, functional, lossfuse_ex
import pytest, thunder, torch, torch.nn.functional as F

x, y = torch.randn(2, 3), torch.tensor([1, -100])
for fn in (thunder.jit(F.cross_entropy, executors=[lossfuse_ex]), functional.cross_entropy):
    torch.testing.assert_close(fn(x, y, label_smoothing=0.3), F.cross_entropy(x, y, label_smoothing=0.3))
with pytest.raises(ImportError, match="Triton is not installed.*pip install 'triton==3"):
    LossFuseExecutor("triton")
"""
    run_python(script)
