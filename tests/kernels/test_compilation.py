"""The kernels compile for an A100 and an H100 without either, to the instructions that we mean."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

WIDE_LOAD, WIDE_STORE = (re.compile(rf"{access}\.global\S*\.(v4\.b32|v2\.b64)") for access in ("ld", "st"))


@pytest.mark.parametrize("capability", [80, 90])
def test_the_binaries(capability):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)

    for name, binaries in report.items():
        for binary in binaries:
            assert f".target sm_{capability}" in binary["ptx"], name
            assert not re.search(r"\b(atom|red)\.", binary["ptx"]), f"{name} may give other bits on another run"
            assert binary["shared"] <= 48 * 1024, f"{name} needs more shared memory than every card has"
    for name in ("llama3", "gpt2", "options", "a chunk of gpt2", "softmax", "z-loss", "a teacher"):
        assert all(WIDE_LOAD.search(each["ptx"]) and WIDE_STORE.search(each["ptx"]) for each in report[name]), name
    assert all(WIDE_LOAD.search(each["ptx"]) for each in report["distillation"] + report["bert, shifted"][:1])
    assert len(report["new row counts"]) == 4  # one for each kernel that the case calls
