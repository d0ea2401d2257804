"""The tables of the suites that start from hidden states, and of whole models."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import stored
from benchmarks.heads import HEADS
from benchmarks.stored import Results, table, three_digits
from thunder_lossfuse._planner.hardware import BY_CAPABILITY

OURS, LEAN = "lossfuse", "lossfuse, at Liger's peak"
PEERS = ("eager", "torch.compile", "Thunder", "Liger", "Liger, large chunks", "cut-cross-entropy", "TRL")
PEERS += ("linear_cross_entropy",)
_ALL = ("GEMMs", *PEERS, OURS, "lossfuse, functional", "Thunder, empty", LEAN, "lossfuse, functional, an eighth")

Cell = Callable[[dict[str, Any]], str]


def quickest_compiled(results: Results, workload: str) -> dict[str, Any]:
    """torch.compile's figures for the spelling that suits it best."""
    spellings = (each for (group, name), each in results.items() if group == workload and "torch.compile" in name)
    return min(spellings, key=lambda each: each["wall_ms"])


def _by_workload(results: Results, contenders: Sequence[str], cell: Cell) -> str:
    """Leaves out a contender that the stored run lacks."""
    groups, measured = dict.fromkeys(group for group, _ in results), {name for _, name in results}
    names = [name for name in contenders if name in measured]
    rows = [
        [group, *(cell(results[group, name]) if (group, name) in results else "-" for name in names)]
        for group in groups
    ]
    return table(rows, ["workload", *names])


def _time_and_memory(result: dict[str, Any]) -> str:
    time = three_digits(result["wall_ms"])
    return f"{time} / {result['peak_mib']:.0f}" if "peak_mib" in result else time


def _headline(results: Results) -> str:
    compiled = {(group, "torch.compile"): quickest_compiled(results, group) for group, _ in results}
    return _by_workload(results | compiled, ("GEMMs", "eager", "torch.compile", "Liger", "TRL", OURS), _time_and_memory)


def _errors(result: dict[str, Any]) -> str:
    return " / ".join(f"{100 * result['errors'][part]:.2f}" for part in ("weight", "unlabelled"))


def _scratch(results: Results) -> str:
    rows = [
        [
            head.name,
            *(f"{results[head.name, OURS][field]:.0f}" for field in ("scratch_mib", "tenfold_scratch_mib")),
            *(
                f"{results[head.name, LEAN][field]:.0f}"
                for field in ("budget_mib", "scratch_mib", "tenfold_scratch_mib")
            ),
        ]
        for head in HEADS
        if (head.name, LEAN) in results
    ]
    return table(rows, ["workload", "default, N", "default, 10 N", "a budget of", "N", "10 N"])


def _paths(results: Results) -> str:
    """A group is named as in "mean, 512 × 640 × 30522"."""
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for group in dict.fromkeys(group for group, _ in results):
        kind, sizes = group.split(", ")
        tokens, width, _ = map(int, sizes.split(" × "))
        column = f"N = {tokens}" if width <= BY_CAPABILITY[9, 0].widest_in_gemm else f"H = {width}"
        ratios[kind][column].append(results[group, "in the GEMM"]["wall_ms"] / results[group, "cuBLAS"]["wall_ms"])
    columns = sorted(ratios["mean"], key=lambda column: column.startswith("H"))
    rows = [
        [kind, *(f"{min(own[each]):.2f} to {max(own[each]):.2f}" for each in columns)] for kind, own in ratios.items()
    ]
    return table(rows, ["loss", *columns])


def _models(results: Results) -> str:
    rows = [
        [
            model,
            contender,
            *(three_digits(result[clock]) for clock in ("gpu_ms", "wall_ms")),
            f"{result['peak_mib']:.0f}",
            *(f"{results[model, 'thunderfx'][clock] / result[clock]:.2f}×" for clock in ("gpu_ms", "wall_ms")),
        ]
        for (model, contender), result in results.items()
        if model != "lengths"
    ]
    return table(rows, ["model", "contender", "GPU ms", "wall ms", "peak MiB", "over thunderfx: GPU", "wall"])


def _lengths(results: Results) -> str:
    rows = [
        [way, *map(three_digits, result["new_length_s"]), three_digits(result["wall_ms"])]
        for (group, way), result in results.items()
        if group == "lengths"
    ]
    return table(rows, ["way", "first length, s", "second, s", "third, s", "a known length, ms"])


def tables() -> dict[str, str]:
    heads, models = stored.results("from_hidden"), stored.results("models")
    sizes = [[each.name, *map(str, (each.tokens, each.width, each.classes)), f"{each.ignored:.0%}"] for each in HEADS]
    return {
        "heads": table(sizes, ["workload", "N", "H", "V", "ignored"]),
        "head_headline": _headline(heads | stored.results("post_training")),
        "head_wall": _by_workload(heads, _ALL, _time_and_memory),
        "head_gpu": _by_workload(heads, _ALL, lambda result: three_digits(result["gpu_ms"])),
        "head_scratch": _scratch(heads),
        "head_errors": _by_workload(heads, ("eager", *PEERS[3:], OURS, LEAN), _errors),
        "paths": _paths(stored.results("paths")),
        "models": _models(models),
        "lengths": _lengths(models),
    }
