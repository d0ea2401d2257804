"""The tables in README.md and docs, from benchmarks/results."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from tabulate import tabulate

from benchmarks import accuracy, convergence, fine_tuning, heads, logits, rewrites, softmaxes, stored
from benchmarks.stored import Figures
from benchmarks.workloads import PROGRAMS

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in ("benchmarks", "fp8", "rewrites"))
LARGE_HEADS = ("llama3", "qwen", "gemma-270m", "nanogpt", "qwen-peaked")
_PEERS = ("eager", "torch.compile", "Liger", "Liger, large chunks", "Liger, CuTe", "quack", "cut-cross-entropy", "TRL")
_OURS = ("lossfuse", "functional", *heads.BUDGETS, heads.KEPT, "patch_trl")
_IN_FP8 = ("lossfuse, fp8", "functional, fp8", f"{heads.KEPT}, fp8", "patch_trl, fp8")
_HEAD_CONTENDERS = ("GEMMs", *_PEERS, "linear_cross_entropy", *_OURS, *_IN_FP8)
Cell = Callable[[dict[str, Any]], str]


def _table(rows: Iterable[Sequence[object]], headers: Sequence[str]) -> str:
    return tabulate(list(rows), headers, tablefmt="github", disable_numparse=True)


def _three_digits(value: float) -> str:
    return f"{value:#.3g}" if value < 99.95 else f"{value:.0f}"


def _time_and_peak(figures: dict[str, Any]) -> str:
    return _three_digits(figures["wall_ms"]) + (f" / {figures['peak_mib']:.0f}" if "peak_mib" in figures else "")


def _by_contender(results: dict[str, Figures], names: Sequence[str], contenders: Sequence[str], cell: Cell) -> str:
    rows = [[own, *(cell(results[name][own]) if own in results[name] else "-" for name in names)] for own in contenders]
    return _table([row for row in rows if set(row[1:]) != {"-"}], ["", *names])


def _headline() -> str:
    def row(title: str, own: Figures) -> list[str]:
        chosen = own.get("eager"), own["torch.compile"], heads.fastest_liger(own), own["lossfuse"]
        return [title, *(_time_and_peak(each) if each else "-" for each in chosen)]

    results = stored.results("heads") | stored.results("softmaxes")
    titles = {
        "qwen": "Qwen2.5-0.5B",
        "llama3": "Llama-3-8B",
        "sft-1b": "Llama-3.2-1B, half the labels ignored",
        "logprobs": "Log-probabilities for GRPO",
        "recommender": "A recommender of a million items",
        "clip": "CLIP, at a batch of 65,536",
    }
    rows = [row(title, results[name]) for name, title in titles.items()]
    return _table(rows, ("", "eager", "torch.compile", "Liger", "lossfuse"))


def _gain() -> str:
    def over(peer: str) -> str:
        speed, memory = (qwen[peer][field] / qwen["lossfuse"][field] for field in ("wall_ms", "peak_mib"))
        return f"{speed:.1f}× as fast as {peer} in {1 / memory:.0%} of its memory"

    qwen = stored.results("heads")["qwen"]
    return textwrap.fill(f"**On Qwen2.5's head and loss: {over('eager')}, and {over('torch.compile')}.**", 120)


def _of_softmaxes() -> str:
    def row(name: str, workload: softmaxes.Workload) -> list[str]:
        own = stored.results("softmaxes")[name]
        cells = [_time_and_peak(own["torch.compile"])]
        if (tokens := own["torch.compile"]["tokens"]) != workload.shape[0]:
            cells[0] += f" at N = {tokens}"
        for each in softmaxes.OURS:
            plain = own.get(each + softmaxes.PLAIN)
            ratio = f" ({own[each]['wall_ms'] / plain['wall_ms']:.2f})" if plain else ""
            cells.append(_time_and_peak(own[each]) + ratio)
        return [name, workload.description, *cells]

    return _table((row(*each) for each in softmaxes.WORKLOADS.items()), ["", "", "torch.compile", *softmaxes.OURS])


def _over_the_gemms(results: dict[str, Figures]) -> str:
    def row(name: str) -> list[str]:
        own = results[name]
        ratios = [own[each]["wall_ms"] / own["GEMMs"]["wall_ms"] for each in columns]
        peak = own["functional, fp8"]["peak_mib"] / own["functional"]["peak_mib"]
        return [name, *(f"{ratio:.2f}" for ratio in (*ratios, peak))]

    columns = "torch.compile", "functional", "functional, fp8", "lossfuse, fp8"
    names = *LARGE_HEADS, "sft-1b", "logprobs", "logprobs-lora"
    return _table(map(row, names), ["", *columns, "peak over the default's"])


def _of_heads() -> dict[str, str]:
    results = stored.results("heads")
    shapes = [[name, own.tokens, own.width, own.classes, own.description] for name, own in heads.WORKLOADS.items()]
    groups = {
        "large_heads": LARGE_HEADS,
        "other_heads": ("sft-1b", "short", "mlm", "fp16"),
        "post_training": ("logprobs", "logprobs-lora", "logprobs-ref", "distill"),
        "trl": ("trl-sft", "trl-grpo"),
    }
    found = {key: _by_contender(results, names, _HEAD_CONTENDERS, _time_and_peak) for key, names in groups.items()}
    found["head_errors"] = _by_contender(
        results,
        ("llama3", "qwen", "qwen-peaked"),
        (*_PEERS, "lossfuse", "lossfuse, fp8"),
        lambda own: " / ".join(f"{100 * error:.2f}" for error in own["errors"][1:]),
    )
    found["heads"] = _table(shapes, ["", "N", "H", "V", ""])
    return found | {"over_the_gemms": _over_the_gemms(results)}


def _of_logits() -> dict[str, str]:
    def cell(figures: dict[str, Any] | None) -> str:
        return "-" if figures is None else _time_and_peak(figures) if figures["correct"] else "wrong"

    results = stored.results("logits")
    of_rewrites = [
        [name, form, _three_digits(own["wall_ms"]), _three_digits(own["gpu_ms"]), f"{own['peak_mib']:.0f}"]
        for name in rewrites.PASSES
        for form, own in results[name].items()
    ]
    measured = [[own.name, *(cell(results[own.name].get(each)) for each in logits.CONTENDERS)] for own in PROGRAMS]
    programs = [[own.name, " × ".join(map(str, own.shape)), own.description] for own in PROGRAMS]
    return {
        "programs": _table(programs, ["", "shape", "program"]),
        "logits": _table(measured, ["", *logits.CONTENDERS]),
        "rewrites": _table(of_rewrites, ["pass", "form", "wall ms", "GPU ms", "peak MiB"]),
    }


def _accuracy() -> str:
    rows = [
        [name, contender, *(f"{own[part]:.2%}" for part in ("hidden", "weight", "median_row")), own["lost_rows"]]
        for name in accuracy.WORKLOADS
        for contender, own in stored.results("accuracy")[name].items()
    ]
    return _table(rows, ["model", "", "hidden states", "weight", "one class's row", "rows lost"])


def _convergence() -> str:
    seeds, rows = [stored.results("convergence")[name] for name in convergence.WORKLOADS], []
    for stage in convergence.STAGES:
        for contender in convergence.CONTENDERS:
            last = [seed[contender][stage][-1] for seed in seeds]
            rows.append([stage, contender, *(f"{loss:.3f}" for loss in (*last, mean(last)))])
    return _table(rows, ["after", "", *convergence.WORKLOADS, "mean"])


def _machine() -> str:
    machines = stored.machines()
    versions = {f"{name} {version}" for own in machines for name, version in own["packages"].items()}
    text = f"{' and '.join(sorted({own['gpu'] for own in machines}))}, with {', '.join(sorted(versions))}."
    return textwrap.fill(text, 120, break_on_hyphens=False)


def tables() -> dict[str, str]:
    loops = _by_contender(
        stored.results("fine_tuning"),
        list(fine_tuning.WORKLOADS),
        fine_tuning.CONTENDERS,
        lambda own: f"{_three_digits(own['wall_ms'])} / {own['peak_gib']:.1f}",
    )
    others = {"fine_tuning": loops, "accuracy": _accuracy(), "convergence": _convergence(), "machine": _machine()}
    others |= {"headline": _headline(), "gain": _gain(), "softmaxes": _of_softmaxes()}
    return _of_heads() | _of_logits() | others


def refreshed(page: str) -> str:
    """Fills each `<!-- table: name -->` ... `<!-- end -->` block."""
    current = tables()
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{current[match[2]]}\n\n{match[3]}",
        page,
        flags=re.DOTALL,
    )
