"""The softmax inside the logits' GEMM: its numbers, and which walk a loss takes."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import deferred, readers
from tests.support.heads import (
    FUSED,
    flat_loss,
    gemm_count,
    head_inputs,
    head_loss,
    in_functional,
    peak_bytes,
    step,
    tune,
)
from tests.support.helpers import assert_as_accurate, assert_matches_eager, check, compiled_with_lossfuse, extended
from thunder_lossfuse import functional
from thunder_lossfuse._head import rows as _rows

BF16 = torch.bfloat16
WALKS = {"mean": ["rows"], "sum": ["rows"], "none": ["sums", "classes"]}
both_walks = pytest.mark.parametrize("reduction", ["mean", "none"])


def inputs(rows=(24,), width=16, classes=300, ignored=0.0):
    """Three tiles of classes, the last in part."""
    return head_inputs(rows, width, classes, BF16, ignored)


def taken(walks):
    """Returns the walks since the last call."""
    found, walks[:] = walks.copy(), []
    return found


def assert_as_eager(walks, *args, reduction, budget=None, expected=None, **options):
    ours, eager = (partial(fn, reduction=reduction, **options) for fn in (in_functional, head_loss))
    assert_matches_eager(partial(ours, memory_budget=budget), eager, *args, norm=2)
    assert taken(walks) == (WALKS[reduction] if expected is None else expected)


def three_results(*args, upstream=None, **options):
    """Ours, eager's and the exact ones."""
    wide = [each if each is None else each.detach().double().requires_grad_() for each in args[:3]]
    runs = (in_functional, args), (head_loss, args), (head_loss, (*wide, *args[3:]))
    return [step(partial(fn, **options), *each, upstream=upstream) for fn, each in runs]


@both_walks
def test_several_tiles_of_each_kind(in_gemm, reduction):
    assert_as_eager(in_gemm, *inputs((150,), 72, 601, ignored=0.1), reduction=reduction)


def test_more_tiles_of_rows_than_go_together(in_gemm, monkeypatch):
    hidden, weight, _, labels = inputs((17 * 128 + 5,), 8)
    tune(monkeypatch, chunk_rows=4096)
    assert_as_eager(in_gemm, hidden.detach(), weight.detach(), None, labels, reduction="none", expected=["sums"])


@pytest.mark.parametrize(
    ("reduction", "chunk_rows", "budget", "expected"),
    [
        ("mean", 16, None, ["rows"]),  # three chunks
        ("mean", 8, None, ["rows"]),  # an fp32 sum
        ("none", 4, None, ["sums", "classes"]),  # three parts of the rows, and a block for each tile
        ("none", 2, None, ["sums", "classes"]),  # an fp32 sum
        ("mean", 512, 17_000, ["sums", "classes"]),
        extended("mean", 512, 4_000, []),  # not even a tile fits
    ],
)
def test_chunks_and_blocks(in_gemm, monkeypatch, reduction, chunk_rows, budget, expected):
    tune(monkeypatch, chunk_rows=chunk_rows, chunk_stretch=1.01)
    args = inputs((50,), 32, 600, ignored=0.1)
    assert_as_eager(in_gemm, *args, reduction=reduction, budget=budget, expected=expected)


@both_walks
def test_every_option_together_in_thunder(in_gemm, reduction):
    def fn(hidden, weight, bias, labels, class_weights):
        logits = 4 * torch.tanh(F.linear(hidden, weight, bias).float() * 0.2)
        return 3 * flat_loss(logits, labels, class_weights, reduction=reduction)

    check(fn, *inputs((2, 20), ignored=0.3), torch.rand(300) + 0.5, uses=FUSED, norm=2)
    assert in_gemm == WALKS[reduction]


@pytest.mark.parametrize(
    ("trained", "reduction", "expected", "in_cublas"),
    [
        ("h", "mean", ["rows"], 1),
        ("w", "mean", ["rows"], 1),
        ("b", "mean", ["rows"], 0.5),
        ("h", "none", ["rows"], 1),
        ("w", "none", ["sums", "classes"], 1),
        ("hb", "none", ["sums", "rows"], 1.5),
        ("", "none", ["sums"], 0),
    ],
)
def test_only_the_wanted_gradients(in_gemm, trained, reduction, expected, in_cublas):
    *operands, labels = inputs()
    args = *(each.requires_grad_(name in trained) for name, each in zip("hwb", operands, strict=True)), labels
    assert_as_eager(in_gemm, *args, reduction=reduction, expected=expected)
    assert gemm_count(partial(step, partial(in_functional, reduction=reduction), *args), 24, args[1]) == in_cublas


