"""A linear layer and its cross-entropy under every contender."""

from functools import partial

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


def _step(head, function, inputs):
    return measure.Step(head.as_called(function), inputs, [head.loss_scale()])


def _floors(head, inputs):
    """What no head can beat, and what no function can under `thunder.jit`."""
    empty = thunder.jit(torch.sum), (torch.ones(1, device="cuda", requires_grad=True),)
    return {"GEMMs": measure.Step(*head.bare_gemms(inputs), [None]), "Thunder, empty": measure.Step(*empty, [None])}


def _budgets(scratch):
    shares = {name: scratch["lossfuse"] / part for name, part in (("half", 2), ("a quarter", 4), ("an eighth", 8))}
    return shares | {"at Liger's peak": max(1, scratch["Liger"] - ROW_VECTORS_MIB)}


def _errors(results, exact, labels):
    """The rows of classes that are no label show the softmax's small terms."""
    is_unlabelled = torch.ones(len(exact[2]), dtype=torch.bool, device="cuda").index_fill(0, labels[labels >= 0], False)
    errors = measure.relative_errors(*((*each, each[2][is_unlabelled]) for each in (results, exact)))
    return dict(zip(("loss", "hidden", "weight", "unlabelled"), errors, strict=True))


@pytest.mark.parametrize("head", heads.HEADS, ids=lambda head: head.name)
def test_head(benchmark, head):
    torch.compiler.reset()
    inputs = head.inputs()
    wide = *(each.detach().float().requires_grad_() for each in inputs[:2]), inputs[2]
    exact = measure.Step(heads.loss, wide, [head.loss_scale()])()
    gradients_mib = sum(each.nbytes for each in inputs[:2]) / MIB
    steps, figures = {}, {}

    def add(name, function, **extra):
        steps[name] = step = _step(head, function, inputs)
        errors = _errors(step(), exact, inputs[2])
        figures[name] = {"errors": errors, "peak_mib": measure.peak_mebibytes(step), **extra}
        if name.startswith("lossfuse"):
            assert all(errors[part] <= 2 * figures["eager"]["errors"][part] + 1e-6 for part in errors), (name, errors)
            assert "functional" in name or "linear, upcast" in explain(function)

    add("eager", heads.loss)
    add("torch.compile", torch.compile(heads.loss, dynamic=False))
    if head.autocast is not torch.bfloat16:  # there its backward pass hands nvFuser an fp16 weight, and raises
        add("Thunder", thunder.jit(heads.loss))
    for name, function in ({} if head.autocast else heads.libraries()).items():
        add(name, function)
    add("lossfuse", _ours())
    add("lossfuse, functional", functional.linear_cross_entropy)
    budgets = (
        {} if head.autocast else _budgets({name: each["peak_mib"] - gradients_mib for name, each in figures.items()})
    )
    for name, budget in budgets.items():
        add(f"lossfuse, {name}", _ours(int(budget * MIB)), budget_mib=budget)
    if budgets:
        lean = partial(functional.linear_cross_entropy, memory_budget=int(budgets["an eighth"] * MIB))
        add("lossfuse, functional, an eighth", lean, budget_mib=budgets["an eighth"])

    benchmark.group = head.name
    for name, times in benchmark.pedantic(measure.times_in_turns, (steps | _floors(head, inputs),)).items():
        figures.setdefault(name, {}).update(times)
    steps.clear()
    for name in ("lossfuse", "lossfuse, at Liger's peak") if budgets else ():
        longer, budget = head.inputs(times=10), figures[name].get("budget_mib")
        peak = measure.peak_mebibytes(_step(head, _ours(budget and int(budget * MIB)), longer))
        figures[name]["scratch_mib"] = figures[name]["peak_mib"] - gradients_mib
        figures[name]["tenfold_scratch_mib"] = peak - sum(each.nbytes for each in longer[:2]) / MIB
    benchmark.extra_info["contenders"] = figures
