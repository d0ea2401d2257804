"""Writes and reads the suites' figures in benchmarks/results."""

import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parent / "results"
Figures = dict[str, dict[str, Any]]  # of one workload, by contender
_PACKAGES = re.compile("torch|triton|lightning-thunder|nvfuser.*|liger.*|quack.*|cut-cross-entropy|transformers|trl")


def _read(suite: str) -> dict[str, Any]:
    path = FOLDER / f"{suite}.json"
    return json.loads(path.read_text()) if path.exists() else {"machine": None, "workloads": {}}


def store(suite: str, workload: str, figures: Figures) -> None:
    """The suite's other workloads stay only if they are of the same GPU and versions."""
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    packages = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    machine, earlier = {"gpu": torch.cuda.get_device_name(), "packages": packages}, _read(suite)
    workloads = (earlier["workloads"] if earlier["machine"] == machine else {}) | {workload: figures}
    (FOLDER / f"{suite}.json").write_text(json.dumps({"machine": machine, "workloads": workloads}, indent=1) + "\n")


def results(suite: str) -> dict[str, Figures]:
    return _read(suite)["workloads"]


def gpu(suite: str) -> str:
    return _read(suite)["machine"]["gpu"]


def machines() -> list[dict[str, Any]]:
    return [_read(path.stem)["machine"] for path in sorted(FOLDER.glob("*.json"))]
