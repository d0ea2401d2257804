"""Draws time against memory for the workloads that start from hidden states."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks import stored
from benchmarks.head_tables import OURS, PEERS
from benchmarks.heads import HEADS

PATH = Path(__file__).parent.parent / "docs" / "time_and_memory.png"


def figure() -> Figure:
    results = stored.results("from_hidden")
    drawing = Figure(figsize=(11, 6.4), layout="constrained")
    *panels, for_legend = drawing.subplots(2, 3).flat
    for head, panel in zip(HEADS, panels, strict=True):
        points = {
            name: (each["peak_mib"], each["gpu_ms"]) for (group, name), each in results.items() if group == head.name
        }
        budgets = sorted(point for name, point in points.items() if name.startswith(OURS) and "functional" not in name)
        panel.plot(*zip(*budgets, strict=True), "k.-", label="lossfuse, with smaller budgets")
        panel.plot(*points[OURS], "k*", markersize=14, label="lossfuse, default")
        for peer, marker in zip(PEERS, "osD^vP", strict=True):
            panel.plot(*points[peer], marker, markersize=8, alpha=0.85, label=peer)
        panel.set(title=head.name, xscale="log", yscale="log", xlabel="peak memory, MiB", ylabel="GPU time, ms")
        for axis, steps in ((panel.xaxis, (1, 3)), (panel.yaxis, (1, 2, 3, 5))):
            axis.set(major_locator=LogLocator(subs=steps), minor_formatter=NullFormatter())
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.grid(alpha=0.3)
    for_legend.legend(*panels[0].get_legend_handles_labels(), loc="center", title="Lower and further left is better")
    for_legend.set_axis_off()
    return drawing


if __name__ == "__main__":
    figure().savefig(PATH, dpi=100, metadata={"Software": None})
