"""Seeded random programs against float64. Each is compiled once, and runs on several draws of values."""

import math
from functools import partial

import pytest
import thunder
import torch

from tests import helpers
from tests.soak.draws import Draws
from tests.soak.programs import FAMILIES
from thunder_lossfuse import explain

CASES_A_PROGRAM = 3
PROGRAMS = {"cuda": 1000, "cpu": 300}
IN_THE_DEFAULT_RUN = 8
MOST_ELEMENTS = {"cuda": 2**22, "cpu": 2**13}

pytestmark = [
    pytest.mark.usefixtures("as_a_large_head"),
    pytest.mark.filterwarnings("ignore:reduction. 'mean' divides"),
]


def _seeds():
    for device, count in PROGRAMS.items():
        for seed in range(count):
            marks = [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.extended] * (seed >= IN_THE_DEFAULT_RUN)
            yield pytest.param(device, seed, marks=marks)


@pytest.mark.parametrize(("device", "seed"), list(_seeds()))
def test_a_random_program(device, seed, monkeypatch):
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
        for case in range(CASES_A_PROGRAM):
            try:
                _compare(ours, program, draws)
            except Exception as error:
                raise AssertionError(f"case {case} of {draws.log}") from error
    if backend != "functional":
        assert set(helpers.operators(ours)) & set(program.operators), draws.log
        if device == "cuda":
            assert any(name in explain(ours) for name in ("Triton", "nvFuser")), draws.log


def _compare(ours, program, draws):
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

    epsilon = torch.finfo(torch.float64 if narrowest is torch.float64 else torch.float32).eps
    if program.rounds_logits:
        epsilon *= 1 + _largest_logit(args, program)
    largest_upstream = max([each.abs().max().item() for each in upstreams if each is not None], default=0.0)
    for place, results in enumerate(zip(actual, eager, exact, strict=True)):
        terms = _size_of_terms(draws, largest_upstream if place >= len(outputs) else None)
        _assert_accurate(*results, epsilon, terms, in_norm=program.has_gemm and place >= len(outputs))


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _largest_logit(args, program):
    floats = [each.detach().double().abs() for each in args if _is_float(each)]
    if program.has_gemm:
        return 8 * max(each.max().item() for each in floats)
    return max(each.where(each < 1e3, 0).max().item() for each in floats)  # the others are masks


def _size_of_terms(draws, upstream):
    """Of those that may cancel in a result, or in a gradient for this `upstream` value."""
    rows, classes = draws.log["rows, classes"]
    reduction = draws.log.get("reduction")
    if upstream is None:
        return (1 + math.log(classes)) * (math.prod(rows) if reduction in ("sum", "batchmean") else 1)
    return upstream / (math.prod(rows) if reduction == "mean" else 1)


def _assert_accurate(actual, eager, exact, epsilon, terms, in_norm):
    """Within twice eager's error, one rounding of the result, and the noise of arithmetic at `epsilon`."""
    assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape)
    actual, eager, exact = actual.detach(), eager.detach(), exact.detach()
    if not actual.is_floating_point():
        assert torch.equal(actual, eager)
        return
    finite, info = exact.to(actual.dtype).isfinite(), torch.finfo(actual.dtype)
    torch.testing.assert_close(actual[~finite], exact.to(actual.dtype)[~finite], equal_nan=True)
    if not finite.any():
        return
    error, eager_error = ((each.double() - exact).where(finite, 0).abs() for each in (actual, eager))
    size = exact.where(finite, 0).abs()
    noise = 16 * epsilon * max(terms, size.max().item()) + info.eps * info.tiny
    parts = [error.nan_to_num(math.inf, math.inf), 2 * eager_error.nan_to_num(0, 0), info.eps * size + noise]
    if in_norm:  # of all rows, and of the smaller half, which the labels' rows would hide
        row_sizes = torch.atleast_2d(size).norm(dim=-1, keepdim=True)
        masks = [True] + [row_sizes < row_sizes.median()] * (row_sizes.numel() >= 64)
        parts = [torch.stack([(part * mask).norm() for mask in masks]) for part in parts]
    excess = (parts[0] / (parts[1] + parts[2])).where(parts[0] > 0, 0).max().item()
    assert excess <= 1, f"{actual.dtype} of shape {tuple(actual.shape)}"
