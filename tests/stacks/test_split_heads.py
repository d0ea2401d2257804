"""Each query of a head whose classes are split between ranks gives what the whole head gives."""

import itertools
import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import ranks
from tests.support.heads import (
    ANY_SIZE_IN_FP8,
    BUDGETS,
    gemm_count,
    head_inputs,
    record_walks,
    step,
    synchronisations,
    tune,
)
from tests.support.helpers import assert_as_accurate, compiled_with_lossfuse, extended, leaf
from thunder_lossfuse import explain, functional
from thunder_lossfuse._trl.heads import OUTPUTS, Heads

CLASSES = 203
SIZES = {1: [(203,)], 2: [(130, 73), (0, 203)], 3: [(70, 2, 131), (1, 0, 202)]}
ALL_STATISTICS = {"entropy": True, "logsumexp": True, "mean_logit": True}


def _statistics(h, w, b, y, tau, **options):
    return functional.linear_statistics(h, w, y, linear_bias=b, **options)


def _wide(labels):
    return torch.stack([labels, labels.flip(0), labels, labels.clamp(max=3)], -1)


# Each takes the hidden states, the weight, the bias, the labels, a temperature that is learned, and more by name.
QUERIES = {
    "a mean": lambda h, w, b, y, tau, **more: functional.linear_cross_entropy(h, w, y, linear_bias=b, **more),
    "smoothing": lambda h, w, b, y, tau, **more: functional.linear_cross_entropy(
        h, w, y, linear_bias=b, label_smoothing=0.1, reduction="sum", **more
    ),
    "capped log-probabilities": lambda h, w, b, y, tau, **more: functional.linear_log_probs(
        h, w, y, linear_bias=b, temperature=0.7, softcap=5.0, **more
    ),
    "statistics": partial(_statistics, **ALL_STATISTICS),
    "top-k": partial(_statistics, top_k=5, softcap=7.0),
    "K labels": lambda h, w, b, y, tau, **more: _statistics(h, w, b, _wide(y), tau, entropy=True, **more),
    "a learned temperature": lambda h, w, b, y, tau, **more: _statistics(
        h, w, b, _wide(y), tau, temperature=tau, top_k=2, **ALL_STATISTICS, **more
    ),
}
DIVERGENCES = {
    "KL": functional.linear_kl_div,
    "reverse KL": partial(functional.linear_kl_div, reverse=True, reduction="none"),
    "Jensen-Shannon": partial(functional.linear_js_div, beta=0.3, reduction="none"),
}


def _own(tensor, sizes, mesh):
    return tensor.detach().split(sizes)[mesh.get_rank()].requires_grad_(tensor.requires_grad)


def _results(fn, *args):
    """The values, and the gradients for upstream gradients that are the same in each call."""
    results = fn(*args)
    results = [each for each in (results if isinstance(results, tuple) else [results]) if each is not None]
    trained = [each for each in results if each.requires_grad]
    upstreams = [torch.arange(each.numel()).view(each.shape).add(at).cos().to(each) for at, each in enumerate(trained)]
    inputs = [each for each in args if each is not None and each.requires_grad]
    return [*results, *torch.autograd.grad(trained, inputs, upstreams, materialize_grads=True)]


def _assert_alike(mesh, sizes, fn, args, by_class, **tolerance):
    """`by_class` has the places of the arguments that are split."""
    expected = _results(fn, *args)
    local = [_own(each, sizes, mesh) if at in by_class else each for at, each in enumerate(args)]
    actual = _results(partial(fn, process_group=mesh.get_group()), *local)
    expected = [_own(each, sizes, mesh) if each.shape[:1] == (CLASSES,) else each for each in expected]
    torch.testing.assert_close(actual, expected, **{"rtol": 2e-4, "atol": 2e-4, "equal_nan": True} | tolerance)


def _cases(mesh):
    return zip(SIZES[mesh.size()] * 2, BUDGETS, strict=False)


def _temperature(rows):
    return (0.5 + torch.rand(rows)).requires_grad_()


def each_query(mesh):
    for (sizes, budget), query in itertools.product(_cases(mesh), QUERIES.values()):
        args = *head_inputs((4, 6), classes=CLASSES), _temperature((4, 6))
        _assert_alike(mesh, sizes, partial(query, memory_budget=budget), args, (1, 2))


