"""Heads whose time is the host's: the Python calls of a warm step, and `defer_logits` against eager at any size."""

import itertools
from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F

from benchmarks import heads, measure
from benchmarks.test_features import Layer
from thunder_lossfuse import defer_logits, explain, functional, lossfuse_ex

pytestmark = pytest.mark.gpu

SMALL = heads.Head("small", 1024, 256, 32000, ignored=0.3)
SHORT_STEPS = [SMALL, *(head for head in heads.HEADS if head.name in ("lce-bert", "lce-short"))]
# The loss's dtype, the base-2 logarithm of the number of logits, and the hidden size.
SIZES = [
    *itertools.product(["float32"], (20, 23, 25, 26, 27, 28, 30, 33), (256, 2048)),
    *itertools.product(["bfloat16"], (27, 28, 29), (256, 2048)),
]


def _with_head(head, hidden, weight, labels, upcasts=True):
    logits = head(hidden, weight)
    return F.cross_entropy(logits.float() if upcasts else logits, labels)


def _deferred(**options):
    return defer_logits(layer := Layer(), head=layer, **options)


def _timed(benchmark, group, functions, inputs, others=None):
    steps = {name: measure.Step(function, inputs, [None]) for name, function in functions.items()}
    expected, figures = [result.float() for result in steps["eager"]()], {}
    for name, step in steps.items():
        assert max(measure.relative_errors(step(), expected)) < 0.02, name
        step()
        figures[name] = {"peak_mib": measure.peak_mebibytes(step), "calls": measure.python_calls(step)}
    benchmark.group, benchmark.extra_info["contenders"] = group, figures
    for name, time in benchmark.pedantic(measure.wall_in_turns, (steps | (others or {}),)).items():
        figures.setdefault(name, {})["wall_ms"] = time
    return figures


@pytest.mark.parametrize("head", SHORT_STEPS, ids=lambda head: head.name)
def test_a_short_step(benchmark, head):
    inputs, fused = head.inputs(), _deferred(memory_budget=8 * head.tokens * head.classes)  # less than eager takes
    functions = {
        "eager": heads.loss,
        "torch.compile": torch.compile(heads.loss, dynamic=False),
        "functional": functional.linear_cross_entropy,
        "thunder.jit": thunder.jit(heads.loss, executors=[lossfuse_ex, *thunder.get_default_executors()]),
        "defer_logits": partial(_with_head, _deferred()),
        "defer_logits, fused": partial(_with_head, fused),
    }
    _timed(benchmark, head.name, functions, inputs, {"GEMMs": measure.Step(*head.bare_gemms(inputs), [None])})
    assert "whole" not in explain(fused)


@pytest.mark.parametrize(("dtype", "logits", "width"), SIZES)
def test_defer_logits_against_eager(benchmark, dtype, logits, width):
    classes, loss = 2 ** min(logits // 2 + 2, 17), partial(_with_head, upcasts=dtype == "float32")
    inputs, head = heads.Head("", 2**logits // classes, width, classes).inputs(), _deferred()
    eager = partial(loss, Layer())
    if 14 * 2**logits > torch.cuda.get_device_properties().total_memory:
        eager = partial(_in_parts, eager)
    functions = {"eager": eager, "defer_logits": partial(loss, head)}
    figures = _timed(benchmark, f"2^{logits}, {width}, {dtype}", functions, inputs)
    figures["defer_logits"]["is_fused"] = "whole" not in explain(head)
    torch.cuda.empty_cache()


def _in_parts(loss, hidden, weight, labels):
    """For logits of which the GPU cannot hold all that eager makes at once."""
    return (
        sum(loss(own, weight, its_labels) for own, its_labels in zip(hidden.chunk(8), labels.chunk(8), strict=True)) / 8
    )
