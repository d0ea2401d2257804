"""Every workload under every contender. Run with `make bench`."""

import pytest
import thunder
import torch

from benchmarks import measure
from benchmarks.workloads import WORKLOADS
from thunder_lossfuse import explain, lossfuse_ex

pytestmark = pytest.mark.gpu

CONTENDERS = {
    "eager": lambda workload: workload.function,
    "torch.compile": lambda workload: torch.compile(workload.function, dynamic=False),
    "Thunder": lambda workload: thunder.jit(workload.function),
    "Thunder, nvFuser only": lambda workload: thunder.jit(workload.function, executors=["nvfuser"]),
    "Liger": lambda workload: workload.liger,
    "lossfuse": lambda workload: thunder.jit(
        workload.function, executors=[lossfuse_ex, *thunder.get_default_executors()]
    ),
}


@pytest.fixture(scope="module", params=WORKLOADS, ids=lambda workload: workload.name)
def case(request):
    inputs = request.param.inputs()
    return request.param, inputs, *measure.reference(request.param.function, inputs)


@pytest.mark.parametrize("contender", CONTENDERS)
def test_step(benchmark, case, contender):
    workload, inputs, expected, upstream = case
    if contender == "Liger":
        pytest.importorskip("liger_kernel")
    torch.compiler.reset()
    function = CONTENDERS[contender](workload)
    if function is None:
        pytest.skip(f"{contender} has no equivalent")
    step = measure.Step(function, inputs, upstream)
    try:
        correct = measure.agrees(step(), expected)
    except RuntimeError as error:
        if contender == "lossfuse" or isinstance(error, torch.OutOfMemoryError):
            raise
        pytest.skip(f"{contender} refuses it: {error}")
    if contender == "lossfuse":
        assert correct
        assert "nvFuser" in explain(function) and "fallback" not in explain(function)

    benchmark.group = workload.name
    benchmark.pedantic(step, setup=step.restore, rounds=20, warmup_rounds=3)
    benchmark.extra_info.update(
        contender=contender,
        correct=correct,
        gpu_ms=measure.gpu_milliseconds(step),
        peak_mib=measure.peak_mebibytes(step),
    )