def each_divergence(mesh):
    def fn(function, h, w, b, teacher_hidden, teacher_weight, tau, **more):
        return function(h, w, teacher_hidden, teacher_weight, linear_bias=b, temperature=tau, mask=labels >= 0, **more)

    for (sizes, budget), function in itertools.product(_cases(mesh), DIVERGENCES.values()):
        *student, labels = head_inputs((4, 6), classes=CLASSES)
        teacher = [each.detach() for each in head_inputs((4, 6), 24, CLASSES)[:2]]
        tau = _temperature((4, 6)).requires_grad_(budget != BUDGETS[1])
        by_class = (1, 2) if budget == BUDGETS[2] else (1, 2, 4)  # the teacher may be whole
        _assert_alike(mesh, sizes, partial(fn, function, memory_budget=budget), (*student, *teacher, tau), by_class)


def an_adapter(mesh):
    def fn(name, h, w, y, low, up, **more):
        return QUERIES[name](h, w, None, y, None, adapter=(low, up), **more)

    for (sizes, budget), name in itertools.product(_cases(mesh), ("a mean", "statistics")):
        hidden, weight, _, labels = head_inputs((4, 6), classes=CLASSES)
        args = hidden, weight.detach(), labels, leaf(4, 6, 8), leaf(CLASSES, 8)
        _assert_alike(mesh, sizes, partial(fn, name, memory_budget=budget), args, (1, 4))


def a_shard_that_is_masked(mesh):
    hidden, weight, bias, labels = head_inputs((24,), classes=CLASSES, ignored=0)
    sizes = SIZES[mesh.size()][0]
    bias.data[: sizes[0] - (mesh.size() == 1)] = -math.inf
    args = hidden, weight, bias, labels.clamp(min=CLASSES - 1), None
    _assert_alike(mesh, sizes, partial(_statistics, logsumexp=True), args, (1, 2))


@contextmanager
def _tuned(**limits):
    with pytest.MonkeyPatch.context() as patch:
        tune(patch, has_kernels=True, least_work_for_sync=0, fewest_chunk_rows=1, **limits)
        yield record_walks(patch)


def after_the_gemm(mesh):
    """On the CPU, the interpreter runs the kernels."""
    with _tuned(widest_in_gemm=-1):
        for name, budget in (("smoothing", None), ("a learned temperature", BUDGETS[2])):
            args = *head_inputs((12,), classes=CLASSES), _temperature(12)
            _assert_alike(mesh, SIZES[mesh.size()][0], partial(QUERIES[name], memory_budget=budget), args, (1, 2))


def inside_the_gemm(mesh):
    """Some rows have a logit far above their label's, on one rank only."""

    def logged(h, w, b, y, tau, **more):
        found = _statistics(h, w, b, y, tau, **ALL_STATISTICS, **more)
        return found.log_probs, *(each.detach() for each in found[1:4])

    queries = [QUERIES["a mean"], QUERIES["smoothing"], QUERIES["capped log-probabilities"], logged]
    with _tuned(widest_in_gemm=2**20, fewest_smoothed_in_gemm=0, chunk_rows=12) as walks:
        for query, sizes in zip(queries * 2, [*SIZES[mesh.size()][:1] * 4, SIZES[mesh.size()][-1]], strict=False):
            hidden, weight, bias, labels = head_inputs((36,), 32, CLASSES, torch.bfloat16)
            hidden.data[:2] = 30 * weight.data[[5, -5]]
            labels[:2] = torch.tensor([CLASSES - 1, 0])
            exact = _results(query, *(each.double() for each in (hidden, weight, bias)), labels, None)
            whole = _results(query, hidden, weight, bias, labels, None)
            walks.clear()
            shards = [_own(each, sizes, mesh) for each in (weight, bias)]
            actual = _results(partial(query, process_group=mesh.get_group()), hidden, *shards, labels, None)
            assert walks[0] in ("rows", "sums")
            for ours, *others in zip(actual, whole, exact, strict=True):
                others = [_own(each, sizes, mesh) if each.shape[:1] == (CLASSES,) else each for each in others]
                assert_as_accurate(ours, *others, resolution=2**-12 if ours.dtype is torch.bfloat16 else 1e-6, norm=2)


