"""Log-probabilities and distillation from hidden states under every contender."""

import pytest
import thunder
import torch

from benchmarks import measure
from benchmarks.post_training import OBJECTIVES
from thunder_lossfuse import explain, lossfuse_ex

pytestmark = pytest.mark.gpu


def _in_fp32(tensor):
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda objective: objective.head.name)
def test_objective(benchmark, objective):
    torch.compiler.reset()
    inputs, function = objective.inputs(), objective.function
    exact, upstream = measure.reference(function, tuple(map(_in_fp32, inputs)))
    ours = thunder.jit(function, executors=[lossfuse_ex, *thunder.get_default_executors()])
    contenders = {
        "eager": function,
        "torch.compile": torch.compile(function, dynamic=False),
        "Thunder": thunder.jit(function),
        **objective.libraries(),
        "lossfuse": ours,
        "lossfuse, functional": objective.in_functional,
    }
    steps = {name: measure.Step(each, inputs, [upstream]) for name, each in contenders.items()}
    figures = {}
    for name, step in steps.items():
        torch.cuda.empty_cache()
        errors = dict(zip(("loss", "hidden", "weight"), measure.relative_errors(step(), exact), strict=False))
        figures[name] = {"errors": errors, "peak_mib": measure.peak_mebibytes(step)}
        if name.startswith("lossfuse"):
            assert all(errors[part] <= 2 * figures["eager"]["errors"][part] + 1e-6 for part in errors), (name, errors)
    assert "linear" in explain(ours) and "stays" not in explain(ours)

    if objective.teacher_width is None:
        steps["GEMMs"], figures["GEMMs"] = measure.Step(*objective.head.bare_gemms(inputs), [None]), {}
    benchmark.group = objective.head.name
    for name, times in benchmark.pedantic(measure.times_in_turns, (steps,)).items():
        figures[name].update(times)
    benchmark.extra_info["contenders"] = figures
