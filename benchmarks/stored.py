"""Reads the suites' results in benchmarks/results, and formats them."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

FOLDER = Path(__file__).parent / "results"
Results = dict[tuple[str, str], dict[str, Any]]  # by workload and contender


def results(suite: str) -> Results:
    found: Results = {}
    path = FOLDER / f"{suite}.json"
    for each in json.loads(path.read_text())["benchmarks"] if path.exists() else ():
        group, figures = each["group"], each["extra_info"]
        if "contender" in figures:
            found[group, figures["contender"]] = figures | {"wall_ms": 1000 * each["stats"]["median"]}
        found |= {(group, name): its_figures for name, its_figures in figures.get("contenders", {}).items()}
        for contender, time in figures.get("host_ms", {}).items():
            found[group, contender]["host_ms"] = time
    return found


def _machines() -> dict[str, dict[str, Any]]:
    return {path.stem: json.loads(path.read_text())["machine_info"] for path in sorted(FOLDER.glob("*.json"))}


def gpu(suite: str) -> str:
    return _machines()[suite]["gpu"]


def machine() -> str:
    """Each GPU with its suites, and every version that a suite has used."""
    machines, suites = _machines(), defaultdict(list)
    for suite, each in machines.items():
        suites[each["gpu"]].append(f"`{suite}`")
    versions = {f"{name} {version}" for each in machines.values() for name, version in each["packages"].items()}
    gpus = table([[name, ", ".join(own)] for name, own in sorted(suites.items())], ["GPU", "suites"])
    return f"{gpus}\n\n{textwrap.fill(', '.join(sorted(versions)) + '.', 120, break_on_hyphens=False)}"


def table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True) if rows else "No results are stored."


def three_digits(value: float) -> str:
    return f"{value:#.3g}" if value < 100 else f"{value:.0f}"
