"""Rewrites the tables in README.md and docs/benchmarks.md from benchmarks/results.json."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
OURS = "lossfuse"
STOCK = ("Thunder", "Thunder, nvFuser only")
CONTENDERS = ("eager", "torch.compile", *STOCK, "Liger", OURS)
HEADLINE = ("ce-llama3", "ce-options", "distill")

Results = dict[tuple[str, str], dict[str, Any]]  # by workload and contender


def _table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def _three_digits(value: float) -> str:
    return f"{value:#.3g}" if value < 100 else f"{value:.0f}"


def _figures(results: Results, field: str, names: Sequence[str], show: Callable[[float], str] = _three_digits) -> str:
    def cell(result: dict[str, Any] | None) -> str:
        return "-" if result is None else show(result[field]) if result["correct"] else "wrong"

    rows = [[name, *(cell(results.get((name, contender))) for contender in CONTENDERS)] for name in names]
    return _table(rows, ["workload", *CONTENDERS])


def _speedups(results: Results, names: Sequence[str]) -> str:
    def over(name: str, *peers: str) -> str:
        times = [result["gpu_ms"] for peer in peers if (result := results.get((name, peer))) and result["correct"]]
        return f"{min(times) / results[name, OURS]['gpu_ms']:.2f}×" if times else "-"

    rows = [[name, over(name, "torch.compile"), over(name, *STOCK), over(name, "Liger")] for name in names]
    return _table(rows, ["workload", "torch.compile", "the faster stock Thunder", "Liger"])


def tables() -> dict[str, str]:
    stored = json.loads((ROOT / "benchmarks" / "results.json").read_text())
    results = {
        (each["group"], each["extra_info"]["contender"]): {
            **each["extra_info"],
            "wall_ms": 1000 * each["stats"]["median"],
        }
        for each in stored["benchmarks"]
    }
    names = [workload.name for workload in WORKLOADS]
    versions = ", ".join(f"{name} {version}" for name, version in stored["machine_info"]["packages"].items())
    workloads = [[each.name, " × ".join(map(str, each.shape)), each.description] for each in WORKLOADS]
    return {
        "machine": f"{stored['machine_info']['gpu']}; {versions}.",
        "workloads": _table(workloads, ["workload", "shape", "program"]),
        "headline": _figures(results, "gpu_ms", HEADLINE),
        "gpu": _figures(results, "gpu_ms", names),
        "speedups": _speedups(results, names),
        "wall": _figures(results, "wall_ms", names),
        "memory": _figures(results, "peak_mib", names, lambda value: f"{value:.1f}" if value < 10 else f"{value:.0f}"),
    }


def refreshed(page: str) -> str:
    """Fills each `<!-- table: name -->` ... `<!-- end -->` block."""
    current = tables()
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{current[match[2]]}\n\n{match[3]}",
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text()))