@both_walks
def test_autocast_leaves_fp32_gradients_unrounded(in_gemm, kernel_device, reduction):
    args, autocast = head_inputs(classes=300), torch.autocast(kernel_device, BF16)
    ours, eager = (autocast(partial(fn, reduction=reduction)) for fn in (in_functional, head_loss))
    assert_matches_eager(ours, eager, *args, norm=2)
    assert in_gemm == WALKS[reduction]
    assert all((each != each.to(BF16)).float().mean() > 0.5 for each in step(ours, *args)[1:3])


def _log_probs(hidden, weight, bias, labels):
    return readers.log_probs(F.linear(hidden, weight, bias).float() / 0.7, labels)


@pytest.mark.parametrize(
    ("use", "is_frozen", "expected"),
    [
        (lambda values, labels: values, False, ["sums", "classes"]),
        (lambda values, labels: values, True, ["rows"]),
        (readers.masked_mean, False, ["sums", "rows"]),
    ],
)
def test_log_probabilities_in_thunder(in_gemm, use, is_frozen, expected):
    hidden, weight, bias, labels = inputs((2, 12), ignored=0.3)
    args = hidden, weight.requires_grad_(not is_frozen), bias.requires_grad_(not is_frozen), labels
    check(lambda *args: use(_log_probs(*args), args[3]), *args, uses="linear_readout", norm=2)
    assert sorted(in_gemm) == sorted(expected)


def test_a_readouts_other_values(in_gemm):
    def fn(hidden, weight, bias, labels):
        logits = F.linear(hidden, weight, bias).float()
        return logits.gather(-1, labels[:, None]), logits.logsumexp(-1)

    with torch.no_grad():
        check(fn, *inputs(), uses="linear_readout", norm=2)
    assert in_gemm == ["sums"]


def exact_inputs(*args, **kwargs):
    """bf16 holds their logits, many of which tie for the largest."""
    *operands, labels = inputs(*args, **kwargs)
    return *(each.detach().mul(2).round().clamp(-1, 1).requires_grad_() for each in operands), labels


@pytest.mark.parametrize(("offset", "spread", "cap"), [(0, 1, None), (-150, 1, None), (0, 16, None), (0, 1, 10.0)])
def test_the_statistics_that_trainers_log(in_gemm, offset, spread, cap):
    """At the larger spread, rows overflow."""

    def fn(hidden, weight, bias, labels):
        z = F.linear(hidden, weight, bias).float()
        z = (z if cap is None else cap * torch.tanh(z / cap)) / 0.7
        logged = z.detach()
        loss = readers.masked_mean(readers.at(z.log_softmax(-1), labels), labels)
        return loss, readers.entropy(logged), logged.mean(-1), logged.argmax(-1)

    hidden, weight, bias, labels = exact_inputs((40,), ignored=0.2)
    head = (each.detach().requires_grad_() for each in (weight * spread, bias * spread + offset))
    check(fn, hidden, *head, labels, uses="linear_readout", norm=2, scale=max(abs(offset), 40))
    assert sorted(in_gemm) == ["rows", "sums"]


@pytest.mark.parametrize(("factor", "expected"), [(0.0, ["sums", "classes"]), (0.1, ["sums"])])
def test_an_entropy_whose_upstream_gradient_may_be_zero(in_gemm, factor, expected):
    def ours(hidden, weight, bias, labels):
        found = functional.linear_statistics(hidden, weight, labels, linear_bias=bias, entropy=True)
        return found.log_probs + factor * found.entropy

    def plain(hidden, weight, bias, labels):
        z = F.linear(hidden, weight, bias).float()
        return readers.at(z.log_softmax(-1), labels) + factor * readers.entropy(z)

    assert_matches_eager(ours, plain, *inputs((64,)), norm=2)
    assert in_gemm == expected


