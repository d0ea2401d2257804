"""Faults that the CPU's path hides: dtypes that cuBLAS refuses, 32-bit sizes, and Triton's launcher."""

import itertools
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.support.heads import head_inputs, step
from tests.support.helpers import assert_as_accurate, chunked_calls, compiled_with_lossfuse
from thunder_lossfuse import functional
from thunder_lossfuse._head import gemms
from thunder_lossfuse._kernels import launch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
MATMUL = torch.backends.cuda.matmul


@contextmanager
def switched(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def with_cublaslt(switch):
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        with switch:
            yield
    finally:
        torch.backends.cuda.preferred_blas_library(before)


SWITCHES = {
    "defaults": nullcontext,
    "tf32": lambda: switched(MATMUL, "allow_tf32", True),
    "fp16 accumulation": lambda: switched(MATMUL, "allow_fp16_accumulation", True),
    "fp16 reduction": lambda: switched(MATMUL, "allow_fp16_reduced_precision_reduction", False),
    "bf16 reduction": lambda: switched(MATMUL, "allow_bf16_reduced_precision_reduction", False),
    "no split-k": lambda: with_cublaslt(switched(MATMUL, "allow_bf16_reduced_precision_reduction", (False, False))),
}


def _wide(logits):
    return logits if logits.dtype is torch.float64 else logits.float()


def _log_p(h, w, b):
    return _wide(F.linear(h, w, b)).log_softmax(-1)


def _teacher(h, w):
    return (h + 1).detach(), w.detach()


# Each linear function, and its definition.
LINEAR_FUNCTIONS = {
    "linear_cross_entropy": (
        lambda h, w, b, y, **more: functional.linear_cross_entropy(h, w, y, linear_bias=b, **more),
        lambda h, w, b, y: F.cross_entropy(_wide(F.linear(h, w, b)), y),
    ),
    "linear_log_probs": (
        lambda h, w, b, y, **more: functional.linear_log_probs(h, w, y, linear_bias=b, **more),
        lambda h, w, b, y: -F.cross_entropy(_wide(F.linear(h, w, b)), y, reduction="none"),
    ),
    "linear_kl_div": (
        lambda h, w, b, y, **more: functional.linear_kl_div(h, w, *_teacher(h, w), linear_bias=b, **more),
        lambda h, w, b, y: F.kl_div(
            _log_p(h, w, b), _log_p(*_teacher(h, w), None), reduction="batchmean", log_target=True
        ),
    ),
}


def _pairings():
    """Of hidden states, weight, bias and autocast, all that eager accepts."""
    yield from ((dtype, dtype, dtype, None) for dtype in FLOATS)
    for autocast in FLOATS[:2]:
        yield torch.float64, torch.float64, torch.float64, autocast
        for hidden, weight in itertools.product(FLOATS[:3], repeat=2):
            yield hidden, weight, FLOATS[(FLOATS.index(hidden) + FLOATS.index(weight)) % 3], autocast


def _assert_each_pairing_matches(ours, plain, device):
    torch.manual_seed(0)
    *operands, labels = (each.detach().to(device) for each in head_inputs((320,), 32, 203))
    for *dtypes, autocast in _pairings():
        # In bf16, so that each dtype holds the same values.
        args = [each.bfloat16().to(dtype).requires_grad_() for each, dtype in zip(operands, dtypes, strict=True)]

        def under_autocast(fn, autocast=autocast):
            return torch.autocast(device, autocast, enabled=autocast is not None)(fn)

        exact = step(plain, *(each.detach().double().requires_grad_() for each in args), labels)
        actual, eager = (step(under_autocast(fn), *args, labels) for fn in (ours, plain))
        resolution = torch.finfo(actual[0].dtype).eps
        if MATMUL.allow_tf32 and actual[0].dtype is torch.float32:
            resolution = 2**-14  # cuBLAS may round our factors to ten bits, and not eager's, which have odd sizes
        # The errors of a mean's terms may cancel by chance, so there those of a gradient show their size.
        noise = ((eager[1] - exact[1]).norm() / exact[1].norm()).item() / 16
        for results in zip(actual, eager, exact, strict=True):
            try:
                assert_as_accurate(*results, resolution if results[0].ndim else max(resolution, noise), norm=2)
            except AssertionError as error:
                raise AssertionError(f"{dtypes} under {autocast}") from error


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "switch", "budget"), [*itertools.product(LINEAR_FUNCTIONS, SWITCHES, (None, 30_000))])
def test_each_pairing_of_dtypes_under_each_switch(name, switch, budget):
    ours, plain = LINEAR_FUNCTIONS[name]
    with SWITCHES[switch]():
        _assert_each_pairing_matches(partial(ours, memory_budget=budget), plain, "cuda")
        assert MATMUL.allow_fp16_accumulation == (switch == "fp16 accumulation")


