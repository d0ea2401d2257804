"""The GEMMs, the kernel launches and the memory of several readers."""

from functools import partial

import pytest
import torch

from tests.support import readers
from tests.support.heads import gemm_count, peak_bytes, step
from tests.support.helpers import compiled_with_lossfuse, kernel_calls, operators
from tests.support.readers import from_hidden, inputs, logit_inputs, masked_mean, token_kl

pytestmark = pytest.mark.usefixtures("as_a_large_head")


def _without_biases(args):
    return [None if place in (3, 6) else each for place, each in enumerate(args)]


# The GEMMs over the rows that have a label, and over the others. The teacher's count 1.5, as it is so much wider.
GEMMS = {
    "z-loss": (lambda z, y, t: readers.z_loss(z, y)[0], 3, 3),
    "cross-entropy and entropy": (lambda z, y, t: sum(readers.logged_entropy(z, y)), 3, 1),
    "a masked mean of log-probabilities": (lambda z, y, t: masked_mean(readers.log_probs(z, y), y), 3, 1),
    "a clipped policy": (lambda z, y, t: readers.clipped_policy(z, y), 4, 1),
    "distillation": (lambda z, y, t: token_kl(z, t).mean(), 4.5, 4.5),
    "masked distillation": (readers.distillation_and_labels, 4.5, 2.5),
}


@pytest.mark.parametrize("name", GEMMS)
def test_the_gemms(default_device, name):
    program, with_label, without = GEMMS[name]
    args, compiled = _without_biases(inputs()), compiled_with_lossfuse(from_hidden(program))
    torch.testing.assert_close(step(compiled, *args), step(from_hidden(program), *args))
    labelled = int((args[0] >= 0).sum())
    expected = with_label * labelled + without * (args[0].numel() - labelled)
    assert gemm_count(partial(step, compiled, *args), 1, args[2]) == expected


def test_one_kernel_gives_the_values_and_prepares_the_gradient(kernel_device):
    compiled, (z, y, _) = compiled_with_lossfuse(readers.z_loss), logit_inputs()
    torch.testing.assert_close(*(step(lambda z, fn=fn: fn(z, y)[0], z) for fn in (compiled, readers.z_loss)))
    forward, backward = kernel_calls(compiled)
    assert forward.kwargs["prepare"] and backward.kwargs["prepared"] is not None


@pytest.mark.parametrize("program", [readers.distillation_and_labels, lambda z, y, t: readers.log_probs(z, y)])
def test_the_scratch_memory_keeps_the_budget(default_device, program):
    compiled, budget = compiled_with_lossfuse(from_hidden(program), budget=2**21), 2**21
    for rows in (64, 320):
        args = _without_biases(inputs((rows,), 8191))
        run = partial(step, compiled, *args)
        run()
        beside = 256 * rows + (2**18 if default_device == "cpu" else 0)  # row vectors, and the CPU's smallest pieces
        assert peak_bytes(run) - args[1].nbytes - args[2].nbytes <= budget + beside
    assert operators(compiled) == ["linear_readout"]
