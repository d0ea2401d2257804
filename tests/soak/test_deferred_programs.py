"""Seeded programs around a deferred head see the values and the gradients that they see in eager."""

import itertools
from unittest import mock

import pytest
import torch

from tests.soak.deferred_programs import Program
from tests.support.helpers import FloatMeansDouble
from thunder_lossfuse import defer_logits, explain
from thunder_lossfuse._deferred.hooks import deferrals
from thunder_lossfuse._deferred.step_log import StepLog

# By default, and in the soak.
PROGRAMS = {"cpu": (200, 5000), "cuda": (16, 200)}
A_TEST = {"cpu": 50, "cuda": 1}  # on a GPU, each new mix of readers compiles a kernel

_SETBACK_NOW = StepLog.setback_now

pytestmark = pytest.mark.filterwarnings("ignore")


def _groups():
    for device, (by_default, count) in PROGRAMS.items():
        for start in range(0, count, A_TEST[device]):
            marks = [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.extended] * (start >= by_default)
            yield pytest.param(device, start, marks=marks)


def accepted_by_eager(seed):
    """Returns the seed's first program that eager runs to finite results, and what it has seen."""
    for attempt in itertools.count():
        program = Program(f"{seed} {attempt}")
        try:
            seen, _ = program.run()
            if "checkpoint" in program.source:  # inside one, eager does not notice a write to what it has saved
                program.run(checkpoint=lambda part, hidden, **_: part(hidden))
            with FloatMeansDouble():
                exact, _ = program.run(dtype=torch.float64)
        except (RuntimeError, IndexError, TypeError, ValueError, AttributeError):
            continue
        is_finite = all(each is None or each.isfinite().all() for each in seen)
        if is_finite and [each is None for each in seen] == [each is None for each in exact]:
            return program, seen, exact


def assert_as_in_eager(program, eager, exact):
    """Returns whether a head was fused. The bound is four times eager's error, which is partly luck here."""
    ours, heads = program.run(lambda head: defer_logits(head, head=head, memory_budget=program.budget))
    has_fp32 = program.dtype is torch.float32 or "float()" in program.source
    floor = 0.03 if program.has_autocast else 1e-4 if has_fp32 else 1e-10
    has_setbacks = StepLog.setback_now is _SETBACK_NOW and any(
        own.log.setbacks for head in heads for _, own in deferrals(head)
    )
    # After a setback eager may run one of two equal heads. Their roundings then no longer cancel in a divergence.
    least_norm = 0.6 if has_setbacks else 0.5
    assert len(ours) == len(eager)
    for place, (actual, expected, right) in enumerate(zip(ours, eager, exact, strict=True)):
        if actual is None or expected is None or not expected.is_floating_point():
            torch.testing.assert_close(actual, expected, msg=f"result {place}: {actual} is not {expected}")
            continue
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), place
        error, eagers = (torch.dist(each.double(), right) for each in (actual, expected))
        assert error <= 4 * eagers + floor * (right.norm() + least_norm), (place, actual, expected)
    if has_setbacks:
        with mock.patch.object(StepLog, "setback_now", return_value=None):  # eager may have run all later steps
            return assert_as_in_eager(program, eager, exact)
    return "linear" in explain(heads[0])


@pytest.mark.parametrize(("device", "start"), list(_groups()))
def test_random_programs(device, start):
    fused = []
    for seed in range(start, start + A_TEST[device]):
        with torch.device(device):
            program, *references = accepted_by_eager(seed)
            try:
                fused.append(assert_as_in_eager(program, *references))
            except Exception as error:
                raise AssertionError(f"seed {seed}, in {program.dtype}:\n{program.source}") from error
    assert sum(fused) >= len(fused) // 2