@pytest.mark.gpu
@pytest.mark.parametrize("name", LINEAR_FUNCTIONS)
@pytest.mark.parametrize("way", ["jit", "torch.compile"])
def test_each_pairing_of_dtypes_when_compiled(name, way):
    ours, plain = LINEAR_FUNCTIONS[name]
    compiled = thunder.jit(ours) if way == "jit" else torch.compile(ours, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=64):
        _assert_each_pairing_matches(compiled, plain, "cuda")
    assert way != "jit" or chunked_calls(compiled)


@pytest.mark.parametrize("name", LINEAR_FUNCTIONS)
def test_no_gemm_asks_for_a_result_that_cublas_lacks(name, monkeypatch):
    def multiply(first, second, out, accumulate, stock=gemms._multiply):
        assert out.dtype in (first.dtype, torch.float32)
        stock(first, second, out, accumulate)

    monkeypatch.setattr(gemms, "_multiply", multiply)
    _assert_each_pairing_matches(*LINEAR_FUNCTIONS[name], "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(("classes", "width"), [(131200, 16384), (2200003, 1024)])
def test_a_head_of_more_than_two_billion_elements(classes, width):
    weight = torch.randn(classes, width, dtype=torch.bfloat16, device="cuda").mul_(width**-0.5).requires_grad_()
    hidden = torch.randn(64, width, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    labels = torch.randint(classes, (64,), device="cuda")
    labels[:2] = torch.tensor([0, classes - 1])

    def plain(h, w):
        return 3 * F.cross_entropy(F.linear(h, w).float(), labels)

    expected = step(plain, hidden, weight)
    for ours in (lambda h, w: 3 * functional.linear_cross_entropy(h, w, labels), compiled_with_lossfuse(plain)):
        actual = step(ours, hidden, weight)
        torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=0)
        # The weight's last rows lie past 2^31. Those of a label and the others differ in size.
        for chosen in (lambda each: each[1], lambda each: each[2][-64:-1], lambda each: each[2][labels]):
            assert (chosen(actual) - chosen(expected)).float().norm() < 0.02 * chosen(expected).float().norm()
        del actual


@pytest.mark.gpu
def test_scratch_memory_that_does_not_fit_names_the_budget():
    hidden, weight = torch.randn(4096, 4, device="cuda"), torch.randn(200_000_000, 4, device="cuda")
    labels = torch.zeros(4096, dtype=torch.int64, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"memory_budget \(now None\)"):
        functional.linear_cross_entropy(hidden, weight, labels)
    assert functional.linear_cross_entropy(hidden[:8], weight, labels[:8], memory_budget=2**30).isfinite()


def test_the_error_of_either_pass_names_the_budget(monkeypatch):
    def refuse(*args):
        raise torch.OutOfMemoryError("Tried to allocate 9 GiB")

    h, w, _, y = head_inputs()
    losses = functional.linear_log_probs(h, w, y, memory_budget=9000)
    monkeypatch.setattr(gemms, "logits", refuse)
    for run in (losses.sum().backward, lambda: functional.linear_cross_entropy(h, w, y, memory_budget=9000)):
        with pytest.raises(torch.OutOfMemoryError, match=r"(?s)memory_budget \(now 9000\).*9 GiB"):
            run()


@pytest.mark.gpu
def test_tritons_public_launcher(monkeypatch):
    """Which a release of Triton gets if it has not been run on a GPU."""
    monkeypatch.setattr(launch, "DIRECT_LAUNCHES", {})
    x, y = torch.randn(37, 1013, device="cuda", requires_grad=True), torch.randint(1013, (37,), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        torch.testing.assert_close(step(functional.cross_entropy, x, y), step(F.cross_entropy, x, y))