@pytest.mark.parametrize(
    ("reduction", "trained", "rank", "expected"),
    [
        ("mean", "hbaB", 8, ["rows"]),
        ("none", "haB", 72, ["sums", "rows"]),
        ("sum", "B", 8, ["rows"]),
        extended("mean", "a", 8, ["rows"]),
        extended("mean", "aB", 16, ["rows"]),
        extended("none", "haB", 24, ["sums", "rows"]),
        extended("sum", "haB", 32, ["rows"]),
        extended("mean", "haB", 4, []),
    ],
)
def test_an_adapter(in_gemm, monkeypatch, reduction, trained, rank, expected):
    def ours(hidden, weight, bias, states, matrix, labels):
        return in_functional(hidden, weight, bias, labels, adapter=(states, matrix), reduction=reduction)

    def plain(hidden, weight, bias, states, matrix, labels):
        return flat_loss(
            (F.linear(hidden, weight, bias) + F.linear(states, matrix)).float(), labels, reduction=reduction
        )

    tune(monkeypatch, chunk_rows=64)
    *head, labels = inputs((150,), 72, ignored=0.1)
    operands = zip("hwbaB", (*head, *inputs((150,), rank)[:2]), strict=True)
    assert_matches_eager(
        ours, plain, *(each.requires_grad_(name in trained) for name, each in operands), labels, norm=2
    )
    assert in_gemm == expected


@pytest.mark.parametrize(("program", "expected"), [(flat_loss, ["rows"]), (readers.log_probs, ["sums", "rows"])])
def test_deferred_logits(in_gemm, program, expected):
    deferred.check(deferred.on_head(program, torch.Tensor.float), *inputs((2, 12), ignored=0.3))
    assert in_gemm == expected


def _peaked(hidden, weight, bias, labels):
    """As a trained model's: wide logits, and labels that are drawn from their softmax."""
    weight.mul_(3)
    labels.copy_(torch.multinomial(F.linear(hidden, weight, bias).float().softmax(-1), 1)[:, 0])


def _a_label_far_below(gap):
    def change(hidden, weight, bias, labels):
        labels[5], bias[7] = 7, -gap

    return change


def _a_class_far_above(hidden, weight, bias, labels):
    bias[299] = 100


def _ruled_out(hidden, weight, bias, labels):
    """All of the first tile, and more."""
    bias[:270] = -torch.inf
    labels.copy_(270 + labels % 30)


def _a_label_ruled_out(hidden, weight, bias, labels):
    bias.sub_(150)[labels[5]] = -torch.inf


def _beside_huge_logits(hidden, weight, bias, labels):
    weight.zero_()
    bias.fill_(1e30)


def _a_common_direction(hidden, weight, bias, labels):
    hidden.add_(3)
    weight.mul_(0.1).add_(0.5)
    labels.remainder_(3)


VALUES = {
    "peaked": _peaked,
    "a label 35 below": _a_label_far_below(35),
    "a label 100 below": _a_label_far_below(100),
    "a label 10000 below": _a_label_far_below(10000),
    "a class 100 above": _a_class_far_above,
    "-inf from a bias": _ruled_out,
    "-inf at a label": _a_label_ruled_out,
    "near 150": lambda hidden, weight, bias, labels: bias.add_(150),
    "near -150": lambda hidden, weight, bias, labels: bias.sub_(150),
    "all 1e30": _beside_huge_logits,
    "a common direction": _a_common_direction,
    "one label for all": lambda hidden, weight, bias, labels: labels.fill_(256),
}


@both_walks
@pytest.mark.parametrize("values", VALUES)
def test_hard_values(in_gemm, values, reduction):
    args = inputs()
    with torch.no_grad():
        VALUES[values](*args)
    assert_as_eager(in_gemm, *args, reduction=reduction)


@both_walks
@pytest.mark.parametrize("shares_label", [False, True])
def test_a_confident_token_keeps_its_small_gradient(in_gemm, reduction, shares_label):
    hidden, weight, _, _ = (each.detach() for each in inputs(width=32))
    weight = F.normalize(weight.float(), dim=1).to(BF16)
    labels = torch.arange(24) // (1 + shares_label)
    args = (hidden / 8 + 24 * weight[labels]).requires_grad_(), weight.requires_grad_(), None, labels
    ours, _, exact = three_results(*args, reduction=reduction)
    assert exact[0].max() < 1e-3 and in_gemm == WALKS[reduction]
    for actual, expected in zip(ours[1:], exact[1:], strict=True):
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


@both_walks
@pytest.mark.parametrize("values", ["peaked", "a label 100 below", "-inf from a bias", "a common direction"])
def test_smoothing(in_gemm, monkeypatch, values, reduction):
    tune(monkeypatch, chunk_rows=8)
    args = inputs()
    with torch.no_grad():
        VALUES[values](*args)
    args[3][::6] = -100
    assert_as_eager(in_gemm, *args, reduction=reduction, label_smoothing=0.2)