def in_fp8_and_with_kept_exponentials(mesh):
    cases = ("a mean", {"grad_precision": "fp8"}), ("smoothing", {"grad_precision": "fp8"})
    for options in (
        {"grad_precision": "fp8"},
        {"grad_precision": "fp8", "memory_budget": 2**30},
        {"memory_budget": 2**30},
    ):
        cases += (("capped log-probabilities", options),)
    expected = ["rows, fp8", "rows, fp8", "classes, fp8", "classes, kept, fp8", "classes, kept"]
    with _tuned(widest_in_gemm=2**20, fewest_smoothed_in_gemm=0, **ANY_SIZE_IN_FP8) as walks:
        for (name, options), walk, sizes in zip(cases, expected, itertools.cycle(SIZES[mesh.size()]), strict=False):
            hidden, weight, bias, labels = head_inputs((36,), 32, CLASSES, torch.bfloat16)
            hidden.data[:2], labels[:2] = 30 * weight.data[[5, -5]], torch.tensor([CLASSES - 1, 0])
            exact = _results(QUERIES[name], *(each.double() for each in (hidden, weight, bias)), labels, None)
            shards = [_own(each, sizes, mesh) for each in (weight, bias)]
            query = partial(QUERIES[name], process_group=mesh.get_group(), **options)
            for ours, whole in zip(_results(query, hidden, *shards, labels, None), exact, strict=True):
                own = _own(whole, sizes, mesh) if whole.shape[:1] == (CLASSES,) else whole
                assert (ours - own).norm() <= (0.015 if ours.dtype is torch.bfloat16 else 1e-5) * whole.norm(), name
            assert walks[-1] == walk


def trls_outputs_inside_the_gemm(mesh):
    """With a vocabulary that is padded, so that the last rank has fewer classes."""

    def outputs(weight):
        return Heads(None).log_probs(hidden, weight, None, labels, 0.8, 0, None, 1.0, OUTPUTS, vocab_size=CLASSES - 9)

    hidden, weight, *_ = head_inputs((24,), 32, CLASSES, torch.bfloat16)
    labels = (hidden @ weight[:-9].T).argmax(1).index_fill(0, torch.arange(6), 7)
    with _tuned(widest_in_gemm=2**20) as walks, torch.no_grad():
        ours = outputs(ranks.split(weight, mesh))
        assert walks == ["sums"]
        torch.testing.assert_close(ours, outputs(weight), rtol=1e-4, atol=1e-4)
    assert 12 < ours[4].sum() < 24


def in_half_precision(mesh):
    """An adapter with the softmax inside the GEMM, and fp16, whose prepared gradient has a loss scale."""

    def adapted(h, w, y, low, up, **more):
        return functional.linear_cross_entropy(h, w, y, adapter=(low, up), **more)

    sizes = SIZES[mesh.size()][0]
    for dtype in (torch.bfloat16, torch.float16):
        hidden, weight, _, labels = head_inputs((24,), 32, CLASSES, dtype)
        args = hidden, weight.detach(), labels, leaf(24, 8, dtype=dtype), leaf(CLASSES, 8, dtype=dtype)
        with _tuned(widest_in_gemm=2**20) as walks:
            _assert_alike(mesh, sizes, adapted, args, (1, 4), rtol=0.02, atol=2e-3)
        assert walks == ["rows"] * 2 * (dtype is torch.bfloat16)


