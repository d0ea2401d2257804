"""A linear layer and its cross-entropy under every contender."""

import pytest
import thunder
import torch

from benchmarks import heads, measure
from thunder_lossfuse import LossFuseExecutor, explain, functional

pytestmark = pytest.mark.gpu

MIB = 2**20
ROW_VECTORS_MIB = 2  # the O(N) memory that a budget leaves out


def _ours(budget=None):
    return thunder.jit(heads.loss, executors=[LossFuseExecutor(memory_budget=budget), *thunder.get_default_executors()])


def _step(function, inputs):
    return measure.Step(function, inputs, [None])


def _errors(results, exact, labels):
    """The rows of classes that are no label show the softmax's small terms."""
    is_unlabelled = torch.ones(len(exact[2]), dtype=torch.bool, device="cuda").index_fill(0, labels[labels >= 0], False)
    errors = measure.relative_errors(*((*each, each[2][is_unlabelled]) for each in (results, exact)))
    return dict(zip(("loss", "hidden", "weight", "unlabelled"), errors, strict=True))


@pytest.mark.parametrize("head", heads.HEADS, ids=lambda head: head.name)
def test_head(benchmark, head):
    torch.compiler.reset()
    inputs = head.inputs()
    exact = _step(heads.loss, (*(each.detach().float().requires_grad_() for each in inputs[:2]), inputs[2]))()
    gradients_mib = sum(each.nbytes for each in inputs[:2]) / MIB
    steps, figures = {}, {}

    def add(name, function, **extra):
        steps[name] = step = _step(function, inputs)
        errors = _errors(step(), exact, inputs[2])
        figures[name] = {"errors": errors, "peak_mib": measure.peak_mebibytes(step), **extra}
        if name.startswith("lossfuse"):
            assert all(errors[part] <= 2 * figures["eager"]["errors"][part] + 1e-6 for part in errors), (name, errors)
            assert function is functional.linear_cross_entropy or "linear, upcast" in explain(function)

    add("eager", heads.loss)
    add("torch.compile", torch.compile(heads.loss, dynamic=False))
    add("Thunder", thunder.jit(heads.loss))
    for name, function in heads.libraries().items():
        add(name, function)
    add("lossfuse", _ours())
    add("lossfuse, functional", functional.linear_cross_entropy)
    scratch = {name: figures[name]["peak_mib"] - gradients_mib for name in ("lossfuse", "Liger")}
    budgets = {
        "half": scratch["lossfuse"] / 2,
        "a quarter": scratch["lossfuse"] / 4,
        "at Liger's peak": scratch["Liger"] - ROW_VECTORS_MIB,
    }
    for name, budget in budgets.items():
        add(f"lossfuse, {name}", _ours(int(budget * MIB)), budget_mib=budget)

    benchmark.group = head.name
    for name, times in benchmark.pedantic(measure.times_in_turns, (steps,)).items():
        figures[name].update(times)
    steps.clear()
    longer = head.inputs(times=10)
    for name in ("lossfuse", "lossfuse, at Liger's peak"):
        budget = figures[name].get("budget_mib")
        peak = measure.peak_mebibytes(_step(_ours(budget and int(budget * MIB)), longer))
        figures[name]["scratch_mib"] = figures[name]["peak_mib"] - gradients_mib
        figures[name]["tenfold_scratch_mib"] = peak - sum(each.nbytes for each in longer[:2]) / MIB
    benchmark.extra_info["contenders"] = figures
