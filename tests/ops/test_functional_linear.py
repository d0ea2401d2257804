"""`functional.linear_cross_entropy` in eager, under torch.compile and under Thunder."""

from functools import partial

import numpy as np
import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import thunderfx
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from tests.support.heads import FUSED, head_inputs, head_loss, step
from tests.support.helpers import assert_matches_eager, chunked_calls, operators
from thunder_lossfuse import functional
from thunder_lossfuse._ops.definitions import Inputs, Settings

OPTIONS = {"label_smoothing": 0.1, "ignore_index": -100}


def ours(h, w, b, y, class_weights, reduction="mean", **more):
    more |= {"scale": 0.5, "softcap": 3.0, "reduction": reduction}
    return functional.linear_cross_entropy(h, w, y, linear_bias=b, weight=class_weights, **OPTIONS, **more)


def plain(h, w, b, y, class_weights, reduction="mean"):
    logits = F.linear(h, w, b)
    logits = 3 * torch.tanh((logits if logits.dtype is torch.float64 else logits.float()) * 0.5 / 3)
    return F.cross_entropy(logits.transpose(1, 2), y, class_weights, reduction=reduction, **OPTIONS)


def inputs(length=12, dtype=torch.float32):
    return *head_inputs((3, length), dtype=dtype), torch.rand(43, dtype=torch.promote_types(dtype, torch.float32)) + 0.5


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_eager(default_device, dtype, reduction):
    assert_matches_eager(
        partial(ours, reduction=reduction), partial(plain, reduction=reduction), *inputs(dtype=dtype), norm=2
    )
    assert "Eager" in ours(*inputs()).grad_fn.name()


@pytest.mark.parametrize(
    ("backend", "dtype", "reduction", "budget"),
    [
        ("inductor", torch.bfloat16, "mean", None),
        ("aot_eager", torch.float32, "none", None),
        ("aot_eager", torch.float16, "sum", None),
        ("aot_eager", torch.float16, "sum", 3000),
    ],
)
def test_torch_compile_with_dynamic_shapes(default_device, backend, dtype, reduction, budget):
    fn = torch.compile(partial(ours, reduction=reduction, memory_budget=budget), backend=backend, fullgraph=True)
    for length in (12, 20):
        assert_matches_eager(fn, partial(plain, reduction=reduction), *inputs(length, dtype), norm=2)
    with profile(activities=[ProfilerActivity.CPU]) as profiler, torch.compiler.set_stance("fail_on_recompile"):
        step(fn, *inputs(31, dtype))
    assert "lossfuse::linear" in {event.name for event in profiler.events()}


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_operator_keeps_torchs_rules(default_device, reduction):
    h, w, b, y, class_weights = inputs()
    settings = Settings("loss", torch.float32, None, 1.0, reduction=reduction, smoothing=0.1)
    args = *Inputs(h, w, b.detach(), labels=y, class_weights=class_weights), *settings
    report = torch.library.opcheck(torch.ops.lossfuse.linear, ([True, True] + [False] * 10, *args))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("checkpoints", [False, True])
def test_under_thunder_without_the_executor(default_device, via, checkpoints):
    def fn(*args):
        call = partial(ours, reduction="none", memory_budget=5000)
        return checkpoint(call, *args, use_reentrant=False) if checkpoints else call(*args)

    compiled = {"jit": thunder.jit, "thunderfx": thunderfx}[via](fn)
    assert_matches_eager(compiled, partial(plain, reduction="none"), *inputs(dtype=torch.bfloat16), norm=2)
    assert operators(compiled) == [FUSED] and {
        each.kwargs["query"].query.memory_budget for each in chunked_calls(compiled)
    } == {5000}


def test_under_thunder_and_autocast(default_device, via):
    autocast = torch.autocast(default_device, torch.bfloat16)
    compiled = {"jit": thunder.jit, "thunderfx": thunderfx}[via](ours)
    assert_matches_eager(autocast(compiled), autocast(plain), *inputs(), norm=2)
    assert {each.kwargs["logits"][0].dtype for each in chunked_calls(compiled)} == {thunder.dtypes.bfloat16}


