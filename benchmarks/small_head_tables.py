"""The tables of the small_heads suite."""

from benchmarks import stored
from benchmarks.stored import table, three_digits

_CONTENDERS = ("GEMMs", "eager", "torch.compile", "thunder.jit", "functional", "defer_logits", "defer_logits, fused")


def tables() -> dict[str, str]:
    results, short_steps, sweep = stored.results("small_heads"), [], []
    for group in dict.fromkeys(group for group, _ in results):
        if group.startswith("2^"):
            eager, ours = results[group, "eager"], results[group, "defer_logits"]
            cells = [f"{three_digits(own['wall_ms'])} / {own['peak_mib']:.0f}" for own in (eager, ours)]
            sweep.append([*group.split(", "), *cells, "yes" if ours["is_fused"] else "no"])
        else:
            own = [results[group, name] for name in _CONTENDERS]
            calls = [f" ({result['calls']})" if result.get("calls") else "" for result in own]
            short_steps.append(
                [group, *(three_digits(result["wall_ms"]) + more for result, more in zip(own, calls, strict=True))]
            )
    return {
        "short_steps": table(short_steps, ["workload", *_CONTENDERS]),
        "against_eager": table(sweep, ["logits", "H", "loss in", "eager", "defer_logits", "fused"]),
    }
