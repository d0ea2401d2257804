"""The plots, from benchmarks/results. A contender has the same colour and marker in all of them."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks import stored
from benchmarks.head_tables import OURS, PEERS
from benchmarks.heads import HEADS
from benchmarks.tables import FORCED, STOCK, SWEPT, TRITON, measured
from benchmarks.workloads import SWEEP

_STYLES = {
    "eager": ("#999999", "o"),
    "torch.compile": ("#E69F00", "s"),
    "Thunder": ("#009E73", "D"),
    "Thunder, nvFuser only": ("#8CC63F", "d"),
    "Liger": ("#D55E00", "^"),
    "Liger, large chunks": ("#CC79A7", "v"),
    "cut-cross-entropy": ("#56B4E9", "P"),
    "TRL": ("#882255", "h"),
    "linear_cross_entropy": ("#999933", "p"),
    "lossfuse, nvFuser": ("#0072B2", "X"),
    "lossfuse, Triton": ("black", "*"),
    "lossfuse": ("black", "*"),
}


def _style(contender: str) -> dict[str, Any]:
    color, marker = _STYLES[contender]
    return {"color": color, "marker": marker, "markersize": 13 if marker == "*" else 8, "label": contender}


def _plain_numbers(axis: Axis, steps: Sequence[float]) -> None:
    """On a logarithmic axis."""
    axis.set(major_locator=LogLocator(subs=steps), minor_formatter=NullFormatter())
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))


def time_and_memory() -> Figure:
    results = stored.results("from_hidden")
    heads = [head for head in HEADS if not head.autocast]
    rows = -(-len(heads) // 3)
    figure = Figure(figsize=(11, 3.2 * rows), layout="constrained")
    gpu = stored.gpu("from_hidden")
    figure.suptitle(f"A linear layer and its cross-entropy, forward and backward in bf16, on an {gpu}")
    panels = list(figure.subplots(rows, 3).flat)
    for unused in panels[len(heads) :]:
        unused.set_axis_off()
    for head, panel in zip(heads, panels, strict=False):
        own = {name: each for (group, name), each in results.items() if group == head.name}
        points = {name: (each["peak_mib"], each["wall_ms"]) for name, each in own.items() if "peak_mib" in each}
        panel.axhline(own["GEMMs"]["wall_ms"], color="gray", linestyle="--", label="the bare GEMMs")
        budgets = sorted(point for name, point in points.items() if name.startswith(OURS) and "functional" not in name)
        panel.plot(*zip(*budgets, strict=True), "k.-", label="lossfuse, with smaller budgets")
        for contender in filter(points.__contains__, (OURS, *PEERS)):
            panel.plot(*points[contender], linestyle="none", alpha=0.9, **_style(contender))
        title = f"{head.name}: V = {head.classes}" + (f", {head.ignored:.0%} ignored" if head.ignored else "")
        panel.set(title=title, xscale="log", yscale="log", xlabel="peak memory, MiB", ylabel="wall time, ms")
        least, most = panel.get_xlim()
        _plain_numbers(panel.xaxis, (1, 3) if most > 10 * least else (1, 2, 5))
        _plain_numbers(panel.yaxis, (1, 2, 3, 5))
        panel.grid(alpha=0.3)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=5, title="Lower and further left is better")
    return figure


def back_ends() -> Figure:
    results = stored.results("from_logits")
    names = measured(results)
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    panel = figure.subplots()
    panel.axvline(1, color=_STYLES["torch.compile"][0], label="torch.compile")
    contenders = "eager", *STOCK, "Liger", *FORCED
    for place, contender in enumerate(contenders):
        correct = {name: each for name in names if (each := results.get((name, contender))) and each["correct"]}
        speedups = [results[name, "torch.compile"]["gpu_ms"] / each["gpu_ms"] for name, each in correct.items()]
        heights = [names.index(name) + 0.5 * (place / (len(contenders) - 1) - 0.5) for name in correct]
        panel.plot(speedups, heights, linestyle="none", **_style(contender))
    for row in range(0, len(names), 2):
        panel.axhspan(row - 0.5, row + 0.5, color="black", alpha=0.05, linewidth=0)
    gpu = stored.gpu("from_logits")
    panel.set(title=f"Losses from logits on an {gpu}", xscale="log", ylim=(len(names) - 0.5, -0.5))
    panel.set(xlabel="speed-up over torch.compile in GPU time; right is faster")
    panel.set_yticks(range(len(names)), names)
    _plain_numbers(panel.xaxis, (1, 2, 3, 5))
    panel.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def bandwidth() -> Figure:
    results, classes = stored.results("from_logits"), [each.shape[1] for each in SWEEP]
    ours = [results[each.name, TRITON] for each in SWEEP]
    figure = Figure(figsize=(9, 5), layout="constrained")
    panel = figure.subplots()
    copies = [each["copy_bytes"] / each["copy_ms"] / 1e6 for each in ours]
    panel.plot(classes, copies, "--", color="gray", label="a copy of the logits")
    for contender in SWEPT[::-1]:
        theirs = [results[each.name, contender] for each in SWEEP]
        pairs = zip(ours, theirs, strict=True)
        rates = [own["least_bytes"] / each["gpu_ms"] / 1e6 if each["correct"] else None for own, each in pairs]
        panel.plot(classes, rates, **_style(contender))
    gpu = stored.gpu("from_logits")
    panel.set(title=f"Cross-entropy, forward and backward in bf16, on an {gpu}", xscale="log", ylim=0)
    panel.set(xlabel="classes, V", ylabel="GB/s, for one read of the logits and one write")
    panel.set_xticks(classes, map(str, classes), rotation=60)
    panel.minorticks_off()
    panel.grid(alpha=0.3)
    panel.legend(loc="lower right")
    return figure


PLOTS = {each.__name__: each for each in (time_and_memory, back_ends, bandwidth)}
