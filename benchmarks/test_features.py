"""What a feature adds to a loss under each front end; Jensen-Shannon and TRL's heads against their peers."""

from functools import partial
from importlib import import_module

import pytest
import thunder
import torch
import torch.nn.functional as F

from benchmarks import measure
from benchmarks.features import (
    DISTILLATIONS,
    FEATURES,
    JENSEN_SHANNON,
    SEQUENCES,
    TRAINERS,
    jensen_shannon_peers,
    trl_divergence,
)
from thunder_lossfuse import defer_logits, explain, lossfuse_ex, patch_trl

pytestmark = pytest.mark.gpu


class Layer(torch.nn.Module):
    def forward(self, hidden, weight):
        return F.linear(hidden, weight)


def _in_eager(loss, inputs, dtype):
    """The loss and its gradients, a sequence at a time, as the whole logits in fp32 may not fit."""
    leaves = [each.detach().to(dtype if each.dtype is torch.bfloat16 else each.dtype) for each in inputs]
    trained = [leaf.requires_grad_() for leaf, each in zip(leaves, inputs, strict=True) if each.requires_grad]
    totals = [0.0] * (1 + len(trained))
    for row in range(SEQUENCES):
        is_own = [
            each.ndim > 1 and len(each) == SEQUENCES and not (each.requires_grad and each.ndim == 2) for each in leaves
        ]
        value = loss.program(
            F.linear, *(each[row : row + 1] if own else each for each, own in zip(leaves, is_own, strict=True))
        )
        found = value.detach(), *torch.autograd.grad(value, trained)
        totals = [total + each.float() for total, each in zip(totals, found, strict=True)]
    return [total.to(each.dtype) for total, each in zip(totals, found, strict=True)]


def _front_ends(loss):
    """Returns each one's function, and what explains it."""
    compiled = thunder.jit(partial(loss.program, F.linear), executors=[lossfuse_ex, *thunder.get_default_executors()])
    layer = defer_logits(layer := Layer(), head=layer)
    found = {"thunder.jit": (compiled, compiled), "defer_logits": (partial(loss.program, layer), layer)}
    return found | ({"functional": (loss.in_functional, None)} if loss.in_functional else {})


def _checked(loss, inputs, contenders):
    """Returns each one's step and figures. Ours are fused, and err at most twice as much as eager."""
    exact = _in_eager(loss, inputs, torch.float32)
    bounds = [2 * each + 1e-4 for each in measure.relative_errors(_in_eager(loss, inputs, torch.bfloat16), exact)]
    steps, figures = {}, {}
    for name, (function, explained) in contenders.items():
        steps[name] = step = measure.Step(function, inputs, [None])
        step()  # `defer_logits` and `patch_trl` plan from the step before
        errors = measure.relative_errors(step(), exact)
        figures[name] = {"errors": errors, "peak_mib": measure.peak_mebibytes(step)}
        if name.startswith(("thunder.jit", "defer_logits", "functional", "patch_trl")):
            assert all(error <= bound for error, bound in zip(errors, bounds, strict=True)), (name, errors, bounds)
        if explained is not None:
            assert "linear" in (table := explain(explained)) and "whole" not in table and "stays" not in table, table
        torch.cuda.empty_cache()
    return steps, figures


def _record(benchmark, group, steps, figures):
    benchmark.group = group
    for name, times in benchmark.pedantic(measure.times_in_turns, (steps,)).items():
        figures[name].update(times)
    benchmark.extra_info["contenders"] = figures


@pytest.fixture
def patched():
    """What stands for TRL's two functions."""
    assert patch_trl()
    utils, distillation = (import_module(f"trl.trainer.{name}") for name in ("utils", "distillation_trainer"))
    yield utils._ChunkedLogProbFunction, distillation.ChunkedDivergenceFunction
    patch_trl(False)


@pytest.mark.parametrize("name", FEATURES)
def test_feature(benchmark, name):
    steps, figures = {}, {}
    for suffix, loss in zip(("", ", without"), FEATURES[name][1:], strict=True):
        contenders = {front_end + suffix: each for front_end, each in _front_ends(loss).items()}
        own_steps, own_figures = _checked(loss, loss.inputs(), contenders)
        steps, figures = steps | own_steps, figures | own_figures
    _record(benchmark, name, steps, figures)


def test_jensen_shannon(benchmark, patched):
    others = jensen_shannon_peers() | {"patch_trl": trl_divergence(patched[1])}
    contenders = {name: (each, None) for name, each in others.items()} | _front_ends(JENSEN_SHANNON)
    _record(benchmark, "Jensen-Shannon", *_checked(JENSEN_SHANNON, JENSEN_SHANNON.inputs(), contenders))


@pytest.mark.parametrize("name", TRAINERS)
def test_trainers_head(benchmark, patched, name):
    trainer = TRAINERS[name]
    inputs, functions = (
        trainer.inputs(),
        {"TRL": import_module("trl.kernels").ChunkedLogProbFunction, "patch_trl": patched[0]},
    )
    upstream = None if trainer.is_mean else torch.randn(inputs[2].shape, device="cuda")
    steps = {key: measure.Step(trainer.step(each), inputs, [upstream]) for key, each in functions.items()}
    _record_beside_trl(benchmark, name, steps)


@pytest.mark.parametrize("name", DISTILLATIONS)
def test_distillation_head(benchmark, patched, name):
    inputs, beta = JENSEN_SHANNON.inputs(), DISTILLATIONS[name]
    functions = {
        "TRL": import_module("trl.kernels.chunked_divergence").ChunkedDivergenceFunction,
        "patch_trl": patched[1],
    }
    steps = {key: measure.Step(trl_divergence(each, beta), inputs, [None]) for key, each in functions.items()}
    _record_beside_trl(benchmark, name, steps)


def _record_beside_trl(benchmark, name, steps):
    steps["patch_trl"]()
    theirs, ours = (step() for step in steps.values())
    assert all(
        error < 0.01 or not each.any()
        for error, each in zip(measure.relative_errors(ours, [*map(torch.Tensor.float, theirs)]), theirs, strict=True)
    )
    del theirs, ours
    _record(benchmark, name, steps, {key: {"peak_mib": measure.peak_mebibytes(step)} for key, step in steps.items()})
