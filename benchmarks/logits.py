"""The losses of given logits under every contender, and the three rewrites under nvFuser."""

from collections.abc import Iterator, Sequence

import thunder
import torch

from benchmarks import measure, processes, rewrites
from benchmarks.processes import Job
from benchmarks.stored import Figures
from benchmarks.workloads import PROGRAMS, SWEEP
from thunder_lossfuse import LossFuseExecutor, explain

WORKLOADS = {each.name: each for each in (*PROGRAMS, *SWEEP)} | rewrites.PASSES
BACKENDS = {"lossfuse, nvFuser": "nvFuser", "lossfuse, Triton": "Triton"}
SWEPT = ("torch.compile", "Liger", *BACKENDS)
CONTENDERS = ("eager", "Thunder", *SWEPT)


def measured(names: Sequence[str]) -> Iterator[tuple[str, Figures | None]]:
    return processes.one_at_a_time(_job, names)


def _job(name: str) -> Job:
    if name in rewrites.PASSES:
        return (yield from rewrites.job(name))
    workload, defaults = WORKLOADS[name], thunder.get_default_executors()
    program = workload.function
    found = {"eager": program, "torch.compile": torch.compile(program, dynamic=False), "Liger": workload.liger}
    found["Thunder"] = thunder.jit(program)
    for contender, backend in BACKENDS.items():
        found[contender] = thunder.jit(program, executors=[LossFuseExecutor(backend.lower()), *defaults])

    def first_step(function: measure.Function) -> measure.Step:
        inputs = workload.inputs()
        like = {"logprobs": inputs[-1].float(), "attention": inputs[0].detach()}.get(
            name
        )  # the results that are no scalar
        return measure.Step(function, inputs, [like], copies=False)

    chosen = {own: found[own] for own in (SWEPT if workload in SWEEP else CONTENDERS) if found[own]}
    contenders = measure.compiled(chosen, first_step)
    yield
    inputs = workload.inputs()
    expected, upstream = measure.reference(program, inputs)
    steps = {contender: measure.Step(function, inputs, [upstream]) for contender, function in contenders.items()}
    figures = {own: {"correct": measure.agrees(step(), expected)} for own, step in steps.items()}
    for contender, backend in BACKENDS.items():
        report = explain(contenders[contender])
        assert figures[contender]["correct"] and backend in report and "fallback" not in report, (name, contender)
    for contender, times in measure.times_in_turns(steps).items():
        figures[contender] |= times | {"peak_mib": measure.peak_mebibytes(steps[contender])}
    return figures | {"a copy": {"gpu_ms": measure.copy_milliseconds(inputs[0]), "bytes": 2 * inputs[0].nbytes}}
