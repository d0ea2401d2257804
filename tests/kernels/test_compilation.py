"""The kernels compile for an A100 and an H100 without either, to the instructions that we mean."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, run_python

WIDE_LOAD, WIDE_STORE = (re.compile(rf"{access}\.global\S*\.(v4\.b32|v2\.b64)") for access in ("ld", "st"))


def _report(script, *arguments):
    command = [sys.executable, "-m", f"tests.support.{script}", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_heads_binaries():
    report = _report("compile_head")
    assert not report.pop("new row counts")
    for name, binaries in report.items():
        for binary in binaries:
            assert set(re.findall(r"\b(?:atom|red)\.\S*?\.(add|max|min)", binary["ptx"])) <= {"max", "min"}, name
            assert binary["shared"] <= 113 * 1024, f"two programs of {name} do not fit a multiprocessor of an H100"
    products = [each for name in ("mean", "each token") for each in report[name] if each["name"] == "head_product"]
    assert len(products) == 4
    for each in products:
        assert "wgmma.mma_async.sync.aligned.m64n128k16" in each["ptx"] and "cp.async.bulk.tensor" in each["ptx"]
        assert each["stack"] == 0, "it spills registers"
    with_matrices = [each for each in report["mean"] if each["name"] not in ("head_product", "select_rows")]
    assert len(with_matrices) == 4 and all(WIDE_LOAD.search(each["ptx"]) for each in with_matrices)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_binaries(capability):
    report = _report("compile_kernels", str(capability))
    for name, binaries in report.items():
        assert binaries, f"{name} compiled nothing"
        for binary in binaries:
            assert f".target sm_{capability}" in binary["ptx"], name
            assert not re.search(r"\b(atom|red)\.", binary["ptx"]), f"{name} may give other bits on another run"
            assert binary["shared"] <= 48 * 1024, f"{name} needs more shared memory than every card has"
    for name in ("llama3", "gpt2", "options", "a chunk of gpt2", "a wide chunk", "softmax", "z-loss", "a teacher"):
        assert all(WIDE_LOAD.search(each["ptx"]) and WIDE_STORE.search(each["ptx"]) for each in report[name]), name
    assert all(WIDE_LOAD.search(each["ptx"]) for each in report["distillation"] + report["bert, shifted"][:1])
    assert len(report["new row counts"]) == 4  # one for each kernel that the case calls


def test_a_gpu_that_triton_cannot_compile_for_gets_torchs_operations():
    script = """
import contextlib, torch, triton, types
from triton.backends.compiler import GPUTarget
from thunder_lossfuse._kernels import why_unavailable
torch.cuda.get_device_capability, torch.cuda.device = lambda _: (9, 0), lambda _: contextlib.nullcontext()
for index, arch in enumerate((90, 990)):
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", arch, 32)))
    print(why_unavailable(torch.device("cuda", index)))
"""
    known, unknown = run_python(script, TRITON_INTERPRET="0").splitlines()
    assert known == "None" and re.match(r"Triton .* cannot compile for sm_990 \(ptxas", unknown)
