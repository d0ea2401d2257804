"""The plan and the walks of a head, from its shape alone."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thunder_lossfuse._core.query import STUDENT, UNSCALED, Head, LabelLoss, Query, Scaling, Statistic, label_loss_query
from thunder_lossfuse._planner.hardware import BY_CAPABILITY, CPU, GPU, HEAD_ROW_STATS
from thunder_lossfuse._planner.plan import HeadShape, make_plan
from thunder_lossfuse._planner.schedule import bucket, schedule
from thunder_lossfuse._planner.walk import round_up

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
H100, QWEN, MIB = BY_CAPABILITY[9, 0], HeadShape(16384, 896, 151936, BF16), 2**20
LOG_PROB = Statistic("log_prob", label=0, weight=0)


def loss(reduction="mean", smoothing=0.0, scaling=UNSCALED, dtype=BF16, trains=(True, True), **settings):
    grad_dtypes = Head(*[dtype if is_trained else None for is_trained in trains])
    options = LabelLoss(FP32, reduction, -100, smoothing)
    return label_loss_query(options, scaling, operand_dtype=dtype, grad_dtypes=grad_dtypes, **settings)


def readout(*statistics, **settings):
    return Query(statistics, FP32, operand_dtype=BF16, grad_dtypes=Head(BF16, BF16), **settings)


def walks(query, shape=QWEN, hardware=H100, count=None, with_grads=True, has_row_stats=False, has_class_weights=False):
    plan = make_plan(query, shape, None, hardware)
    flags = count is not None, with_grads, HEAD_ROW_STATS * has_row_stats, has_class_weights
    return schedule(plan.preparing or plan, count or shape.rows, *flags)


def backends(*args, **kwargs):
    return [walk.backend for walk in walks(*args, **kwargs)]


def test_equal_calls_share_their_plan_and_their_walks():
    assert make_plan(loss(), QWEN, None, H100) is make_plan(loss(), HeadShape(*QWEN), None, H100)
    assert walks(loss()) is walks(loss()) and walks(loss()) is not walks(loss("sum"))


@pytest.mark.parametrize(
    ("query", "prepared"),
    [
        (loss(), Head(BF16, BF16)),
        (loss(dtype=FP16), Head(FP32, FP32)),  # the loss scale is not known yet
        (loss(dtype=FP16, memory_budget=64 * MIB), None),
        (loss("none"), None),
        (loss("none", trains=(True, False)), Head(FP32)),
        (loss("none", trains=(True, False), memory_budget=64 * MIB), None),
        (loss(trains=(False, False)), None),
        (readout(LOG_PROB), None),
        (readout(LOG_PROB, is_summed=True), Head(BF16, BF16)),
    ],
)
def test_which_gradients_a_forward_pass_prepares(query, prepared):
    plan = make_plan(query, QWEN._replace(dtype=query.operand_dtype), None, H100)
    assert (plan.preparing and plan.preparing.query.grad_dtypes) == prepared


@pytest.mark.parametrize(
    "query",
    [
        loss(),
        loss(smoothing=0.1),
        loss(scaling=Scaling(0.1, 30.0)),
        readout(LOG_PROB, Statistic("cross_entropy", q=STUDENT), Statistic("argmax"), is_summed=True),
    ],
)
def test_what_suits_the_softmax_inside_the_gemm(query):
    assert [backends(query, hardware=hardware) for hardware in (H100, GPU, CPU)] == [["in_gemm"], ["cublas"], ["torch"]]


@pytest.mark.parametrize(
    ("query", "shape"),
    [
        (loss(), QWEN._replace(hidden_size=4096)),
        (loss(), QWEN._replace(weights_are_aligned=False)),
        (loss(), QWEN._replace(rank=16)),  # beside a weight that trains
        (loss(), HeadShape(1024, 256, 32000, BF16)),
        (loss(dtype=FP16), QWEN._replace(dtype=FP16)),
        (loss(rounding=FP16), QWEN),
        (loss(smoothing=0.3), QWEN),
        (loss(smoothing=0.1), QWEN._replace(rows=512)),
        (loss(smoothing=0.1, scaling=Scaling(0.1, 30.0)), QWEN),
        (loss(scaling=Scaling(0.001, 1000.0)), QWEN),
        (readout(LOG_PROB, Statistic("logsumexp", slope=1), is_summed=True), QWEN),
        (readout(replace(LOG_PROB, width=4)), QWEN),
    ],
)
def test_what_stays_with_cublas(query, shape):
    assert backends(query, shape) == ["cublas"]


def test_class_weights_suit_the_epilogue_only_without_smoothing():
    assert [backends(loss(smoothing=share), has_class_weights=True) for share in (0, 0.1)] == [["in_gemm"], ["cublas"]]


def test_only_a_small_head_on_a_gpu_leaves_its_rows_uncounted():
    small = HeadShape(1024, 256, 32000, BF16)
    cases = (small, H100), (small, CPU), (QWEN, H100)
    assert [make_plan(loss(), shape, None, hardware).is_small for shape, hardware in cases] == [True, False, False]


@pytest.mark.parametrize(("rows", "chunks", "sum_dtype"), [(4096, 1, BF16), (16384, 3, BF16), (32768, 8, FP32)])
def test_many_chunks_add_the_weights_gradient_up_in_fp32(rows, chunks, sum_dtype):
    (walk,) = walks(loss(), QWEN._replace(rows=rows))
    assert (math.ceil(rows / walk.rows), walk.grad_dtypes.weight) == (chunks, sum_dtype)


@pytest.mark.parametrize(("rows", "blocks"), [(512, 1), (2048, 3), (5000, 7), (16384, 19), (32768, 19)])
def test_a_short_batch_takes_few_blocks_and_no_more_memory(rows, blocks):
    (walk,) = walks(loss("none"), QWEN._replace(rows=rows), has_row_stats=True)
    assert math.ceil(151936 / walk.classes) == blocks and walk.rows * walk.classes * 2 <= 256 * MIB


def test_a_changing_number_of_labels_gives_few_schedules_and_buffer_sizes():
    counts, shape = {bucket(count) for count in range(1, 2000)}, QWEN._replace(rows=2000)
    assert len(counts) < 250 and all(count <= bucket(count) <= 1.04 * count for count in range(1, 20000))
    assert {walks(loss(), shape, count=count)[0].buffer_rows for count in counts} == {512, 1024, 1536, 2000}


def test_a_ragged_vocabulary_with_a_bias_is_padded_if_the_budget_has_room():
    bert = HeadShape(16384, 768, 30522, BF16, has_bias=True)
    cases = (None, bert), (64 * MIB, bert), (None, bert._replace(has_bias=False))
    assert [walks(loss(memory_budget=b), shape, GPU)[0].copies_weight for b, shape in cases] == [True, False, False]


@settings(max_examples=500)
@given(
    shape=st.builds(HeadShape, st.integers(1, 10**5), st.integers(8, 4096), st.integers(1, 300_000), st.just(BF16)),
    budget=st.integers(4 * MIB, 2**33),
    reduction=st.sampled_from(["mean", "none"]),
    hardware=st.sampled_from([H100, GPU, CPU]),
)
def test_any_budget_holds_the_tiles_and_gives_each_gradient_once(shape, budget, reduction, hardware):
    found = walks(loss(reduction, memory_budget=budget), shape, hardware)
    assert sum(bool(walk.grad_dtypes.hidden) for walk in found) == sum(bool(w.grad_dtypes.weight) for w in found) == 1
    for walk in found:
        # Before the weight's gradient exists, a walk may use its memory.
        spare = 2 * shape.vocab_size * shape.hidden_size * walk.blocks_follow
        assert 0 < walk.rows <= shape.rows and 2 * walk.buffer_rows * round_up(walk.classes) <= budget + spare
        roundings = math.ceil(shape.rows / walk.rows)
        assert roundings <= 3 or FP32 in (walk.block_sum_dtype, walk.grad_dtypes.weight or FP32)


@pytest.mark.parametrize(("width", "classes", "rows"), [(128, 2**18, 4096), (128, 10**6, 1024), (4096, 10**6, 4096)])
def test_a_chunk_of_very_many_classes_has_fewer_rows_unless_the_head_is_wide(width, classes, rows):
    assert [walk.rows for walk in walks(loss(), HeadShape(65536, width, classes, BF16))] == [rows]