def test_second_derivatives(default_device):
    *operands, y = head_inputs((2, 2), 3, 5, torch.float64, ignored=0.0)
    assert torch.autograd.gradgradcheck(lambda *operands: ours(*operands, y, None), operands)


def test_torch_func_gets_the_plain_program():
    h, w, b, y, class_weights = inputs()
    torch.testing.assert_close(*(torch.func.grad(fn)(h, w, b, y, class_weights) for fn in (ours, plain)))


def test_changing_an_operand_before_the_backward_pass_raises(default_device):
    h, w, _, y = head_inputs()
    loss = functional.linear_cross_entropy(h, w, y, reduction="none").sum()
    w.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_scale_of_zero():
    h, w, _, y = head_inputs()
    zeroed = partial(functional.linear_cross_entropy, scale=0, softcap=2.0)
    assert_matches_eager(zeroed, lambda h, w, y: head_loss(0 * h, w, None, y), h, w, y)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"linear_weight": torch.ones(43, 15)}, RuntimeError, "cannot be multiplied"),
        ({"linear_weight": torch.ones(43, 16).half()}, RuntimeError, "one floating-point dtype"),
        ({"linear_bias": torch.ones(42)}, RuntimeError, "size"),
        ({"target": torch.zeros(23, dtype=torch.int64)}, ValueError, "batch_size"),
        ({"target": torch.zeros(24, dtype=torch.int32)}, RuntimeError, "Long"),
        ({"target": [0] * 24}, TypeError, "takes tensors"),
        ({"weight": torch.ones(42)}, RuntimeError, "weight tensor"),
        ({"weight": torch.ones(43, requires_grad=True)}, RuntimeError, "not differentiable"),
        ({"reduction": "batchmean"}, ValueError, "reduction"),
        ({"label_smoothing": 1.5}, RuntimeError, "label_smoothing"),
        ({"softcap": 0.0}, ValueError, "softcap must be a positive number"),
        ({"scale": torch.ones(())}, ValueError, "scale must be a finite number"),
    ],
)
def test_bad_input(change, error, message):
    h, w, _, y = head_inputs()
    with pytest.raises(error, match=message):
        functional.linear_cross_entropy(**{"input": h, "linear_weight": w, "target": y} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_compiles_cuda_graphs(reduction):
    fn = torch.compile(partial(ours, reduction=reduction), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        with torch.device("cuda"):
            args = inputs()
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(fn, *args), step(partial(plain, reduction=reduction), *args))


def _with_numbers(name, number):
    """Each function, with options that come from a float and from a size."""
    return {
        "linear_cross_entropy": lambda h, w, y: functional.linear_cross_entropy(
            h, w, y, scale=h.shape[-1] ** -0.5, softcap=4 * number, label_smoothing=number / 4, ignore_index=len(y)
        ),
        "linear_log_probs": lambda h, w, y: functional.linear_log_probs(
            h, w, y, temperature=number, softcap=3 * number, memory_budget=4000 * len(y)
        ),
        "linear_kl_div": lambda h, w, y: functional.linear_kl_div(h, w, 2 * h, w, temperature=number),
        "log_probs": lambda h, w, y: functional.log_probs(h @ w.T, y, temperature=number, ignore_index=len(y)),
        "cross_entropy": lambda h, w, y: functional.cross_entropy(h @ w.T, y, label_smoothing=number / 4),
        "log_softmax": lambda h, w, y: functional.log_softmax(h @ w.T, int(number > 1)),
    }[name]


@pytest.mark.parametrize("dynamic", [True, None])
@pytest.mark.parametrize(
    ("name", "operator"),
    [
        *((name, "linear") for name in ("linear_cross_entropy", "linear_log_probs")),
        *((name, "cross_entropy") for name in ("cross_entropy", "log_probs")),
        ("linear_kl_div", "linear"),
        ("log_softmax", "softmax"),
    ],
)
def test_options_that_become_symbolic(kernel_device, name, operator, dynamic):
    def fn(h, w, y, number):
        return _with_numbers(name, number)(h, w, y)

    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for rows, number in ((6, 0.7), (9, 1.3), (9, 1.9)):
        h, w, _, y = head_inputs((rows,), ignored=0)
        torch.testing.assert_close(step(compiled, h, w, y, number), step(fn, h, w, y, number))
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        compiled(h, w, y, number)
    assert f"lossfuse::{operator}" in {event.name for event in profiler.events()}


PER_TOKEN = {
    "linear_cross_entropy": lambda h, w, y: functional.linear_cross_entropy(h, w, y, reduction="none"),
    "linear_log_probs": lambda h, w, y: functional.linear_log_probs(h, w, y),
    "linear_kl_div": lambda h, w, y: functional.linear_kl_div(h, w, h + 1, w, reduction="none"),
    "cross_entropy": lambda h, w, y: functional.cross_entropy((h @ w.T).transpose(1, 2), y, reduction="none"),
    "log_probs": lambda h, w, y: functional.log_probs(h @ w.T, y),
    "kl_div": lambda h, w, y: functional.kl_div(h, h.detach().exp(), reduction="none"),
    "a mean": lambda h, w, y: functional.linear_cross_entropy(h, w, y),
}


@pytest.mark.parametrize("name", PER_TOKEN)
@pytest.mark.parametrize("way", ["eager", "torch.compile", "jit"])
def test_results_can_be_changed_in_place(chunk_device, name, way):
    fn = PER_TOKEN[name]
    made = {"eager": fn, "torch.compile": torch.compile(fn, backend="aot_eager"), "jit": thunder.jit(fn)}[way]

    def in_place(*args):
        losses = made(*args)
        losses *= 3
        losses[(0,) * losses.ndim] += 1
        return losses

    h, w, _, y = head_inputs((2, 5))
    w.requires_grad_(name != "kl_div")
    (ours, *gradients), (losses, *expected) = step(in_place, h, w, y), step(lambda *args: 3 * fn(*args), h, w, y)
    losses[(0,) * losses.ndim] += 1
    torch.testing.assert_close((ours, gradients), (losses, expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keyword", ["size_average", "reduce", "finish"])
def test_thunder_takes_no_keyword_that_the_signature_lacks(keyword):
    def fn(h, w, y):
        return functional.linear_cross_entropy(h, w, y, **{keyword: False})

    h, w, _, y = head_inputs()
    for each in (fn, thunder.jit(fn)):
        with pytest.raises((TypeError, RuntimeError), match=f"linear_cross_entropy.* unexpected keyword .*{keyword}"):
            each(h, w, y)


def test_numpys_numbers_and_torchs_default_for_ignore_index(eager_device):
    def results(real, integer, ignore_index):
        options = {"softcap": real(4), "memory_budget": integer(2**20), "ignore_index": ignore_index}
        return (
            functional.linear_cross_entropy(
                hidden, weight, labels, label_smoothing=real(0.25), scale=real(0.5), **options
            ),
            functional.linear_log_probs(hidden, weight, labels, temperature=real(0.5), **options),
            functional.linear_statistics(hidden, weight, labels, top_k=integer(2), temperature=real(2), **options)[::4],
            functional.linear_js_div(hidden, weight, hidden, -weight, beta=real(0.25), temperature=real(2)),
        )

    hidden, weight, _, labels = head_inputs()
    expected = results(float, int, -100)
    for each in (results(np.float64, np.int64, None), results(np.float32, np.int32, np.int64(-100))):
        torch.testing.assert_close(each, expected, rtol=0, atol=0)
        assert type(each[0].grad_fn) is type(expected[0].grad_fn)
