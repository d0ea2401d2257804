"""The default run leaves cases out, but no test."""

import subprocess
import sys

from tests.support.processes import ROOT

HAS_ONLY_EXTENDED_CASES = """
import pytest
pytestmark = pytest.mark.parametrize("case", [pytest.param(1, marks=pytest.mark.extended)])
def test_left_out(case): pass
"""


def test_collection_fails_if_a_function_has_no_default_case(tmp_path):
    (file := tmp_path / "test_it.py").write_text(HAS_ONLY_EXTENDED_CASES)
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.selection", "--collect-only", file]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode != 0 and "test_left_out[1]" in result.stderr
