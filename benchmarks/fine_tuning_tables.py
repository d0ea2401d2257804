"""The tables of the fine-tuning loop."""

from benchmarks import stored
from benchmarks.stored import Results, table, three_digits


def _headline(results: Results) -> str:
    def cell(model: str, contender: str) -> str:
        result = results.get((model, contender))
        return f"{three_digits(result['wall_ms'])} / {result['peak_gib']:.1f}" if result else "-"

    models = dict.fromkeys(model for model, _ in results)
    names = [each for each in dict.fromkeys(name for _, name in results) if each not in ("no copy", "no head")]
    return table([[model, *(cell(model, each) for each in names)] for model in models], ["model", *names])


def _under_engines() -> str:
    results, rows = stored.results("stacks"), []
    for engine in dict.fromkeys(name.split(", ")[0] for group, name in results if group == "engines"):
        eager, ours, bound = (results["engines", f"{engine}, {name}"] for name in ("eager", "defer_logits", "no head"))
        saved = {key: eager[key] - ours[key] for key in ("wall_ms", "peak_gib")}
        cells = (f"{each['wall_ms']:.1f} / {each['peak_gib']:.1f}" for each in (eager, ours, saved, bound))
        rows.append([engine, *cells])
    return table(rows, ["engine", "eager", "defer_logits", "saved", "no head"])


def _split_head() -> str:
    results = {name: own for (group, name), own in stored.results("stacks").items() if group == "split"}
    rows = [
        [name, three_digits(own["wall_ms"]), f"{own['wall_ms'] / results['GEMMs']['wall_ms']:.2f}×"]
        for name, own in results.items()
    ]
    return table(rows, ["contender", "wall ms", "over the GEMMs"])


def tables() -> dict[str, str]:
    results = stored.results("fine_tuning")
    rows = [
        [
            model,
            contender,
            three_digits(result["wall_ms"]),
            f"{results[model, 'eager']['wall_ms'] / result['wall_ms']:.2f}×",
            f"{result['peak_gib']:.1f}",
            f"{result['first_step_s']:.1f}",
        ]
        for (model, contender), result in results.items()
    ]
    return {
        "engines": _under_engines(),
        "split_head": _split_head(),
        "fine_tuning_headline": _headline(results),
        "fine_tuning": table(rows, ["model", "contender", "wall ms", "over eager", "peak GiB", "first step, s"]),
    }
