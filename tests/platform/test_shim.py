"""Thunder on a newer torch: each patch, and the start-up hook that applies them."""

import importlib
import sys
import tarfile
import zipfile

import pytest
import thunder
import torch
from packaging.version import Version
from thunder.core import jit_ext
from thunder.dynamo import splitter, thunderfx, utils
from torch.utils.checkpoint import checkpoint

import _thunder_lossfuse_shim as shim
from tests.support.helpers import Reversed
from tests.support.processes import built, run_python

TORCH = Version(torch.__version__).release[:2]


def test_named_tensor_methods_exist_only_while_thunder_loads():
    def present():
        return [hasattr(torch.Tensor, name) for name in shim.NAMED_TENSOR_METHODS]

    before = dict(vars(torch.Tensor))
    assert present() == [TORCH < (2, 13)] * 5
    with pytest.raises(KeyError), shim.named_tensor_methods():
        assert all(present()) and (vars(torch.Tensor) == before) == (TORCH < (2, 13))
        raise KeyError
    assert vars(torch.Tensor) == before


def test_apply_has_a_func_only_while_thunder_loads():
    before, of_subclass = vars(torch.autograd.Function)["apply"], Reversed.apply
    with shim.function_apply_with_a_func():
        assert torch.autograd.Function.apply.__func__ in jit_ext._general_jit_lookaside_map
        assert (vars(torch.autograd.Function)["apply"] is before) == (TORCH < (2, 14))
        assert Reversed.apply == of_subclass
    assert vars(torch.autograd.Function)["apply"] is before


kept_apply = Reversed.apply


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x.exp())
        ctx.factor = factor
        return x * factor, x + 1

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0] + second * ctx.factor, None


def assert_as_in_eager(compiled, fn):
    x = torch.tensor([[1.0, 2], [3, 4]], requires_grad=True)
    torch.testing.assert_close(*((y := each(x), torch.autograd.grad(y, x)) for each in (compiled, fn)))


@pytest.mark.parametrize("fn", [lambda x: Reversed.apply(x).sum(), lambda x: kept_apply(x).sum()], ids=["call", "kept"])
def test_jit_traces_a_custom_function_with_its_backward(fn):
    assert_as_in_eager(thunder.jit(fn), fn)
    assert hasattr(jit_ext.general_jit_lookaside, "__wrapped__") == (TORCH >= (2, 14))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: Reversed.apply(x).square().sum(),
        lambda x: torch.mul(*Pair.apply(x, 3.0)).sum(),
    ],
    ids=["one result", "two results"],
)
def test_thunderfx_keeps_a_custom_functions_results_whole(fn):
    assert_as_in_eager(compiled := thunderfx(fn), fn)
    lookaside = jit_ext._general_jit_lookaside_map[torch.ops.higher_order.autograd_function_apply]
    assert compiled.last_traces and (lookaside.__module__ == shim.__name__) == (TORCH >= (2, 11))


@pytest.mark.usefixtures("quick_inductor")
def test_a_custom_function_in_a_checkpoint():
    def fn(x):
        return checkpoint(lambda x: Reversed.apply(x).square(), x, use_reentrant=False).sum()

    assert_as_in_eager(thunderfx(fn), fn)
    assert (utils.is_graphmodule_supported_by_thunder.__module__ == shim.__name__) == (TORCH >= (2, 11))


def test_thunderfx_traces_each_part_of_a_split_graph():
    compiled, x = thunderfx(lambda x: (x * 2).sum()), torch.ones(2)
    assert compiled(x) == 4 and len(compiled.last_traces) == 1
    assert (splitter.split_module.__module__ == shim.__name__) == (TORCH >= (2, 12))


def test_patching_again_changes_nothing():
    before = jit_ext.general_jit_lookaside, splitter.split_module
    shim.import_thunder()
    assert (jit_ext.general_jit_lookaside, splitter.split_module) == before
    assert importlib.import_module("thunder") is thunder


@pytest.fixture(scope="module", params=["build_wheel", "build_editable"])
def site(request, tmp_path_factory):
    """A folder that holds what pip would install."""
    folder = tmp_path_factory.mktemp("site")
    zipfile.ZipFile(folder / built(request.param, folder)).extractall(folder)
    return str(folder)


def started_with(site, script, **environment):
    """Without the environment's own start-up files. The other packages are found all the same."""
    others = [path for path in sys.path if "site" in path]
    start = f"import os, site, sys\nsys.path[:] = sys.path[1:] + {others}\nbefore = set(sys.modules)\n"
    return run_python(f"{start}site.addsitedir({site!r})\n{script}", "-S", **{"PYTHONPATH": ""} | environment)


def test_the_hook_imports_nothing_until_thunder_loads(site):
    script = """
import encodings
assert {name for name in set(sys.modules) - before if "encodings" not in name and "locale" not in name} == set()
import json
assert "_thunder_lossfuse_shim" not in sys.modules
import importlib.util
assert importlib.util.find_spec("thunder").origin.endswith("__init__.py") and "torch" not in sys.modules
print(type(importlib.util.find_spec("thunder").loader).__module__)
"""
    assert started_with(site, script) == shim.__name__
    assert started_with(site, script, THUNDER_LOSSFUSE_HOOK="0") != shim.__name__


def test_a_program_that_imports_thunder_first(site):
    script = """
import thunder, torch
from thunder.dynamo import thunderfx
assert "thunder_lossfuse" not in sys.modules
print(thunder.jit(torch.exp)(torch.zeros(())).item(), thunderfx(lambda x: x + 2)(torch.zeros(())).item())
"""
    assert started_with(site, script) == "1.0 2.0"


@pytest.mark.parametrize("file", ["thunder.py", "thunder/__init__.py"])
def test_a_users_own_module_of_that_name(site, tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("SOUND = 'rumble'")
    script = f"sys.path.insert(0, {str(tmp_path)!r})\nimport thunder\nprint(thunder.SOUND, 'torch' in sys.modules)"
    assert started_with(site, script) == "rumble False"


def test_a_program_of_that_name_does_not_run_twice(tmp_path, monkeypatch):
    (tmp_path / "thunder.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "thunder")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "thunder.py"), raising=False)
    with pytest.raises(ImportError, match=r"belongs to another module, .*thunder\.py"):
        shim.import_thunder()


@pytest.mark.parametrize(
    ("version", "is_older"), [("2.11.0a0+git1234", False), ("2.10.1+cu128", True), ("3.0.0", False)]
)
def test_a_build_from_source_counts_as_its_release(monkeypatch, version, is_older):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert shim._torch_is_before(2, 11) == is_older


def test_a_source_distribution_holds_the_hook(tmp_path):
    with tarfile.open(tmp_path / built("build_sdist", tmp_path)) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"thunder_lossfuse_hook.pth", "_thunder_lossfuse_shim.py"} <= names
