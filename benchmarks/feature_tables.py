"""The tables of the features suite."""

from typing import Any

from benchmarks import stored
from benchmarks.features import DISTILLATIONS, FEATURES, TRAINERS
from benchmarks.stored import Results, table, three_digits

_FRONT_ENDS = ("thunder.jit", "functional", "defer_logits")


def _time_and_memory(result: dict[str, Any]) -> str:
    return f"{three_digits(result['wall_ms'])} / {result['peak_mib']:.0f}"


def _trainers(results: Results, names: tuple[str, ...] = (*TRAINERS, *DISTILLATIONS)) -> str:
    rows = []
    for name in names:
        theirs, ours = results[name, "TRL"], results[name, "patch_trl"]
        rows.append([name, *map(_time_and_memory, (theirs, ours)), f"{theirs['wall_ms'] / ours['wall_ms']:.2f}×"])
    return table(rows, ["trainer", "TRL", "patch_trl", "speed-up"])


def _features(results: Results) -> str:
    def cell(name: str, front_end: str) -> str:
        if (name, front_end) not in results:
            return "-"
        own, without = (results[name, each]["wall_ms"] for each in (front_end, f"{front_end}, without"))
        return f"{three_digits(own)} / {three_digits(without)} = {own / without:.2f}"

    rows = [[name, *(cell(name, each) for each in _FRONT_ENDS), FEATURES[name][0]] for name in FEATURES]
    return table(rows, ["feature", *_FRONT_ENDS, "program"])


def _jensen_shannon(results: Results) -> str:
    rows = [
        [
            contender,
            *(three_digits(each[clock]) for clock in ("wall_ms", "gpu_ms")),
            f"{each['peak_mib']:.0f}",
            " / ".join(f"{100 * error:.2f}" for error in each["errors"][1:]),
        ]
        for (group, contender), each in results.items()
        if group == "Jensen-Shannon"
    ]
    return table(rows, ["contender", "wall ms", "GPU ms", "peak MiB", "errors in %: hidden / weight"])


def tables() -> dict[str, str]:
    results = stored.results("features")
    return {
        "trl": _trainers(results),
        "trl_headline": _trainers(results, ("SFT", "GRPO, RLOO", "DPO", "distillation, KL")),
        "features": _features(results),
        "jensen_shannon": _jensen_shannon(results),
    }
