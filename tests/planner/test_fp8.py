"""Which walks run in 8 bits, and the reason for each that does not."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.planner.test_schedule import BF16, FP16, FP32, H100, LOG_PROB, MIB, QWEN, loss, readout, walks
from thunder_lossfuse._core.query import Scaling, Statistic
from thunder_lossfuse._core.report import PrecisionLog
from thunder_lossfuse._planner.hardware import FP8_ROW_STATS, GPU
from thunder_lossfuse._planner.plan import HeadShape, make_plan
from thunder_lossfuse._planner.schedule import schedule
from thunder_lossfuse._planner.walk import round_up

FP8 = {"precision": PrecisionLog()}
LLAMA3 = HeadShape(8192, 4096, 128256, BF16)


@pytest.mark.parametrize(
    ("query", "shape", "expected"),
    [
        (loss(**FP8), QWEN, [(5504, 151936)]),
        (loss(**FP8), LLAMA3, [(4096, 128256)]),
        (loss("none", trains=(True, False), **FP8), HeadShape(8192, 1536, 151936, BF16), [(4096, 151936)]),
    ],
)
def test_chunks(query, shape, expected):
    assert [(walk.rows, walk.classes) for walk in walks(query, shape) if walk.backend == "fp8"] == expected


def test_blocks_take_the_picks_of_a_forward_pass():
    plan = make_plan(loss("none", **FP8), QWEN, None, H100)
    (forward,), (backward,) = (schedule(plan, 16384, False, bool(own), own, False) for own in (0, FP8_ROW_STATS))
    assert forward.backend == backward.backend == "fp8" and backward.from_row_stats and backward.rows == 16384
    assert [walk.backend for walk in walks(loss("none", **FP8), has_row_stats=True)] == ["in_gemm"]


def test_a_wide_head_without_a_gradient_gets_its_policys_bits():
    frozen = loss("none", trains=(False, False), **FP8)
    assert [walk.backend for walk in walks(frozen, LLAMA3, with_grads=False)] == ["in_gemm"]


@pytest.mark.parametrize(
    ("query", "options", "reason"),
    [
        (loss(**FP8), {"hardware": GPU}, "compute capability"),
        (loss(dtype=FP16, **FP8), {"shape": QWEN._replace(dtype=FP16)}, "bf16"),
        (loss(**FP8), {"shape": QWEN._replace(rows=1024)}, "so few tokens"),
        (loss(**FP8), {"count": 1024}, "so few tokens"),
        (loss(**FP8), {"shape": QWEN._replace(hidden_size=128)}, "features"),
        (loss(**FP8), {"shape": QWEN._replace(weights_are_aligned=False)}, "aligned"),
        (loss(**FP8), {"shape": QWEN._replace(rank=16)}, "adapter"),
        (loss(memory_budget=16 * MIB, **FP8), {}, "memory_budget"),
        (loss(memory_budget=776 * MIB, **FP8), {}, "memory_budget"),  # blocks would be slower than its chunks
        (loss(memory_budget=1000, **FP8), {}, "memory_budget"),
        (loss(**FP8), {"shape": LLAMA3._replace(rows=2048)}, "memory_budget"),
        (loss(smoothing=0.5, **FP8), {}, "smoothing"),
        (loss(smoothing=0.1, **FP8), {"has_class_weights": True}, "smoothing"),
        (loss(scaling=Scaling(1, 1000), **FP8), {}, "cap"),
        (readout(LOG_PROB, Statistic("logsumexp", weight=1), **FP8), {}, "one label's log-probability"),
    ],
)
def test_the_reason_for_the_default_precision(query, options, reason):
    walk = walks(query, **options)[-1]
    assert walk.backend != "fp8" and reason in walk.why_no_fp8


@settings(max_examples=300)
@given(
    shape=st.builds(HeadShape, st.integers(1, 10**5), st.integers(512, 8192), st.integers(1, 300_000), st.just(BF16)),
    budget=st.integers(64 * MIB, 2**33),
    reduction=st.sampled_from(["mean", "none"]),
)
def test_any_budget_holds_both_copies_of_the_tail_and_the_weight(shape, budget, reduction):
    walk = walks(loss(reduction, memory_budget=budget, **FP8), shape)[-1]
    assert (walk.backend == "fp8") != bool(walk.why_no_fp8)
    if walk.backend == "fp8":
        assert round_up(walk.classes) * (2 * round_up(walk.rows) + shape.hidden_size) <= budget
        assert math.ceil(shape.rows / walk.rows) <= 3 or walk.grad_dtypes.weight is FP32
