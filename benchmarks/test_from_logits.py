"""Every workload under every contender. Run with `make bench`."""

import pytest
import thunder
import torch

from benchmarks import measure
from benchmarks.workloads import SWEEP, UPSTREAMS, WITH_UPSTREAMS, WORKLOADS
from thunder_lossfuse import LossFuseExecutor, explain, lossfuse_ex

pytestmark = pytest.mark.gpu

DEFAULTS = thunder.get_default_executors()
OURS = {
    "lossfuse": [lossfuse_ex, *DEFAULTS],
    "lossfuse, nvFuser": [LossFuseExecutor("nvfuser"), *DEFAULTS],
    "lossfuse, Triton": [LossFuseExecutor("triton"), *(each for each in DEFAULTS if each.name != "nvfuser")],
}
PEERS = {
    "eager": lambda workload: workload.function,
    "torch.compile": lambda workload: torch.compile(workload.function, dynamic=False),
    "Thunder": lambda workload: thunder.jit(workload.function),
    "Thunder, nvFuser only": lambda workload: thunder.jit(workload.function, executors=["nvfuser"]),
    "Liger": lambda workload: workload.liger,
}


class Case:
    """A workload's inputs and eager's answer, and the contenders that have run it."""

    def __init__(self, workload):
        torch.compiler.reset()
        self.workload, self.inputs, self.correct_steps = workload, workload.inputs(), {}
        self.expected, self.upstream = measure.reference(workload.function, self.inputs)
        self.copy_ms = measure.copy_milliseconds(self.inputs[0])


@pytest.fixture(scope="module", params=WORKLOADS, ids=lambda workload: workload.name)
def case(request):
    return Case(request.param)


@pytest.fixture(scope="module", params=SWEEP, ids=lambda workload: workload.name)
def sweep_case(request):
    return Case(request.param)


def _compiled(workload, contender):
    if contender == "Liger":
        pytest.importorskip("liger_kernel")
    return (
        thunder.jit(workload.function, executors=OURS[contender]) if contender in OURS else PEERS[contender](workload)
    )


def _record(benchmark, step, group, **extra):
    benchmark.group = group
    benchmark.pedantic(step, setup=step.restore, rounds=20, warmup_rounds=3)
    benchmark.extra_info.update(
        gpu_ms=measure.gpu_milliseconds(step, step.restore), peak_mib=measure.peak_mebibytes(step), **extra
    )


def _run(benchmark, case, contender):
    function = _compiled(case.workload, contender)
    if function is None:
        pytest.skip(f"{contender} has no equivalent")
    step = measure.Step(function, case.inputs, [case.upstream])
    try:
        correct = measure.agrees(step(), case.expected)
    except RuntimeError as error:
        if contender in OURS or isinstance(error, torch.OutOfMemoryError):
            raise
        pytest.skip(f"{contender} refuses it: {error}")
    if correct:
        case.correct_steps[contender] = step
    extra = {}
    if contender in OURS:
        (backend,) = {name for name in ("Triton", "nvFuser") if name in explain(function)}
        assert correct and "fallback" not in explain(function) and contender in ("lossfuse", f"lossfuse, {backend}")
        extra = {
            "backend": backend,
            "least_bytes": sum(tensor.nbytes for tensor in (*case.inputs, *case.expected)),
            "copy_ms": case.copy_ms,
            "copy_bytes": 2 * case.inputs[0].nbytes,
        }
    _record(benchmark, step, case.workload.name, contender=contender, correct=correct, **extra)


@pytest.mark.parametrize("contender", [*PEERS, *OURS])
def test_step(benchmark, case, contender):
    _run(benchmark, case, contender)


def test_host_time(benchmark, case):
    """Of the contenders that `test_step` has just compiled for this case."""
    if not case.correct_steps:
        pytest.skip("needs test_step in the same run")
    benchmark.group = case.workload.name
    benchmark.extra_info["host_ms"] = benchmark.pedantic(measure.host_milliseconds, (case.correct_steps,))
    case.correct_steps.clear()


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("workload", WITH_UPSTREAMS, ids=lambda workload: workload.name)
def test_upstream(benchmark, workload, upstream):
    inputs, values = workload.inputs(), [torch.tensor(value, device="cuda") for value in UPSTREAMS[upstream]]
    steps = [
        measure.Step(function, inputs, values) for function in (_compiled(workload, "lossfuse"), workload.function)
    ]
    assert all(measure.agrees(*(step() for step in steps)) for _ in range(3))
    _record(benchmark, steps[0], workload.name, contender=upstream, correct=True)


@pytest.mark.parametrize("contender", ["torch.compile", "Liger", "lossfuse, nvFuser", "lossfuse, Triton"])
def test_sweep(benchmark, sweep_case, contender):
    _run(benchmark, sweep_case, contender)