def the_work_and_the_traffic_of_a_step(mesh):
    """docs/distributed.md has these counts."""
    rows, width, dtype, sizes = 96, 32, torch.bfloat16, SIZES[mesh.size()][0]
    hidden, weight, _, labels = head_inputs((rows,), width, CLASSES, dtype, ignored=0)
    labels[::2], shard = -100, _own(weight, sizes, mesh)
    loss = partial(functional.linear_cross_entropy, process_group=mesh.get_group())
    run, tokens = partial(step, loss, hidden, shard, labels), rows // 2
    compared, summed = ("all_gather", 528), ("all_reduce", tokens * width * 4)
    for widest, in_a_chunk in ((2**20, [("all_reduce", 24), ("all_gather", 8)]), (-1, [("all_gather", 36)])):
        with _tuned(widest_in_gemm=widest, chunk_rows=tokens // 2, chunk_stretch=1):
            run()
            chunks = [(name, size * tokens // 2) for name, size in in_a_chunk] * 2
            assert ranks.collectives(run) == ([*chunks, compared] if labels.is_cuda else [compared, *chunks]) + [summed]
    with _tuned(widest_in_gemm=-1):
        assert gemm_count(run, tokens, shard) == 3


def only_the_first_call_waits(mesh):
    hidden, weight, _, labels = head_inputs((96,), 32, CLASSES, torch.bfloat16)
    run = partial(
        step, partial(functional.linear_cross_entropy, process_group=mesh.get_group()), hidden, weight, labels
    )
    assert synchronisations(run) == 0
    with _tuned():  # a large head counts its rows
        assert synchronisations(run) == 1


def a_later_call_with_other_labels_stops_the_gpu(mesh):
    hidden, weight, _, labels = head_inputs(classes=CLASSES, ignored=0)
    for shift in (0, mesh.get_rank()):
        functional.linear_cross_entropy(hidden, weight, labels.roll(shift), process_group=mesh.get_group()).item()


def dtensors_in_eager_and_under_thunder(mesh):
    def statistics(h, w, y, teacher_hidden, teacher_weight):
        found = functional.linear_statistics(h, w, y, entropy=True, top_k=2)
        return found.log_probs, found.entropy, found.top_log_probs, found.top_classes

    def divergence(h, w, y, teacher_hidden, teacher_weight):
        return functional.linear_js_div(h, w, teacher_hidden, teacher_weight, temperature=2.0)

    hidden, weight, _, labels = head_inputs((4, 6), classes=CLASSES)
    teacher_hidden, teacher_weight = (each.detach() for each in head_inputs((4, 6), 24, CLASSES)[:2])
    shards = [ranks.split(each.detach(), mesh).requires_grad_(each.requires_grad) for each in (weight, teacher_weight)]
    for fn in (statistics, divergence):
        expected, compiled = (
            _results(fn, hidden, weight, labels, teacher_hidden, teacher_weight),
            compiled_with_lossfuse(fn),
        )
        for ours in (fn, compiled):
            actual = _results(ours, hidden, shards[0], labels, teacher_hidden, shards[1])
            torch.testing.assert_close([*map(ranks.whole, actual)], expected, rtol=1e-4, atol=1e-4)
        assert "linear, sharded classes" in explain(compiled)


def a_later_call_with_other_rows_and_a_second_derivative(mesh):
    hidden, weight, _, labels = head_inputs(classes=CLASSES, ignored=0)
    loss = partial(functional.linear_cross_entropy, process_group=mesh.get_group())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss(hidden, weight, labels), hidden, create_graph=True)
    with pytest.raises(ValueError, match="the same labels"):
        loss(hidden, weight, labels.roll(mesh.get_rank()))
    with pytest.raises(ValueError, match="the same hidden states"):
        loss(hidden + mesh.get_rank(), weight, labels)


def only_one_rank_keeps_a_loss(mesh):
    """It holds a prepared gradient, which on one GPU would keep the next loss from preparing its own."""
    hidden, weight, _, labels = head_inputs(classes=CLASSES)
    shard, group = _own(weight, SIZES[mesh.size()][0], mesh), mesh.get_group()
    loss = partial(functional.linear_cross_entropy, process_group=group)
    kept = [loss(hidden, shard, labels)][: mesh.get_rank()]
    expected = step(lambda h, w, y: F.cross_entropy(h @ w.T, y), hidden, weight, labels)
    for _ in range(2):
        torch.testing.assert_close(step(loss, hidden, shard, labels)[:2], expected[:2])
    assert len(kept) == min(mesh.get_rank(), 1)


IN_TORCH = [each_query, each_divergence, an_adapter, a_shard_that_is_masked, only_one_rank_keeps_a_loss]
IN_TORCH += [dtensors_in_eager_and_under_thunder]
ON_KERNELS = [after_the_gemm, inside_the_gemm, the_work_and_the_traffic_of_a_step]
ON_KERNELS += [trls_outputs_inside_the_gemm, in_half_precision, in_fp8_and_with_kept_exponentials]


@pytest.mark.parametrize("count", [extended(2), 3])
def test_in_torch(count):
    ranks.run([*IN_TORCH, a_later_call_with_other_rows_and_a_second_derivative], count)


@pytest.mark.interpreter
@pytest.mark.parametrize("count", [2, extended(3)])
def test_on_the_interpreted_kernels(count):
    ranks.run(ON_KERNELS, count)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", [*IN_TORCH, *ON_KERNELS])
def test_two_ranks_on_one_gpu(scenario):
    ranks.run([scenario], 2, "cuda")


@pytest.mark.gpu
def test_the_assertion_on_the_device(capfd):
    with pytest.raises((torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException)):
        ranks.run([a_later_call_with_other_labels_stops_the_gpu], 2, "cuda")
    assert "the same labels" in "".join(capfd.readouterr())


@pytest.mark.gpu
def test_one_rank_over_nccl():
    ranks.run([inside_the_gemm, only_the_first_call_waits, after_the_gemm], 1, "cuda", "nccl")
