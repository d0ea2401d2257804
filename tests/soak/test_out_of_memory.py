"""Running out of memory anywhere in a fused loss leaves its inputs intact, and the next step as it was."""

import gc
import itertools
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import readers
from tests.support.heads import flat_loss, gemm_count, head_inputs, head_loss, in_functional, peak_bytes, step
from tests.support.helpers import compiled_with_lossfuse, extended, operators
from thunder_lossfuse import explain


def _z_loss(z, y):
    return readers.z_loss(z.float(), y)[0]


def _z_loss_from_hidden(hidden, weight, bias, labels):
    return _z_loss(torch.nn.functional.linear(hidden, weight, bias), labels)


# The operator, whether it starts from hidden states, and the program.
PROGRAMS = {
    "cross-entropy": ("cross_entropy", False, lambda z, y: flat_loss(z.float(), y)),
    "z-loss": ("readout", False, _z_loss),
    "linear": ("linear_cross_entropy", True, head_loss),
    "linear, for each token": ("linear_cross_entropy", True, partial(head_loss, reduction="none")),
    "linear z-loss": ("linear_readout", True, _z_loss_from_hidden),
}


def _inputs(from_hidden, *sizes):
    *head, labels = head_inputs(*sizes, dtype=torch.bfloat16)
    return (*head, labels) if from_hidden else (torch.nn.functional.linear(*head).detach().requires_grad_(), labels)


def _failed_passes(fn, args, limits):
    """Runs a step under each limit, until one succeeds."""
    pristine, trained = [each.detach().clone() for each in args], [each for each in args if each.requires_grad]
    expected, failed = step(fn, *args), []
    for limit in limits:
        loss = None
        try:
            with limit():
                loss = fn(*args)
                torch.autograd.grad(loss, trained, torch.ones_like(loss))
            return failed
        except RuntimeError as error:  # nvFuser wraps torch's error in its own
            assert "out of memory" in f"{error} {error.__context__}"
        failed.append("forward" if loss is None else "backward")
        del loss
        assert all(map(torch.equal, args, pristine)) and all(each.grad is None for each in trained)
        assert all(map(torch.equal, step(fn, *args), expected))
    pytest.fail("no limit was large enough")


@contextmanager
def _with_free_memory(size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _assert_survives_real_limits(fn, args):
    step(fn, *args)
    gc.collect()
    peak, held = peak_bytes(lambda: step(fn, *args)), torch.cuda.memory_allocated()
    assert _failed_passes(fn, args, [partial(_with_free_memory, peak * eighths // 8) for eighths in range(24)])
    time.sleep(0.5)  # autograd's own thread may still wait for the GIL, to drop the last step's gradients
    gc.collect()
    assert torch.cuda.memory_allocated() <= held and peak_bytes(lambda: step(fn, *args)) == peak


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_gpu(gpu, name):
    operator, from_hidden, program = PROGRAMS[name]
    compiled = compiled_with_lossfuse(program)
    _assert_survives_real_limits(compiled, _inputs(from_hidden, (4096,), 512, 50257))
    (used,) = operators(compiled)
    assert used == operator or (used == operator.removeprefix("linear_") and "nvfuser" in explain(compiled))


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [None, 2**26])
def test_functional_on_a_gpu(budget):
    with torch.device("cuda"):
        args = _inputs(True, (4096,), 512, 50257)
        _assert_survives_real_limits(partial(in_functional, memory_budget=budget), args)


class _FailsAt(TorchDispatchMode):
    """Raises at the operation with this number, of those that may allocate."""

    def __init__(self, number):
        super().__init__()
        self._left = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self._left -= 1
            if self._left == -1:
                raise torch.OutOfMemoryError("out of memory")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("stride", [7, extended(1)])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith("linear")])
def test_at_any_operation_on_the_cpu(name, stride):
    operator, _, program = PROGRAMS[name]
    compiled, args = compiled_with_lossfuse(program), _inputs(True, (24,), 16, 43)
    gemms = partial(gemm_count, lambda: step(compiled, *args), len(args[0]), args[1])
    step(compiled, *args)
    before = gemms()
    failed = _failed_passes(compiled, args, (partial(_FailsAt, number) for number in itertools.count(0, stride)))
    assert set(failed) == {"forward", "backward"} and gemms() == before and operators(compiled) == [operator]
