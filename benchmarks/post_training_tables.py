"""The tables of the post-training suite."""

from typing import Any

from benchmarks import stored
from benchmarks.head_tables import quickest_compiled
from benchmarks.post_training import OBJECTIVES
from benchmarks.stored import table, three_digits

_COLUMNS = ("wall ms", "GPU ms", "peak MiB", "speed-up", "memory", "errors: hidden / weight")


def _cells(result: dict[str, Any], compiled: dict[str, Any]) -> list[str]:
    peak, errors = result.get("peak_mib"), result.get("errors", {})
    return [
        *(three_digits(result[clock]) for clock in ("wall_ms", "gpu_ms")),
        f"{peak:.0f}" if peak else "-",
        f"{compiled['wall_ms'] / result['wall_ms']:.2f}×",
        f"{peak / compiled['peak_mib']:.2f}" if peak else "-",
        " / ".join(f"{100 * errors[part]:.2f}" if part in errors else "-" for part in ("hidden", "weight")),
    ]


def tables() -> dict[str, str]:
    results = stored.results("post_training")
    workloads = [
        [each.head.name, *map(str, (each.head.tokens, each.head.width, each.head.classes)), each.description]
        for each in OBJECTIVES
    ]
    rows = [[*key, *_cells(result, quickest_compiled(results, key[0]))] for key, result in results.items()]
    return {
        "post_workloads": table(workloads, ["workload", "N", "H", "V", "program"]),
        "post_training": table(rows, ["workload", "contender", *_COLUMNS]),
    }
