"""A loss for each token on a frozen head, whose gradient the forward pass prepares row by row."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.heads import FUSED, flat_loss, gemm_count, head_inputs, head_loss, in_functional, peak_bytes, step
from tests.support.helpers import DTYPES, assert_matches_eager, by_default, check, compiled_with_lossfuse, operators
from thunder_lossfuse import defer_logits, functional
from thunder_lossfuse._core.tensors import compute_dtype

pytestmark = pytest.mark.usefixtures("as_a_large_head")

per_token = partial(head_loss, reduction="none")
in_functional_per_token = partial(in_functional, reduction="none")


def frozen_inputs(*args, **kwargs):
    hidden, weight, bias, labels = head_inputs(*args, **kwargs)
    return hidden, weight.detach(), bias.detach(), labels


def log_probs(hidden, weight, bias, labels):
    return F.linear(hidden, weight, bias).float().log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)


def divergences(hidden, weight, teacher, **options):
    return functional.linear_kl_div(hidden, weight, teacher, weight, reduction="none", **options)


@pytest.mark.parametrize(
    ("dtype", "budget"), by_default([(torch.bfloat16, None), (torch.float16, 20_000)], DTYPES, (None, 20_000))
)
def test_every_option_in_two_gemms(chunk_device, dtype, budget):
    def fn(hidden, weight, bias, labels, class_weights):
        logits = F.linear(hidden, weight, bias)
        logits = logits if dtype is torch.float64 else logits.float()
        return flat_loss(logits, labels, class_weights, reduction="none", label_smoothing=0.1)

    args = *frozen_inputs((2, 48), classes=128, dtype=dtype), (torch.rand(128) + 0.5).to(compute_dtype(dtype))
    budget = budget and budget * dtype.itemsize // 2  # so that it holds the prepared gradient
    compiled = check(fn, *args, uses=FUSED, budget=budget, norm=2)
    assert gemm_count(partial(step, compiled, *args), (args[3] >= 0).sum(), args[1]) == 2


def test_log_probabilities_take_two_gemms(chunk_device, via):
    args = frozen_inputs((2, 12), classes=128, ignored=0.0)
    compiled = check(log_probs, *args, uses="linear_readout", via=via)
    assert gemm_count(partial(step, compiled, *args), 24, args[1]) == 2


def test_two_values_with_gradients_of_their_own_still_wait_for_them(default_device):
    def fn(hidden, weight, bias, labels):
        logits = F.linear(hidden, weight, bias)
        return readers.log_probs(logits, labels) * logits.logsumexp(-1)

    args = frozen_inputs(classes=128, ignored=0.0)
    assert gemm_count(partial(step, check(fn, *args, uses="linear_readout"), *args), 24, args[1]) == 3


@pytest.mark.parametrize("compiles", [False, True])
def test_functional_under_autocast(eager_device, compiles):
    autocast = torch.autocast(eager_device, torch.bfloat16)
    ours = torch.compile(in_functional_per_token, backend="aot_eager") if compiles else in_functional_per_token
    args = frozen_inputs((64,), classes=128)
    assert_matches_eager(autocast(ours), autocast(per_token), *args, norm=2)
    assert gemm_count(partial(step, autocast(ours), *args), (args[3] >= 0).sum(), args[1]) == 2


def test_a_deferred_head_takes_two_gemms(eager_device):
    hidden, weight, bias, labels = frozen_inputs()
    model = torch.nn.Sequential(torch.nn.Linear(16, 43).requires_grad_(False))
    model[0].load_state_dict({"weight": weight, "bias": bias})
    defer_logits(model, head="0")

    def fn(hidden):
        return F.cross_entropy(model(hidden), labels, reduction="none")

    assert_matches_eager(fn, lambda hidden: per_token(hidden, weight.to(hidden), bias.to(hidden), labels), hidden)
    assert gemm_count(partial(step, fn, hidden), (labels >= 0).sum(), weight) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_second_backward_pass_and_a_hooks_copies_give_the_same_bits(default_device, dtype):
    args, upstream = frozen_inputs(dtype=dtype), torch.randn(24)
    for fn in (in_functional_per_token, compiled_with_lossfuse(per_token)):
        backward = partial(torch.autograd.grad, fn(*args), args[0], upstream, retain_graph=True)
        (first,) = backward()
        expected = first.clone()
        first.zero_()
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            with_hooks = step(fn, *args, upstream=upstream)[1]
        torch.testing.assert_close([*backward(), with_hooks], [expected, expected], rtol=0, atol=0)


def test_an_fp16_loss_scale_is_applied_before_the_rounding(chunk_device):
    def fn(hidden, weight, labels):
        return 2.0**22 * F.cross_entropy(F.linear(hidden, weight).float() * 2.0**-26, labels, reduction="none")

    hidden, weight, _, labels = frozen_inputs((48,), dtype=torch.float16, ignored=0.0)
    compiled = check(fn, hidden, weight, labels, uses=FUSED, norm=2)
    assert step(compiled, hidden, weight, labels)[1].abs().median() > 0


@pytest.mark.parametrize("compiles", [False, True])
def test_an_ignored_token_has_no_gradient_whatever_its_upstream_value(eager_device, compiles):
    args = frozen_inputs()
    upstream = torch.randn(24).masked_fill(args[3] < 0, torch.inf)
    ours = torch.compile(in_functional_per_token, backend="aot_eager") if compiles else in_functional_per_token
    torch.testing.assert_close(step(ours, *args, upstream=upstream), step(per_token, *args, upstream=upstream))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_readouts_token_without_an_upstream_gradient_may_hold_nan(eager_device, compiles):
    hidden, weight, *_ = frozen_inputs()
    teacher, upstream = torch.randn(24, 16), torch.randn(24).index_fill(0, torch.tensor(3), 0)
    expected = step(divergences, hidden, weight.clone().requires_grad_(), teacher, upstream=upstream)[1]
    teacher[3] = torch.nan
    ours = torch.compile(divergences, backend="aot_eager") if compiles else divergences
    torch.testing.assert_close(step(ours, hidden, weight, teacher, upstream=upstream)[1], expected)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (5,)])
def test_one_row_none_or_all_ignored(rows):
    hidden, weight, bias, labels = frozen_inputs(rows, ignored=float(rows == (5,)))
    losses, gradient = step(in_functional_per_token, hidden, weight, bias, labels)
    expected = step(per_token, hidden, weight, bias, labels)
    torch.testing.assert_close((losses, gradient), (expected[0].view(rows), expected[1]))


def test_the_held_gradient_counts_in_the_budget(default_device):
    budget = 2**21
    compiled = compiled_with_lossfuse(per_token, budget=budget)
    for rows, gemms in ((256, 2), (512, 3)):
        hidden, weight, _, labels = frozen_inputs((rows,), 1024, 128, ignored=0.0)
        run = partial(step, compiled, hidden, weight, None, labels)
        assert gemm_count(run, rows, weight) == gemms
        assert peak_bytes(run) - hidden.nbytes <= budget + 128 * rows + (2**18 if default_device == "cpu" else 0)
    assert operators(compiled) == [FUSED]
