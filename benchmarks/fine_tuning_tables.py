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
        "fine_tuning_headline": _headline(results),
        "fine_tuning": table(rows, ["model", "contender", "wall ms", "over eager", "peak GiB", "first step, s"]),
    }
