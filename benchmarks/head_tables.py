"""The tables of the suites that start from hidden states, and of whole models."""

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import stored
from benchmarks.heads import HEADS
from benchmarks.stored import Results, table, three_digits

OURS, LEAN = "lossfuse", "lossfuse, at Liger's peak"
PEERS = ("eager", "torch.compile", "Thunder", "Liger", "Liger, large chunks", "cut-cross-entropy")
_ALL = (*PEERS, OURS, "lossfuse, functional", LEAN)

Cell = Callable[[dict[str, Any]], str]


def _by_head(results: Results, contenders: Sequence[str], cell: Cell) -> str:
    rows = [[head.name, *(cell(results[head.name, name]) for name in contenders)] for head in HEADS]
    return table(rows, ["workload", *contenders])


def _time_and_memory(result: dict[str, Any]) -> str:
    return f"{three_digits(result['gpu_ms'])} / {result['peak_mib']:.0f}"


def _headline(results: Results, contenders: Sequence[str]) -> str:
    groups = [group for group, contender in results if contender == contenders[-1]]
    rows = [[group, *(_time_and_memory(results[group, name]) for name in contenders)] for group in groups]
    return table(rows, ["workload", *contenders])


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
    ]
    return table(rows, ["workload", "default, N", "default, 10 N", "a budget of", "N", "10 N"])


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
        "head_headline": _headline(heads | stored.results("post_training"), ("eager", "torch.compile", "Liger", OURS)),
        "head_gpu": _by_head(heads, _ALL, _time_and_memory),
        "head_wall": _by_head(heads, _ALL, lambda result: three_digits(result["wall_ms"])),
        "head_scratch": _scratch(heads),
        "head_errors": _by_head(heads, ("eager", *PEERS[3:], OURS, LEAN), _errors),
        "models": _models(models),
        "lengths": _lengths(models),
    }
