"""`torch.nn.functional.linear_cross_entropy`, and `topk`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.heads import FUSED, head_inputs
from tests.support.helpers import check, compiled_with_lossfuse, distribution

needs_the_function = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")


def loss(hidden, weight, bias, labels, **named):
    return F.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, **named)


@needs_the_function
@pytest.mark.filterwarnings("error:linear_cross_entropy")
@pytest.mark.parametrize(("reduction", "has_options"), [("mean", False), ("sum", True), ("none", True)])
def test_linear_cross_entropy(default_device, via, reduction, has_options):
    options = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True) if has_options else None
    fn = partial(loss, reduction=reduction, options=options)
    check(fn, *head_inputs(), uses=FUSED, via=via, scale=1.0)


@needs_the_function
def test_its_module_under_autocast(default_device):
    hidden, _, _, labels = head_inputs()
    module = torch.nn.LinearCrossEntropyLoss(16, 43, ignore_index=3, label_smoothing=0.1)
    with torch.autocast(default_device, torch.bfloat16):
        compiled, args = compiled_with_lossfuse(module), (hidden, labels.clamp(min=3))
        torch.testing.assert_close(compiled(*args), module(*args), rtol=1e-2, atol=0)


@needs_the_function
def test_its_forms_that_keep_their_logits(default_device):
    hidden, weight, bias, _ = head_inputs(classes=42)
    soft = partial(loss, options=torch.nn.LinearCrossEntropyOptions())
    check(soft, hidden, weight, bias, distribution(24, 42), uses="soft_cross_entropy", scale=1.0)
    positions = weight.detach().view(7, 6, 16).requires_grad_(), bias.detach().view(7, 6).requires_grad_()
    check(loss, hidden, *positions, torch.randint(7, (24, 6)), uses="cross_entropy", scale=1.0)
    with pytest.raises(RuntimeError, match="dimensionality 1 or 2"):
        compiled_with_lossfuse(loss)(*head_inputs((2, 3)))


def test_the_result_of_topk_has_eagers_names():
    x, compiled = torch.randn(3, 9), compiled_with_lossfuse(lambda x, k: (torch.topk(x, k).values, x.topk(k=k, dim=0)))
    for k in (2, 3):
        values, both = compiled(x, k)
        torch.testing.assert_close((values, *both), (x.topk(k).values, *x.topk(k, 0)))
