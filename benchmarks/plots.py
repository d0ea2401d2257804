"""The plots, from benchmarks/results. A contender has the same colour and marker in all of them."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks import convergence, heads, logits, stored
from benchmarks.workloads import PROGRAMS, SWEEP

_STYLES = {
    "eager": ("#999999", "o"),
    "torch.compile": ("#E69F00", "s"),
    "Thunder": ("#009E73", "D"),
    "Liger": ("#D55E00", "^"),
    "Liger, large chunks": ("#CC79A7", "v"),
    "Liger, CuTe": ("#8CC63F", "<"),
    "quack": ("#009E73", "d"),
    "cut-cross-entropy": ("#56B4E9", "P"),
    "TRL": ("#882255", "h"),
    "linear_cross_entropy": ("#999933", "p"),
    "lossfuse, nvFuser": ("#0072B2", "X"),
    "lossfuse, Triton": ("black", "*"),
    "lossfuse": ("black", "*"),
    "lossfuse, fp8": ("#0072B2", "*"),
}


def _style(contender: str) -> dict[str, Any]:
    color, marker = _STYLES[contender]
    return {"color": color, "marker": marker, "markersize": 13 if marker == "*" else 8, "label": contender}


def _plain_numbers(axis: Axis, steps: Sequence[float]) -> None:
    """On a logarithmic axis."""
    axis.set(major_locator=LogLocator(subs=steps), minor_formatter=NullFormatter())
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))


def headline() -> Figure:
    qwen = stored.results("heads")["qwen"]
    names = "eager", "torch.compile", "Liger", "quack", "lossfuse", "lossfuse, fp8"
    results = [heads.fastest_liger(qwen) if name == "Liger" else qwen[name] for name in names]
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    figure.suptitle(f"Qwen2.5-0.5B's head and loss: 16,384 tokens, forward and backward, on an {stored.gpu('heads')}")
    measures = ("wall_ms", 1, "{:.1f} ms"), ("peak_mib", 1024, "{:.1f} GiB")
    for panel, (field, unit, text) in zip(figure.subplots(1, 2, sharey=True), measures, strict=True):
        bars = panel.barh(names, [own[field] / unit for own in results], color=[_STYLES[name][0] for name in names])
        panel.bar_label(bars, fmt=text, padding=3)
        panel.set(xticks=[], ylim=(len(names) - 0.5, -0.5), xmargin=0.2)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def time_and_memory() -> Figure:
    results, names = stored.results("heads"), ("llama3", "qwen", "gemma-270m", "nanogpt", "logprobs", "logprobs-lora")
    figure = Figure(figsize=(11, 7.4), layout="constrained")
    figure.suptitle(f"A linear layer and its loss, forward and backward in bf16, on an {stored.gpu('heads')}")
    panels = list(figure.subplots(2, 3).flat)
    for name, panel in zip(names, panels, strict=True):
        figures, head = results[name], heads.WORKLOADS[name]
        gemms = figures.pop("GEMMs")["wall_ms"]
        points = {contender: (own["peak_mib"], own["wall_ms"] / gemms) for contender, own in figures.items()}
        panel.axhline(1, color="gray", linestyle="--", label="the bare GEMMs in bf16")
        budgets = sorted(points[own] for own in ("lossfuse", *heads.BUDGETS, heads.KEPT) if own in points)
        panel.plot(*zip(*budgets, strict=True), "k.-", linewidth=1, label="lossfuse, with a memory_budget")
        for contender in filter(points.__contains__, _STYLES):
            panel.plot(*points[contender], linestyle="none", alpha=0.9, **_style(contender))
        title = f"{name}: {head.tokens} × {head.width} × {head.classes}"
        panel.set(title=title, xscale="log", yscale="log", xlabel="peak memory, MiB", ylabel="time over the bare GEMMs")
        panel.set_ylim(bottom=0.7)
        _plain_numbers(panel.xaxis, (1, 3))
        _plain_numbers(panel.yaxis, (1, 1.5, 2, 3, 5, 8))
        panel.grid(alpha=0.3)
    legend = {
        label: handle for panel in panels for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=4, title="Lower and further left is better"
    )
    return figure


def back_ends() -> Figure:
    results, names = stored.results("logits"), [each.name for each in PROGRAMS]
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    panel = figure.subplots()
    panel.axvline(1, color=_STYLES["torch.compile"][0], label="torch.compile")
    contenders = [each for each in logits.CONTENDERS if each != "torch.compile"]
    for place, contender in enumerate(contenders):
        correct = {name: each for name in names if (each := results[name].get(contender)) and each["correct"]}
        speedups = [results[name]["torch.compile"]["gpu_ms"] / each["gpu_ms"] for name, each in correct.items()]
        heights = [names.index(name) + 0.5 * (place / (len(contenders) - 1) - 0.5) for name in correct]
        panel.plot(speedups, heights, linestyle="none", **_style(contender))
    for row in range(0, len(names), 2):
        panel.axhspan(row - 0.5, row + 0.5, color="black", alpha=0.05, linewidth=0)
    panel.set(title=f"Losses from logits on an {stored.gpu('logits')}", xscale="log", ylim=(len(names) - 0.5, -0.5))
    panel.set(xlabel="speed-up over torch.compile in GPU time; right is faster")
    panel.set_yticks(range(len(names)), names)
    _plain_numbers(panel.xaxis, (1, 2, 3, 5))
    panel.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def bandwidth() -> Figure:
    sweep, classes = [stored.results("logits")[each.name] for each in SWEEP], [each.shape[1] for each in SWEEP]
    figure = Figure(figsize=(9, 5), layout="constrained")
    panel = figure.subplots()
    for contender in ("a copy", *logits.SWEPT[::-1]):
        rates = [own["a copy"]["bytes"] / own[contender]["gpu_ms"] / 1e6 for own in sweep]
        copy = {"linestyle": "--", "color": "gray", "label": "a copy of the logits"}
        panel.plot(classes, rates, **copy if contender == "a copy" else _style(contender))
    panel.set(title=f"Cross-entropy, forward and backward in bf16, on an {stored.gpu('logits')}", xscale="log", ylim=0)
    panel.set(xlabel="classes, V", ylabel="GB/s, for one read of the logits and one write")
    panel.set_xticks(classes, map(str, classes), rotation=60)
    panel.minorticks_off()
    panel.grid(alpha=0.3)
    panel.legend(loc="lower right")
    return figure


def held_out_loss() -> Figure:
    seeds = list(stored.results("convergence").values())
    figure = Figure(figsize=(11, 4), layout="constrained")
    for panel, (stage, (steps, interval, _)) in zip(figure.subplots(1, 2), convergence.STAGES.items(), strict=True):
        for contender in convergence.CONTENDERS:
            for seed in seeds:
                style = {"color": _STYLES[contender][0], "linestyle": "-" if contender == "eager" else "--"}
                label = contender if seed is seeds[0] else None
                panel.plot(range(interval, steps + 1, interval), seed[contender][stage], label=label, **style)
        panel.set(title=f"{stage.capitalize()}, with three seeds", xlabel="step", ylabel="held-out loss")
        panel.grid(alpha=0.3)
        panel.legend()
    return figure


PLOTS = {each.__name__: each for each in (headline, time_and_memory, back_ends, bandwidth, held_out_loss)}
