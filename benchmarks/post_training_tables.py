"""The tables of the post-training suite."""

from typing import Any

from benchmarks import stored
from benchmarks.post_training import OBJECTIVES
from benchmarks.stored import table, three_digits

_COLUMNS = ("GPU ms", "wall ms", "peak MiB", "speed-up", "memory", "errors: hidden / weight")


def _cells(result: dict[str, Any], compiled: dict[str, Any]) -> list[str]:
    return [
        *(three_digits(result[clock]) for clock in ("gpu_ms", "wall_ms")),
        f"{result['peak_mib']:.0f}",
        f"{compiled['gpu_ms'] / result['gpu_ms']:.2f}×",
        f"{result['peak_mib'] / compiled['peak_mib']:.2f}",
        " / ".join(f"{100 * result['errors'][part]:.2f}" for part in ("hidden", "weight")),
    ]


def tables() -> dict[str, str]:
    results, heads = stored.results("post_training"), [each.head for each in OBJECTIVES]
    workloads = [
        [head.name, *map(str, (head.tokens, head.width, head.classes)), objective.description]
        for head, objective in zip(heads, OBJECTIVES, strict=True)
    ]
    rows = [[*key, *_cells(result, results[key[0], "torch.compile"])] for key, result in results.items()]
    return {
        "post_workloads": table(workloads, ["workload", "N", "H", "V", "program"]),
        "post_training": table(rows, ["workload", "contender", *_COLUMNS]),
    }
