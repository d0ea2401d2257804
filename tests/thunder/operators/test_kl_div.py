import math

import pytest
import torch
import torch.nn.functional as F
from thunder.core import prims
from torch import nn

from tests.support.helpers import DTYPES, backward_prims, check, distribution, leaf, saved_for_backward

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides", "ignore:size_average")
REDUCTIONS = ["none", "sum", "mean", "batchmean"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("log_target", [False, True])
def test_both_gradients(device, reduction, log_target):
    def loss(x, t):
        return F.kl_div(x, t, reduction=reduction, log_target=log_target)

    target = distribution(3, 4, 9)
    check(loss, leaf(3, 4, 9), (target.log() if log_target else target).requires_grad_(), uses="kl_div", scale=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(device, dtype):
    target = distribution(8, 100, dtype=dtype).requires_grad_()
    check(lambda x, t: F.kl_div(x, t, reduction="batchmean"), leaf(8, 100, dtype=dtype), target, uses="kl_div", scale=1)


@pytest.mark.parametrize("shapes", [((4, 5), (5,)), ((5,), (4, 5)), ((4, 1), (3, 1, 5)), ((), (4,)), ((), ())])
@pytest.mark.parametrize("reduction", ["none", "batchmean"])
def test_broadcasting(device, shapes, reduction):
    target = torch.rand(shapes[1], dtype=torch.float64, requires_grad=True)
    check(lambda x, t: F.kl_div(x, t, reduction=reduction), leaf(*shapes[0]), target, uses="kl_div", scale=1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, t: torch.kl_div(x, t),
        lambda x, t: torch.kl_div(x, t, 1),
        lambda x, t: torch.kl_div(x, t, 2, log_target=True),
        lambda x, t: F.kl_div(input=x, target=t, size_average=False),
        lambda x, t: F.kl_div(x, t, reduce=False, reduction="batchmean"),
        nn.KLDivLoss(reduction="batchmean"),
    ],
)
def test_spellings(fn, via):
    check(fn, leaf(4, 5), distribution(4, 5), uses="kl_div", via=via, scale=1)


@pytest.mark.parametrize("reduction", ["none", "batchmean"])
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("from_logits", ["input", "target", "both"])
def test_softmax_fuses(device, from_logits, log_target, reduction):
    def loss(s, t):
        if from_logits != "target":
            s = s.log_softmax(1)
        if from_logits != "input":
            t = t.log_softmax(1) if log_target else t.softmax(1)
        return F.kl_div(s, t, reduction=reduction, log_target=log_target)

    teacher = torch.rand(3, 11, 2, requires_grad=True) if from_logits == "input" else leaf(3, 11, 2)
    check(loss, leaf(3, 11, 2), teacher, uses="kl_div", scale=1)


def test_distillation_saves_only_the_narrow_logits(device, separate_readers, via):
    def loss(student, teacher):
        log_q, p = F.log_softmax(student.float() / 2, -1), F.softmax(teacher.detach().float() / 2, -1)
        return F.kl_div(log_q, p, reduction="batchmean") * 4

    student, teacher = leaf(8, 200, dtype=torch.bfloat16), leaf(8, 200, dtype=torch.bfloat16)
    compiled = check(loss, student, teacher, uses="kl_div", via=via, scale=1)
    if via == "jit":
        assert saved_for_backward(compiled, at_least=200) == [torch.bfloat16, torch.bfloat16]
        assert not any(bsym.sym is prims.sum for bsym in backward_prims(compiled))


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("masked", ["student", "teacher", "both"])
def test_masked_classes(device, masked, log_target, reduction):
    def loss(s, t):
        target = t.log_softmax(-1) if log_target else t.softmax(-1)
        return F.kl_div(s.log_softmax(-1), target, reduction=reduction, log_target=log_target)

    student, teacher = torch.randn(2, 3, 6)
    for name, logits in (("student", student), ("teacher", teacher)):
        if masked in (name, "both"):
            logits[0, 1:3] = -math.inf
    check(loss, student.requires_grad_(), teacher, uses="kl_div", scale=1)


def test_a_broadcast_target_fuses_with_the_input(device):
    def loss(s, t):
        return F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="sum")

    check(loss, leaf(4, 6), leaf(1, 6), uses=["softmax", "kl_div"], scale=1)


def test_softmaxes_along_different_dims_fuse_only_one():
    def loss(s, t):
        return F.kl_div(s.log_softmax(0), t.softmax(1), reduction="sum")

    check(loss, leaf(5, 5), leaf(5, 5), uses=["softmax", "kl_div"], scale=1)


@pytest.mark.parametrize("log_target", [False, True])
def test_the_other_kind_of_softmax_is_not_absorbed(log_target):
    def loss(s, t):
        target = t.softmax(-1) if log_target else -t.log_softmax(-1)
        return F.kl_div(s.softmax(-1), target, reduction="sum", log_target=log_target)

    uses = ["softmax" if log_target else "log_softmax", "softmax", "kl_div"]
    check(loss, leaf(4, 5), leaf(4, 5), uses=uses, scale=1)
