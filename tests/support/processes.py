"""Builds the package and runs scripts, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_python(script, *flags, **environment):
    """What it prints."""
    command = [sys.executable, *flags, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def built(how, folder):
    """The name of the file that a function of the build back end leaves in the folder."""
    pytest.importorskip("hatchling")
    return run_python(f"from hatchling import build; print(build.{how}({str(folder)!r}))")
