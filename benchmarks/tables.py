"""The tables in README.md and docs, from benchmarks/results."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import feature_tables, fine_tuning_tables, head_tables, post_training_tables, small_head_tables, stored
from benchmarks.stored import Results, table, three_digits
from benchmarks.workloads import SWEEP, UPSTREAMS, WITH_UPSTREAMS, WORKLOADS

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "rewrites.md")
OURS, TRITON = "lossfuse", "lossfuse, Triton"
STOCK = ("Thunder", "Thunder, nvFuser only")
FORCED = ("lossfuse, nvFuser", TRITON)
CONTENDERS = ("eager", "torch.compile", *STOCK, "Liger", OURS, *FORCED)
SWEPT = ("torch.compile", "Liger", *FORCED)


def measured(results: Results) -> list[str]:
    return [workload.name for workload in WORKLOADS if (workload.name, OURS) in results]


def _figures(
    results: Results,
    field: str,
    names: Sequence[str],
    show: Callable[[float], str] = three_digits,
) -> str:
    def cell(result: dict[str, Any] | None) -> str:
        return "-" if result is None else show(result[field]) if result["correct"] else "wrong"

    rows = [[name, *(cell(results.get((name, contender))) for contender in CONTENDERS)] for name in names]
    return table(rows, ["workload", *CONTENDERS])


def _against_a_copy(result: dict[str, Any]) -> list[str]:
    rates = result["least_bytes"] / result["gpu_ms"], result["copy_bytes"] / result["copy_ms"]
    return [*(f"{rate / 1e6:.0f}" for rate in rates), f"{result['gpu_ms'] / result['copy_ms']:.2f}×"]


_COPY_HEADERS = ("GB/s", "a copy's GB/s", "time over a copy's")


def _bandwidth(results: Results) -> str:
    names = [name for name in measured(results) if name not in ("ce-bert", "kl-small", "attention")]
    return table([[name, *_against_a_copy(results[name, OURS])] for name in names], ["workload", *_COPY_HEADERS])


def _sweep(results: Results) -> str:
    rows = []
    for workload in SWEEP:
        each = [results[workload.name, contender] for contender in SWEPT]
        times = [three_digits(result["gpu_ms"]) if result["correct"] else "wrong" for result in each]
        rows.append([str(workload.shape[1]), *times, *_against_a_copy(each[-1])])
    return table(rows, ["V", *SWEPT, *_COPY_HEADERS])


def _upstreams(results: Results) -> str:
    def cell(name: str, upstream: str) -> str:
        time = results[name, upstream]["gpu_ms"]
        return f"{three_digits(time)} ({time / results[name, OURS]['copy_ms']:.2f}×)"

    rows = [[each.name, *(cell(each.name, upstream) for upstream in (OURS, *UPSTREAMS))] for each in WITH_UPSTREAMS]
    return table(rows, ["workload", "always 1", *UPSTREAMS])


def _functional(results: Results) -> str:
    columns = ("cuda", "gpu_ms"), ("cuda", "wall_ms"), ("cpu", "wall_ms")
    rows = [
        [passes, module, *(three_digits(results[f"{passes} on {device}", module][field]) for device, field in columns)]
        for passes in ("forward", "backward", "double backward")
        for module in ("eager", "functional")
    ]
    return table(rows, ["up to", "kl_div of", "GPU time", "wall time on the GPU", "wall time on the CPU"])


def _rewrites() -> str:
    rows = [
        [name, form, three_digits(each["wall_ms"]), three_digits(each["gpu_ms"]), f"{each['peak_mib']:.0f}"]
        for (name, form), each in stored.results("rewrites").items()
    ]
    return table(rows, ["pass", "form", "wall ms", "GPU ms", "peak MiB"])


def tables() -> dict[str, str]:
    results = stored.results("from_logits") | stored.results("functional")
    names = measured(results)
    workloads = [
        [each.name, " × ".join(map(str, each.shape)), each.description] for each in WORKLOADS if each.name in names
    ]
    from_hidden = head_tables.tables() | post_training_tables.tables() | fine_tuning_tables.tables()
    from_hidden |= feature_tables.tables() | small_head_tables.tables()
    return from_hidden | {
        "machine": stored.machine(),
        "workloads": table(workloads, ["workload", "shape", "program"]),
        "gpu": _figures(results, "gpu_ms", names),
        "rewrites": _rewrites(),
        "bandwidth": _bandwidth(results),
        "sweep": _sweep(results),
        "upstreams": _upstreams(results),
        "functional": _functional(results),
        "host": _figures(results, "host_ms", names),
        "wall": _figures(results, "wall_ms", names),
        "memory": _figures(
            results, "peak_mib", names, show=lambda value: f"{value:.1f}" if value < 10 else f"{value:.0f}"
        ),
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
