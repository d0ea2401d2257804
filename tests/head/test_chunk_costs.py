"""The fused linear layer's GEMMs and memory."""

from functools import partial

import pytest
import torch

from tests.support.heads import FUSED, Gemms, gemm_count, head_inputs, head_loss, peak_bytes, step
from tests.support.helpers import DTYPES, by_default, check, chunked_calls, compiled_with_lossfuse, operators
from thunder_lossfuse._planner.hardware import HARDWARE

pytestmark = pytest.mark.usefixtures("as_a_large_head")


@pytest.mark.parametrize(
    ("trained", "reduction", "budget", "gemms"),
    [
        ("hw", "mean", None, 3),
        ("hw", "sum", 10_000, 3),
        ("hw", "none", None, 4),
        ("h", "mean", None, 2),
        ("h", "none", None, 2),
        ("h", "none", 2_000, 3),  # the fp32 gradient would take more than half of it
        ("w", "mean", None, 2),
        ("", "mean", None, 1),
        ("no_grad", "mean", None, 1),
    ],
)
def test_the_gemms_cover_only_rows_with_a_label_and_needed_gradients(
    default_device, via, trained, reduction, budget, gemms
):
    hidden, weight, _, labels = head_inputs(ignored=0.5)
    args = (
        hidden.requires_grad_(trained not in ("w", "")),
        weight.requires_grad_(trained not in ("h", "")),
        None,
        labels,
    )
    fn = partial(head_loss, reduction=reduction)
    with torch.set_grad_enabled(trained != "no_grad"):
        compiled = check(fn, *args, uses=FUSED, via=via, budget=budget)
        assert gemm_count(partial(step, compiled, *args), (labels >= 0).sum(), weight) == gemms
    wanted = [each.kwargs["query"].query.grad_dtypes for each in chunked_calls(compiled)]
    assert {sum(dtype is not None for dtype in each) for each in wanted} == {
        0 if trained == "no_grad" else len(trained)
    }


def test_a_loss_that_is_only_reported_prepares_nothing(default_device):
    def fn(hidden, weight, labels):
        return hidden.square().sum() + head_loss(hidden, weight, None, labels).detach()

    hidden, weight, _, labels = head_inputs(ignored=0.0)
    compiled = check(fn, hidden, weight, labels, uses=FUSED)
    assert gemm_count(lambda: compiled(hidden, weight, labels), 24, weight) == 1


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_large_gemms_are_aligned_when_the_vocabulary_is_odd(default_device, is_transposed):
    hidden, weight, bias, labels = head_inputs((16,), classes=203, ignored=0.0)
    weight = weight.detach().T.contiguous().T.requires_grad_() if is_transposed else weight
    compiled = check(head_loss, hidden, weight, bias, labels, uses=FUSED)
    with Gemms() as gemms:
        step(compiled, hidden, weight, bias, labels)
    large = [factors for factors in gemms.factors if all(3 not in shape for shape, _ in factors)]
    assert len(large) == 4
    assert all(size == 1 or size % 8 == 0 for pair in large for shape, strides in pair for size in (*shape, *strides))


# Each dtype, both budgets and both reductions; fp16 holds fp32 gradients, and bf16 an fp32 sum.
BUDGET_CASES = [
    (torch.float16, 2**22, "mean"),
    (torch.bfloat16, 2**20, "mean"),
    (torch.bfloat16, 2**22, "none"),
    (torch.float32, 2**20, "none"),
]


@pytest.mark.parametrize(
    ("dtype", "budget", "reduction"), by_default(BUDGET_CASES, DTYPES[:3], (2**20, 2**22), ("mean", "none"))
)
def test_the_scratch_memory_keeps_the_budget_at_ten_times_the_tokens(default_device, dtype, budget, reduction):
    compiled = compiled_with_lossfuse(partial(head_loss, reduction=reduction), budget=budget)
    for rows in (256, 2560) if default_device == "cuda" else (128, 1280):
        hidden, weight, _, labels = head_inputs((rows,), 32, 8191, dtype)
        run = partial(step, compiled, hidden, weight, None, labels)
        run()
        beside = 128 * rows + (2**18 if default_device == "cpu" else 0)  # row vectors, and the CPU's smallest pieces
        assert peak_bytes(run) - hidden.nbytes - weight.nbytes <= budget + beside
    assert operators(compiled) == [FUSED]


def test_the_default_chunks_do_not_grow_with_the_tokens(default_device):
    compiled, scratch, chunk = compiled_with_lossfuse(head_loss), [], HARDWARE[torch.empty(0).device].chunk_rows
    for rows in (2 * chunk, 20 * chunk):
        args = head_inputs((rows,), classes=4096, ignored=0.0)
        step(compiled, *args)
        scratch.append(peak_bytes(partial(step, compiled, *args)) - args[0].nbytes)
    assert 4096 * chunk * 4 < scratch[0] < 1.5 * 4096 * chunk * 4 and scratch[1] < 1.05 * scratch[0]
    assert operators(compiled) == [FUSED]