@both_walks
def test_a_softmax_that_the_smoothed_target_cancels(in_gemm, reduction):
    """As after training. The hidden states are alike, so an error in the target's term would add up over the rows."""
    hidden, weight, bias, _ = inputs((128,))
    hidden.detach().mul_(0.1).add_(1)
    weight.detach().mul_(0.1)
    bias.detach().copy_(-weight.detach().sum(1))[0] += math.log(0.9 / 0.1 * 300)
    args, upstream = (
        (hidden, weight, bias, torch.zeros(128, dtype=torch.int64)),
        torch.ones(() if reduction == "mean" else 128),
    )
    results = three_results(*args, reduction=reduction, label_smoothing=0.1, upstream=upstream)
    for ours, eager, exact in list(zip(*results, strict=True))[1:]:
        assert_as_accurate(ours, eager, exact, 0.0, norm=2)
    assert_as_accurate(*(each[2][1:] for each in results), 0.0, norm=2)
    assert in_gemm == WALKS[reduction]


@pytest.mark.parametrize(("upstream", "smoothing"), [(1.0, 0.0), (3.0, 0.0), (1.0, 0.2)])
def test_the_error_where_eagers_is_least(in_gemm, upstream, smoothing):
    """At the start of training a label's term is exact in eager, and is all of its class's gradient."""
    hidden, weight, _, labels = inputs((16,), classes=4096)
    args = hidden, weight.detach().mul_(0.05).requires_grad_(), None, labels
    ours, eager, exact = three_results(
        *args, reduction="sum", upstream=torch.tensor(upstream), label_smoothing=smoothing
    )
    is_unlabelled = torch.ones(4096, dtype=torch.bool).index_fill(0, labels, False)
    for results in list(zip(ours, eager, exact, strict=True))[1:]:
        assert_as_accurate(*results, 0.0, norm=2)
    assert_as_accurate(*(each[2][is_unlabelled] for each in (ours, eager, exact)), 0.0, norm=2)
    assert in_gemm == ["rows"]


@pytest.mark.parametrize(("reduction", "is_frozen"), [("sum", False), ("none", False), ("none", True)])
@pytest.mark.parametrize(("classes", "wrong"), [(2, 1), (300, 299), extended(17000, 16900)])
def test_a_token_that_is_sure_of_a_wrong_class_has_eagers_accuracy(in_gemm, classes, wrong, reduction, is_frozen):
    """The logits are exact, and the two classes' rows of the weight differ only in their first column."""
    hidden, weight = torch.randint(-1, 2, (32, 16)).to(BF16), torch.ones(classes, 16, dtype=BF16)
    hidden[:, 0], weight[:, 0] = 8 + torch.arange(32) / 4, -2
    weight[0, 0], weight[wrong, 0] = 0, 1
    args = hidden.requires_grad_(), weight.requires_grad_(not is_frozen), None, torch.zeros(32, dtype=torch.int64)
    results = three_results(*args, reduction=reduction, upstream=torch.ones(() if reduction == "sum" else 32))
    assert_as_accurate(*(each[1] for each in results), 0.0, norm=2)
    assert in_gemm == (["rows"] if is_frozen else WALKS[reduction])


def test_a_tie_of_two_wrong_classes_errs_by_the_rounding_of_one(in_gemm):
    hidden, weight = torch.zeros(32, 16, dtype=BF16), torch.ones(300, 16, dtype=BF16)
    hidden[:, 0], weight[:, 0] = 12 + torch.arange(32) / 8, -2
    weight[0, 0], weight[[5, 299], 0] = 0, 1
    labels = torch.zeros(32, dtype=torch.int64)
    ours, _, exact = three_results(hidden.requires_grad_(), weight, None, labels, reduction="sum")
    assert (ours[1] - exact[1]).abs().max() <= 2**-9 and in_gemm == ["rows"]


def test_a_tokens_loss_has_the_same_bits_in_any_batch_and_with_any_gradients(in_gemm):
    hidden, weight, bias, labels = inputs((40,))
    losses = partial(in_functional, reduction="none")
    expected = losses(hidden, weight, bias, labels).detach()[:20]
    # The second half now overflows.
    hidden = torch.cat((hidden[:20], 60 * hidden[20:])).detach().requires_grad_()
    with torch.no_grad():
        found = [losses(hidden, weight, bias, labels)[:20], losses(hidden[:20], weight, bias, labels[:20])]
    found.append(losses(hidden, weight.detach(), bias.detach(), labels).detach()[:20])
    torch.testing.assert_close(found, [expected] * 3, rtol=0, atol=0)
    assert in_gemm == ["sums", "sums", "sums", "rows"]


