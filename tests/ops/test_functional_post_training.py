"""`log_probs`, `linear_log_probs` and `linear_kl_div` of `functional`, in eager and under each compiler."""

from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import thunderfx

from tests.support import helpers, readers
from tests.support.heads import FUSED, step, tune
from tests.support.helpers import assert_matches_eager, chunked_calls, operators
from tests.support.readers import at, inputs, logit_inputs, token_kl, wide
from thunder_lossfuse import functional
from thunder_lossfuse._ops.definitions import Inputs, Settings

THUNDER = {"jit": thunder.jit, "thunderfx": thunderfx}


def plain_log_probs(z, y):
    return at(F.log_softmax(wide(z) / 0.7, -1), y).masked_fill(y < 0, 0.0)


def our_log_probs(z, y):
    return functional.log_probs(z, y, temperature=0.7)


def plain_linear_log_probs(y, h, w, b):
    return plain_log_probs(3 * torch.tanh(wide(F.linear(h, w, b)) / 3), y)


def our_linear_log_probs(y, h, w, b):
    return functional.linear_log_probs(h, w, y, linear_bias=b, temperature=0.7, softcap=3.0)


def plain_kl(y, *heads, reverse=False, reduction="mean"):
    def program(z, y, t):
        losses = (token_kl(t.detach(), z) if reverse else token_kl(z, t.detach())) * (y >= 0)
        return losses if reduction == "none" else losses.sum() / ((y >= 0).sum() if reduction == "mean" else 1)

    return readers.from_hidden(program)(y, *heads)


def our_kl(y, h, w, b, teacher_h, teacher_w, teacher_b, **options):
    given = {"linear_bias": b, "teacher_bias": teacher_b, "mask": y >= 0, "temperature": 2.0}
    return functional.linear_kl_div(h, w, teacher_h, teacher_w, **given, **options)


# Ours, the plain program, the arguments for some rows, and the operator under Thunder.
CALLS = {
    "log_probs": (our_log_probs, plain_log_probs, lambda *args: logit_inputs(*args)[:2], "cross_entropy"),
    "linear_log_probs": (our_linear_log_probs, plain_linear_log_probs, lambda *args: inputs(*args)[:4], FUSED),
    "linear_kl_div": (our_kl, plain_kl, inputs, "linear_readout"),
}


@pytest.mark.parametrize(("rows", "dtype"), [((4, 5), torch.bfloat16), ((7,), torch.float32), ((), torch.float64)])
@pytest.mark.parametrize("name", CALLS)
def test_eager(default_device, name, rows, dtype):
    ours, plain, arguments, _ = CALLS[name]
    assert_matches_eager(ours, plain, *arguments(rows, 43, dtype), norm=2, scale=1.0)


@pytest.mark.parametrize("name", CALLS)
def test_torch_compile(default_device, name):
    ours, plain, arguments, _ = CALLS[name]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (5, 9):
        assert_matches_eager(compiled, plain, *arguments((4, length)), scale=1.0)


@pytest.mark.parametrize("name", CALLS)
def test_under_thunder(default_device, via, name):
    ours, plain, arguments, operator = CALLS[name]
    compiled = THUNDER[via](ours)
    assert_matches_eager(compiled, plain, *arguments((4, 5), 43, torch.bfloat16), norm=2)
    assert operators(compiled) == [operator]


@pytest.mark.parametrize("name", CALLS)
def test_autocast(default_device, name):
    ours, plain, arguments, _ = CALLS[name]
    autocast = torch.autocast(default_device, torch.bfloat16)
    assert_matches_eager(autocast(ours), autocast(plain), *arguments(), norm=2)


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives(default_device, name):
    ours, _, arguments, _ = CALLS[name]
    assert torch.autograd.gradgradcheck(ours, arguments((3,), 5, torch.float64), fast_mode=True)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_distillation_skips_masked_tokens(default_device, as_a_large_head, reverse, reduction):
    y, h, w, _, teacher_h, teacher_w, _ = inputs()
    ours, plain = (partial(fn, reverse=reverse, reduction=reduction) for fn in (our_kl, plain_kl))
    spoilt = teacher_h.masked_fill(y[..., None] < 0, torch.nan)
    assert_matches_eager(
        lambda h, w: ours(y, h, w, None, spoilt, teacher_w, None),
        lambda h, w: plain(y, h, w, None, teacher_h.to(h.dtype), teacher_w.to(h.dtype), None),
        h,
        w,
        scale=1.0,
    )


