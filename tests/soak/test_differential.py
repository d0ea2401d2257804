"""Seeded random programs against float64. Each is compiled once, and runs on several draws of values."""

import math
from functools import partial

import pytest
import thunder
import torch

from tests.soak.bounds import assert_accurate, assert_accurate_in_fp8
from tests.soak.draws import Draws
from tests.soak.programs import FAMILIES, linear_cross_entropy, linear_readout, post_training
from tests.support import helpers
from tests.support.deferred import is_fused
from thunder_lossfuse import defer_logits, explain

CASES_A_PROGRAM = 3
PROGRAMS = {"cuda": 800, "cpu": 300}
IN_THE_DEFAULT_RUN = 8
MOST_ELEMENTS = {"cuda": 2**23, "cpu": 2**13}

pytestmark = [
    pytest.mark.usefixtures("as_a_large_head"),
    pytest.mark.filterwarnings("ignore:reduction. 'mean' divides", "ignore:thunder_lossfuse.*nvFuser fails"),
]


def _seeds():
    for device, count in PROGRAMS.items():
        for seed in range(count):
            marks = [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.extended] * (seed >= IN_THE_DEFAULT_RUN)
            yield pytest.param(device, seed, marks=marks)


@pytest.mark.parametrize(("device", "seed"), list(_seeds()))
def test_a_random_program(device, seed, monkeypatch, record_property):
    torch.manual_seed(seed)
    draws = Draws(seed, MOST_ELEMENTS[device])
    backend = draws.pick("back end", "auto", "auto", "triton", "triton", "nvfuser", "nvfuser", "functional")
    if device == "cuda" and backend in ("auto", "nvfuser") and thunder.get_executor("nvfuser") is None:
        pytest.skip("needs nvFuser")
    with torch.device(device):
        program = draws.pick("family", *FAMILIES[backend])(draws, in_eager=backend == "functional")
        rows, classes = draws.log["rows, classes"]
        whole_bytes = 4 * math.prod(rows) * (classes + 256)
        budget = draws.pick("budget", None, None, whole_bytes // 2, whole_bytes // 16)
        ours = program.in_functional
        if backend != "functional":
            monkeypatch.setattr(helpers, "BACKEND", backend)
            ours = helpers.compiled_with_lossfuse(program.plain, draws.pick("via", *["jit"] * 7, "thunderfx"), budget)
        _compare_each_case(ours, program, draws)
    if backend != "functional":
        assert set(helpers.operators(ours)) & set(program.operators), draws.log
        record_property("rescued", "nvFuser fails" in explain(ours))
        if device == "cuda":
            assert any(name in explain(ours) for name in ("Triton", "nvFuser")), draws.log


@pytest.mark.parametrize("seed", [seed if seed < 3 else helpers.extended(seed) for seed in range(300)])
def test_a_random_post_training_program(default_device, seed):
    torch.manual_seed(seed)
    # With one row for all classes, the hidden states' gradient would be nothing but the luck of rounding.
    layouts = {"student's weight's layout": ("contiguous", "contiguous", "padded", "offset", "permuted", "stepped")}
    draws = Draws(seed, MOST_ELEMENTS[default_device], layouts)
    program = post_training(draws, in_eager=False)
    rows, classes = draws.log["rows, classes"]
    budget = draws.pick("budget", None, None, math.prod(rows) * (classes + 256))
    if draws.flag("in Thunder"):
        _compare_each_case(compiled := helpers.compiled_with_lossfuse(program.plain, budget=budget), program, draws)
        assert set(helpers.operators(compiled)) & set(program.operators), draws.log
    else:
        layer = defer_logits(program.in_functional.args[0], memory_budget=budget)
        _compare_each_case(program.in_functional, program, draws)
        assert is_fused(layer), (draws.log, explain(layer))


def _suited_heads(name):
    return {
        f"{name}'s width": (8, 16, 40, 64, 136),
        f"{name}'s hidden states's layout": ("contiguous", "padded", "permuted", "stepped"),
        f"{name}'s weight's layout": ("contiguous",),
    }


# What the softmax inside the GEMM takes.
SUITED = _suited_heads("head") | _suited_heads("student")
SUITED |= {"dtype": (torch.bfloat16,), "smoothing": (0.0, 0.1), "teacher": (False,), "ignored": (0.0, 0.0, 0.3)}
SUITED |= {"program": ("log_softmax and gather", "take_along_dim", "a soft cap", "DPO", "logged entropy")}


@pytest.mark.parametrize("seed", [seed if seed < 3 else helpers.extended(seed) for seed in range(200)])
def test_a_random_head_with_the_softmax_in_its_gemm(in_gemm, kernel_device, seed):
    torch.manual_seed(seed)
    draws = Draws(seed, MOST_ELEMENTS[kernel_device], SUITED)
    program = draws.pick("family", linear_cross_entropy, linear_cross_entropy, linear_readout)(draws, in_eager=False)
    rows, classes = draws.log["rows, classes"]
    budget = draws.pick("budget", None, None, *(math.prod(rows) * (classes + 2048) // each for each in (1, 4)), 2**30)
    ours = program.in_functional
    if ours is None or draws.flag("in Thunder"):
        ours = helpers.compiled_with_lossfuse(program.plain, budget=budget)
    _compare_each_case(ours, program, draws)
    if budget and not in_gemm:  # it holds no tile, so cuBLAS has run
        _compare_each_case(helpers.compiled_with_lossfuse(program.plain), program, draws)
    is_dense = draws.log.get("smoothing") and (draws.log["class weights"] or draws.log["cap"])
    assert bool(in_gemm) != bool(is_dense), draws.log


@pytest.mark.parametrize("seed", [seed if seed < 1 else helpers.extended(seed) for seed in range(200)])
def test_a_random_head_with_its_tail_in_8_bits(in_fp8, kernel_device, seed, record_property):
    torch.manual_seed(seed)
    draws = Draws(seed, MOST_ELEMENTS[kernel_device], SUITED)
    program = draws.pick("family", linear_cross_entropy, linear_cross_entropy, linear_readout)(draws, in_eager=False)
    ours = helpers.compiled_with_lossfuse(
        program.plain, budget=draws.pick("budget", None, None, 2**30), grad_precision="fp8"
    )
    errors = []
    _compare_each_case(ours, program, draws, errors)
    record_property("largest error", max(errors, default=0.0))
    is_dense = draws.log.get("smoothing") and (draws.log["class weights"] or draws.log["cap"])
    has_gemm = any(draws.log["trained"][:2]) and not is_dense
    assert any("fp8" in walk for walk in in_fp8) == has_gemm, (draws.log, explain(ours))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("in_norm", [False, True])
def test_the_bound_sees_small_probabilities_beside_a_label(dtype, in_norm):
    exact = torch.randn(4, 128256, dtype=torch.float64).softmax(-1) - (torch.arange(128256) == 0).double()
    settings = exact.to(dtype), exact, torch.finfo(torch.float32).eps, 1, 1 / 128256, in_norm
    assert_accurate(exact.to(dtype), *settings)
    with pytest.raises(AssertionError):
        assert_accurate(
            exact.where(exact < 0, exact * (1.03 if dtype is torch.bfloat16 else 1.0001)).to(dtype), *settings
        )


def _compare_each_case(ours, program, draws, fp8_errors=None):
    for case in range(CASES_A_PROGRAM):
        try:
            _compare(ours, program, draws, fp8_errors)
        except Exception as error:
            raise AssertionError(f"case {case} of {draws.log}") from error


def _compare(ours, program, draws, fp8_errors):
    """With a list for `fp8_errors`, the gradients have the bound of 8 bits."""
    args, upstreams = program.inputs(), []
    narrowest = min((each.dtype for each in args if _is_float(each)), key=lambda dtype: dtype.itemsize)
    run = partial(helpers.values_and_gradients, upstreams=upstreams)
    outputs = helpers.as_list(program.plain(*args))
    upstream = partial(draws.upstream, largest=1024.0 if narrowest is torch.float16 else 65536.0)
    upstreams += [upstream(each) if each.requires_grad else None for each in outputs]

    given = [helpers.copy_of(each) for each in args]
    actual, eager = run(ours, given), run(program.plain, args)
    with helpers.FloatMeansDouble():
        exact = run(program.plain, [helpers.copy_of(each, torch.float64) for each in args])
    torch.testing.assert_close(given, list(args), rtol=0, atol=0, equal_nan=True)

    # For float64 operands, the reference has rounding errors of its own.
    epsilon = 1e-14 if narrowest is torch.float64 else torch.finfo(torch.float32).eps
    if program.rounds_logits:
        epsilon *= 1 + max(program.largest_logit(*args), draws.log.get("cap") or 0)
    largest_upstream = max([each.abs().max().item() for each in upstreams if each is not None], default=0.0)
    for place, results in enumerate(zip(actual, eager, exact, strict=True)):
        is_product = program.has_gemm and place >= len(outputs)
        if place < len(outputs):
            terms = _terms_of_a_result(draws.log)
        else:
            terms = _terms_of_a_gradient(draws.log, results[0], outputs[0], largest_upstream)
        rows, classes = draws.log["rows, classes"]
        # A GEMM may add up the classes one by one, and a kernel has fewer lanes along another dimension than the last.
        if (is_product and narrowest.itemsize > 2) or draws.log.get("dim", len(rows)) != len(rows):
            terms = [each * (1 + min(classes / 512, 16)) for each in terms]
        if is_product and fp8_errors is not None:
            fp8_errors.append(assert_accurate_in_fp8(*results, epsilon * terms[0]))
        else:
            assert_accurate(*results, epsilon, *terms, in_norm=program.has_gemm)


def _terms_of_a_result(log):
    """The size of the largest that may cancel, and of those in a typical element."""
    rows, classes = log["rows, classes"]
    if log.get("function") == "softmax":
        return 0, 0
    size = (1 + math.log(classes)) * (math.prod(rows) if log.get("reduction") in ("sum", "batchmean") else 1)
    return size, size


def _terms_of_a_gradient(log, gradient, result, upstream):
    rows, classes = log["rows, classes"]
    size = upstream / (math.prod(rows) if log.get("reduction") == "mean" else 1)
    if log.get("function") == "softmax":  # as eager's, it comes from the rounded result
        size *= max(1, torch.finfo(result.dtype).eps / torch.finfo(torch.float32).eps / 16)
        return size, size / classes
    has_probabilities = classes in gradient.shape and gradient.shape != result.shape
    return size, size / classes if has_probabilities else size


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()