@both_walks
def test_a_second_backward_pass_gives_the_same_bits_and_nothing_is_overwritten(in_gemm, reduction):
    args = inputs(ignored=0.2)
    operands = args[:3]
    operands[2].detach()[7] = 100
    before = [each.detach().clone() for each in args]
    loss = in_functional(*args, reduction=reduction)
    backward = partial(torch.autograd.grad, loss, operands, torch.full_like(loss, 0.3), retain_graph=True)
    torch.testing.assert_close([*backward(), *args], [*backward(), *before], rtol=0, atol=0)
    assert in_gemm == WALKS[reduction] + WALKS[reduction][-1:]


def test_statistics_that_a_hook_has_copied_are_computed_again(in_gemm):
    """In eager the hook would get none."""
    ours = torch.compile(partial(in_functional, reduction="none"), backend="aot_eager", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_matches_eager(ours, partial(head_loss, reduction="none"), *inputs(ignored=0.2), norm=2)
    assert in_gemm == ["sums", "rows"]


@pytest.mark.parametrize("reduction", [extended("mean"), "none"])
def test_under_torch_compile(in_gemm, reduction):
    ours = torch.compile(partial(in_functional, reduction=reduction), backend="aot_eager", fullgraph=True)
    assert_matches_eager(ours, partial(head_loss, reduction=reduction), *inputs(ignored=0.2), norm=2)
    assert in_gemm == WALKS[reduction]


@pytest.fixture
def without_a_sync(monkeypatch):
    """As while a CUDA graph is captured."""
    monkeypatch.setattr(_rows, "is_captured", lambda device: True)


@both_walks
@pytest.mark.parametrize(("ignored", "smoothing"), [(0.3, 0.0), (1.0, 0.0), (0.3, 0.1)])
def test_ignored_rows_that_stay_in_the_gemms(in_gemm, without_a_sync, reduction, ignored, smoothing):
    hidden, weight, bias, labels = inputs(ignored=ignored)
    hidden.detach()[labels < 0] *= 100
    class_weights = None if smoothing else torch.rand(300) + 0.5
    assert_as_eager(
        in_gemm, hidden, weight, bias, labels, class_weights, reduction=reduction, label_smoothing=smoothing
    )
    assert not step(partial(in_functional, reduction=reduction), hidden, weight, bias, labels)[1][labels < 0].any()


def test_ignored_rows_that_only_the_backward_pass_takes(in_gemm, monkeypatch):
    """They have no statistics."""
    *operands, labels = inputs(ignored=0.3)
    operands[2].detach().add_(150)
    losses = in_functional(*operands, labels, reduction="none")
    backward = partial(torch.autograd.grad, losses, operands, torch.randn(24), retain_graph=True)
    expected = backward()
    monkeypatch.setattr(_rows, "is_captured", lambda device: True)
    torch.testing.assert_close(backward(), expected)
    assert in_gemm == ["sums", "classes", "classes"]


@both_walks
@pytest.mark.parametrize("label", [300, -1, 2**32 + 3])
def test_a_label_out_of_range_without_a_sync_gives_nan(in_gemm, without_a_sync, reduction, label):
    *operands, labels = inputs()
    labels[5] = label
    loss, for_hidden, *_ = step(partial(in_functional, reduction=reduction), *operands, labels)
    assert loss.isnan().sum() == 1 and for_hidden.isnan().any(1).nonzero().tolist() == [[5]]
    assert in_gemm == WALKS[reduction]


def test_a_token_without_weight_may_hold_nan(in_gemm, without_a_sync):
    hidden, weight, bias, labels = inputs()
    upstream, compiled = torch.randn(24).index_fill(0, torch.tensor(3), 0), compiled_with_lossfuse(_log_probs)
    expected = step(compiled, hidden, weight, bias, labels, upstream=upstream)[1]
    hidden.detach()[3] = torch.nan
    values, actual, *_ = step(compiled, hidden, weight, bias, labels, upstream=upstream)
    assert torch.equal(actual, expected) and values.isnan().nonzero().tolist() == [[3]]
    assert in_gemm == ["sums", "classes"] * 2


@both_walks
def test_nan_reaches_its_own_token_and_hides_no_overflow(in_gemm, reduction):
    hidden, weight, bias, labels = inputs()
    hidden.detach()[3], labels[5], bias.detach()[7] = torch.nan, 7, -100
    ours, eager, _ = three_results(hidden, weight, bias, labels, reduction=reduction)
    torch.testing.assert_close(ours[:2], eager[:2], rtol=0.1, atol=0.05, equal_nan=True)
    assert ours[2].isnan().all() and in_gemm == WALKS[reduction]


@both_walks
def test_strided_operands(in_gemm, reduction):
    hidden, weight, bias, labels = (each.detach() for each in inputs((3, 9)))
    operands = hidden.transpose(0, 1)[1:], weight.repeat(1, 2)[:, 16:], bias.repeat(2)[::2]
    args = *(each.requires_grad_() for each in operands), labels.T[1:]
    assert_matches_eager(
        partial(in_functional, reduction=reduction),
        lambda *args: head_loss(*args, reduction=reduction).view(() if reduction == "mean" else (8, 3)),
        *args,
        norm=2,
    )
    assert in_gemm == WALKS[reduction]


def _at_an_odd_address(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor.detach()).requires_grad_()


@both_walks
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_the_valid_rows_are_gathered_from_any_address(in_gemm, monkeypatch, reduction, ignore_index):
    tune(monkeypatch, chunk_rows=4)
    hidden, weight, bias, labels = inputs((2, 12), classes=256)
    labels[:, 1::3], hidden = ignore_index, _at_an_odd_address(hidden)
    hidden.detach()[:, 1::3] = torch.nan
    ours, is_valid = partial(in_functional, ignore_index=ignore_index, reduction=reduction), labels != ignore_index
    loss, *actual = step(ours, hidden, weight, bias, labels)
    expected = step(lambda hidden, *others: ours(hidden[is_valid], *others), hidden, weight, bias, labels[is_valid])
    torch.testing.assert_close((loss[is_valid] if loss.ndim else loss, *actual), expected, rtol=0, atol=0)
    assert in_gemm == 2 * WALKS[reduction]


UNSUITED = {
    "fp16": lambda h, w, y: functional.linear_cross_entropy(h.half(), w.half(), y),
    "fp32": lambda h, w, y: functional.linear_cross_entropy(h.float(), w.float(), y),
    "much smoothing": partial(functional.linear_cross_entropy, label_smoothing=0.3),
    "smoothing under a cap": partial(functional.linear_cross_entropy, label_smoothing=0.1, softcap=30.0),
    "smoothing with class weights": lambda h, w, y: functional.linear_cross_entropy(
        h, w, y, weight=torch.ones(300), label_smoothing=0.1
    ),
    "a large cap": partial(functional.linear_cross_entropy, softcap=1e4),
    "an odd width": lambda h, w, y: functional.linear_cross_entropy(h[:, :15], w[:, :15], y),
    "a transposed weight": lambda h, w, y: functional.linear_cross_entropy(h, w.T.contiguous().T, y),
    "an odd weight": lambda h, w, y: functional.linear_cross_entropy(h, _at_an_odd_address(w), y),
    "odd hidden states": lambda h, w, y: functional.linear_cross_entropy(_at_an_odd_address(h), w, y),
    "a teacher": lambda h, w, y: functional.linear_kl_div(h, w, h, -w),
}


@pytest.mark.parametrize("name", UNSUITED)
def test_what_it_does_not_suit_stays_with_cublas(in_gemm, name):
    hidden, weight, _, labels = inputs((8,))
    assert UNSUITED[name](hidden, weight, labels).isfinite() and not in_gemm


@pytest.mark.parametrize(
    ("reduction", "budget", "expected"),
    [("mean", 2**20, ["rows"]), ("mean", 2**18, ["sums", "classes"]), extended("none", 2**18, ["sums", "classes"])],
)
def test_the_scratch_memory_keeps_the_budget(in_gemm, monkeypatch, reduction, budget, expected):
    tune(monkeypatch, fewest_chunk_rows=64)
    hidden, weight, _, labels = inputs((192,), 64, 4096, ignored=0.1)
    run = partial(step, partial(in_functional, reduction=reduction, memory_budget=budget), hidden, weight, None, labels)
    beside = 128 * 192 + (2**18 if hidden.is_cpu else 0)  # row vectors, and the CPU's smallest pieces
    assert peak_bytes(run) - hidden.nbytes - weight.nbytes <= budget + beside and in_gemm == expected
