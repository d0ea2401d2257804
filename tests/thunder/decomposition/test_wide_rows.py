"""Real vocabularies. nvFuser schedules wide rows differently, and smoothing with class weights cuts them up."""

import math

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.helpers import check, kernel_calls, leaf

CLASSES = 128256


def rows_on(device):
    return 256 if device == "cuda" else 4


def smoothed(x, y, w, reduction="mean"):
    return F.cross_entropy(x if x.dtype == w.dtype else x.float(), y, w, reduction=reduction, label_smoothing=0.3)


@pytest.mark.parametrize(
    ("classes", "dtype", "in_blocks"),
    [
        (CLASSES, torch.bfloat16, True),
        (151936, torch.float16, True),
        (32000, torch.float32, True),
        (50257, torch.bfloat16, False),
    ],
)
def test_smoothing_with_class_weights(wide_device, classes, dtype, in_blocks):
    y = torch.randint(classes, (rows_on(wide_device),))
    y[1] = -100
    x, weight = leaf(len(y), classes, dtype=dtype), torch.rand(classes) + 0.1
    compiled = check(smoothed, x, y, weight, uses="cross_entropy")
    assert ("lossfuse_view_as_blocks" in str(thunder.last_traces(compiled)[-1])) == (
        in_blocks and not kernel_calls(compiled)
    )

    # The gradient at the labels is so much larger than the rest that a bound on the largest error says little.
    exact = x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(smoothed(exact, y, weight.double()) * 1024, exact)
    (actual,) = torch.autograd.grad(compiled(x, y, weight) * 1024, x)
    typical = expected.abs().median().item()
    torch.testing.assert_close(
        actual.double(), expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-4 * typical + 6e-8
    )


def test_blocks_that_are_masked_or_far_apart(device):
    x = torch.randn(5, CLASSES)
    x[0, :100000] = x[1, 5] = x[2] = -math.inf
    x[0] -= 200
    x[3, 60000:] += 1e4
    x[4] = 1e8
    args = x.requires_grad_(), torch.full((5,), CLASSES - 1), torch.rand(CLASSES) + 0.1
    for row in range(5):
        check(lambda *args: smoothed(*args, "none"), args[0][row : row + 1], args[1][:1], args[2], uses="cross_entropy")


def _flat(x, y, w=None, **options):
    return F.cross_entropy(x.float().reshape(-1, CLASSES), y.reshape(-1), w, **options)


def _distill(x, t, reduction):
    return F.kl_div((x.float() / 2).log_softmax(-1), (t.float() / 2).softmax(-1), reduction=reduction)


PROGRAMS = {
    "shift": (["cross_entropy"], lambda x, y, w, t: _flat(x[:, :-1], y[:, 1:], w, reduction="none")),
    "shift, smoothed": (["cross_entropy"], lambda x, y, w, t: _flat(x[:, :-1], y[:, 1:], w, label_smoothing=0.1)),
    "smoothed": (["cross_entropy"], lambda x, y, w, t: _flat(x, y, label_smoothing=0.1)),
    "temperature": (["cross_entropy"], lambda x, y, w, t: _flat(x / 2, y, w, label_smoothing=0.1)),
    "soft cap": (["cross_entropy"], lambda x, y, w, t: _flat(30 * torch.tanh(x.float() / 30), y)),
    "z-loss": (["readout"], lambda x, y, w, t: _flat(x, y) + x.float().logsumexp(-1).mean()),
    "accuracy": (["readout"], lambda x, y, w, t: (_flat(x, y), (x.argmax(-1) == y).float().mean())),
    "probabilities": (["soft_cross_entropy"], lambda x, y, w, t: F.cross_entropy(x[0].float(), t[0].float().abs())),
    "distillation": (["readout"], lambda x, y, w, t: _distill(x, t, "batchmean") + _flat(x, y)),
    "per-token KL": (["readout"], lambda x, y, w, t: _distill(x, t, "none").sum(-1)),
    "log-probabilities": (["readout"], lambda x, y, w, t: readers.log_probs(x.float(), y)),
    "entropy bonus": (["readout"], lambda x, y, w, t: _flat(x, y) - 0.1 * readers.entropy(x.float()).mean()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(wide_device, name):
    uses, fn = PROGRAMS[name]
    shape = (2, rows_on(wide_device), CLASSES)
    teacher = torch.randn(shape, dtype=torch.bfloat16)
    args = leaf(*shape, dtype=torch.bfloat16), torch.randint(CLASSES, shape[:2]), torch.rand(CLASSES) + 0.1, teacher
    check(fn, *args, uses=uses)