@pytest.mark.parametrize("compile", [lambda fn: fn, thunder.jit], ids=["eager", "jit"])
def test_the_teacher_gets_no_gradient_and_may_have_another_dtype(default_device, compile):
    y, *heads = inputs()
    teacher = [each.bfloat16().requires_grad_() for each in heads[3:]]
    fn = compile(partial(our_kl, reverse=True, memory_budget=5000))
    assert_matches_eager(fn, partial(plain_kl, reverse=True), y, *heads[:3], *teacher, norm=2)
    assert compile is not thunder.jit or {each.kwargs["query"].query.memory_budget for each in chunked_calls(fn)} == {
        5000
    }


def test_nothing_but_masked_tokens(default_device):
    y, *heads = inputs()
    loss, *gradients = step(partial(our_kl, reduction="sum"), torch.full_like(y, -100), *heads)
    assert loss == 0 and not any(each.any() for each in gradients)
    assert our_kl(torch.full_like(y, -100), *heads).isnan()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_operator_keeps_torchs_rules(chunk_device, monkeypatch, reduction):
    tune(monkeypatch, has_kernels=chunk_device == "cuda" or helpers.BACKEND == "triton")
    y, *heads = inputs()
    settings = Settings("divergence", torch.float32, None, 0.5, None, reduction, teacher_dtype=torch.float32, beta=0.3)
    args = *Inputs(*heads[:3], None, None, None, *heads[3:], mask=y >= 0), *settings
    wanted = [True] * 3 + [False] * 9
    assert set(torch.library.opcheck(torch.ops.lossfuse.linear, (wanted, *args)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher_input": torch.ones(4, 6, 24)}, ValueError, "the teacher's hidden states and head have the shapes"),
        ({"teacher_weight": torch.ones(44, 24)}, ValueError, "the teacher's hidden states and head have the shapes"),
        ({"linear_bias": torch.ones(1)}, ValueError, "the student's hidden states and head have the shapes"),
        ({"teacher_weight": torch.ones(43, 24).half()}, RuntimeError, "one floating-point dtype"),
        ({"teacher_input": None}, TypeError, "takes tensors"),
        ({"mask": torch.ones(5, dtype=torch.bool)}, ValueError, "of shape"),
        ({"temperature": 0}, ValueError, "temperature must be a positive number"),
        ({"temperature": "1"}, ValueError, "temperature must be a positive number"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be"),
        ({"memory_budget": 0.5}, ValueError, "memory_budget must be"),
    ],
)
def test_bad_input_for_distillation(change, error, message):
    _, h, w, _, teacher_h, teacher_w, _ = inputs()
    given = {"input": h, "linear_weight": w, "teacher_input": teacher_h, "teacher_weight": teacher_w}
    with pytest.raises(error, match=message):
        functional.linear_kl_div(**given | change)


def test_bad_input_for_log_probabilities():
    z, y, _ = logit_inputs()
    _, h, w, *_ = inputs()
    with pytest.raises(TypeError, match="int64 labels"):
        functional.log_probs(z, z.softmax(-1))
    with pytest.raises(ValueError, match="temperature must be a positive number"):
        functional.log_probs(z, y, temperature=-1.0)
    with pytest.raises(ValueError, match="softcap must be a positive number or None, not '30'"):
        functional.linear_log_probs(h, w, y, softcap="30")
    with pytest.raises(IndexError, match="out of bounds"):
        functional.linear_log_probs(h, w, torch.full_like(y, 43))
