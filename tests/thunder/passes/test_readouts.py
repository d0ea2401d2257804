"""Whatever reads the logits only through statistics of their rows becomes one operation."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import readers
from tests.support.helpers import (
    assert_matches_eager,
    check,
    chunked_calls,
    compiled_with_lossfuse,
    extended,
    operators,
)
from tests.support.readers import (
    ONLY_FROM_HIDDEN,
    WITH_A_TEACHER,
    WITH_LABELS,
    from_hidden,
    from_logits,
    inputs,
    logit_inputs,
)
from thunder_lossfuse import explain

PROGRAMS = WITH_LABELS | WITH_A_TEACHER


@pytest.mark.parametrize("name", [extended(each) if re.search("loop|in parts", each) else each for each in PROGRAMS])
def test_from_logits(device, name):
    check(from_logits(PROGRAMS[name]), *logit_inputs()[: 2 if name in WITH_LABELS else 3], uses="readout", scale=1.0)


@pytest.mark.parametrize("name", [*PROGRAMS, *ONLY_FROM_HIDDEN])
def test_from_hidden_states(default_device, name):
    args = inputs()[: 7 if name in WITH_A_TEACHER else 4]
    check(from_hidden((PROGRAMS | ONLY_FROM_HIDDEN)[name]), *args, uses="linear_readout", scale=1.0)


@pytest.mark.parametrize("name", ["DPO", "logged entropy", "predictions", "a mask and cross-entropy", "Jensen-Shannon"])
def test_under_thunderfx(default_device, name):
    args = inputs()[: 4 if name in WITH_LABELS else 7]
    check(from_hidden(PROGRAMS[name]), *args, uses="linear_readout", via="thunderfx", scale=1.0)


@pytest.mark.parametrize(
    ("name", "dtype", "budget"),
    [
        extended("z-loss and accuracy", torch.bfloat16, 4000),
        ("mixup with smoothing", torch.float16, 4000),
        extended("PPO with an entropy bonus", torch.float64, 30_000),
        ("a mask and cross-entropy", torch.bfloat16, 4000),
        ("reverse KL", torch.float32, 30_000),
    ],
)
def test_chunks_and_blocks_of_classes(chunk_device, as_a_large_head, name, dtype, budget):
    rows = (32 if chunk_device == "cuda" else 4, 7)  # enough to average out the GPU's second rounding of the logits
    args = inputs(rows, 203, dtype)[: 4 if name in WITH_LABELS else 7]
    check(from_hidden(PROGRAMS[name]), *args, uses="linear_readout", budget=budget, norm=2)


def test_a_teachers_given_logits_beside_the_students_hidden_states(chunk_device, as_a_large_head):
    def fn(y, h, w, b, t):
        return readers.shifted_distillation(F.linear(h, w, b), y, t)

    check(fn, *inputs()[:4], logit_inputs()[2], uses="linear_readout", budget=4000, scale=1.0)


@pytest.mark.parametrize("freezes", ["no_grad", "detach"])
def test_a_teacher_whose_parameters_need_a_gradient(default_device, via, freezes):
    def fn(y, h, w, b, *teacher):
        with torch.set_grad_enabled(freezes != "no_grad"):
            t = F.linear(*teacher)
        return readers.distillation_and_labels(F.linear(h, w, b), y, t if freezes == "no_grad" else t.detach())

    y, *heads = inputs()
    check(fn, y, *(each.requires_grad_() for each in heads), uses="linear_readout", via=via, scale=1.0)


def test_a_policy_and_its_reference(default_device, via):
    def fn(y, h, w, b, *reference):
        with torch.no_grad():
            before = readers.log_probs(F.linear(*reference), y)
        return -F.logsigmoid((readers.log_probs(F.linear(h, w, b), y) - before).sum(-1)).mean()

    compiled = check(fn, *inputs(), uses=["linear_readout"] * 2, via=via, scale=1.0)
    assert len(chunked_calls(compiled)) == 3  # the reference has no backward pass


@pytest.mark.parametrize("name", ["DPO", "a mask and cross-entropy"])
def test_autocast(default_device, via, name):
    fn, autocast = from_hidden(PROGRAMS[name]), torch.autocast(default_device, torch.bfloat16)
    compiled = compiled_with_lossfuse(fn, via)
    assert_matches_eager(autocast(compiled), autocast(fn), *inputs()[: 4 if name in WITH_LABELS else 7], norm=2)
    assert operators(compiled) == ["linear_readout"]


def test_a_checkpoint(default_device, via):
    def fn(*args):
        return checkpoint(from_hidden(readers.log_probs), *args, use_reentrant=False).square().sum()

    check(fn, *inputs()[:4], uses="linear_readout", via=via, scale=1.0)


def test_explain_lists_the_readers():
    compiled = check(from_hidden(readers.z_loss), *inputs()[:4], uses="linear_readout", scale=1.0)
    assert re.search(r"cross_entropy +heads.py:\d+ +1 +linear, view, logsumexp, argmax +torch\n", explain(compiled))


def test_readers_before_and_after_a_change_in_place(default_device):
    def program(z, y):
        first = z.detach().logsumexp(-1)
        z.mul_(2.0)
        return first + readers.at(z.log_softmax(-1), y)

    check(from_hidden(program), *inputs()[:4], uses="linear_readout", scale=1.0)


def _labels_from_a_reader(z, y, t):
    return readers.at(z.log_softmax(-1), z.argmax(-1))


def _three_temperatures(z, y, t):
    return sum((z / temperature).logsumexp(-1) for temperature in (1.0, 2.0, 3.0))


# What is left of each program, and the reason that `explain` gives.
SEPARATE = {
    "the logits are returned": (lambda z, y, t: (readers.log_probs(z, y), z), ["readout"], "the logits are returned"),
    "another reader": (lambda z, y, t: readers.log_probs(z, y) + z.amin(-1), ["readout"], r"one reader \(amin\)"),
    "the log-probabilities are returned": (
        lambda z, y, t: (readers.at(p := z.log_softmax(-1), y), p),
        ["log_softmax"],
        "its result is also used elsewhere",
    ),
    "a teacher that learns": (lambda z, y, t: readers.token_kl(z, t), ["kl_div"], "Detach the teacher"),
    "another row of the teacher": (
        lambda z, y, t: readers.token_kl(z[:, 1:], t[:, :-1].detach()),
        ["kl_div"],
        "otherwise than the teacher's",
    ),
    "three temperatures": (_three_temperatures, ["logsumexp"] * 3, "more than two temperatures"),
    "labels from a reader": (_labels_from_a_reader, ["log_softmax"], "one reader needs another's result"),
    "a softmax over the tokens": (lambda z, y, t: readers.at(z.log_softmax(1), y), ["log_softmax"], ""),
    "a mask over the classes": (
        lambda z, y, t: (z.softmax(-1) * z.log_softmax(-1) * (t > 0)).sum(-1),
        ["softmax", "log_softmax"],
        "",
    ),
}


@pytest.mark.parametrize("name", SEPARATE)
def test_what_stays_separate(name):
    program, uses, reason = SEPARATE[name]
    y, *heads = inputs()
    compiled = check(from_hidden(program), y, *(each.requires_grad_() for each in heads), uses=uses, scale=1.0)
    assert re.search(reason, explain(compiled))
