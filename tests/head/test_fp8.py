"""The softmax's tail in 8 bits: its numbers on ordinary and on extreme inputs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.heads import errors_against_float64, flat_loss, head_inputs, head_loss, in_functional, step, tune
from tests.support.helpers import extended
from thunder_lossfuse import functional
from thunder_lossfuse._kernels.head import product
from thunder_lossfuse._planner import fp8 as sizes

BF16 = torch.bfloat16
CHUNKS, BLOCKS = ["rows, fp8"], ["sums, fp8", "classes, fp8"]
WALKS = {"mean": CHUNKS, "sum": CHUNKS, "none": BLOCKS}
both_walks = pytest.mark.parametrize("reduction", ["mean", "none"])
mostly_chunks = pytest.mark.parametrize("reduction", ["mean", extended("none")])
OF_ONE_TERM = 0.09  # a product of an e5m2 and an e4m3 errs by 6% on average, and so may a row of few such terms
in_fp8_head = partial(in_functional, grad_precision="fp8")


def inputs(rows=(24,), width=16, classes=300, ignored=0.0):
    return head_inputs(rows, width, classes, BF16, ignored)


def assert_close(walks, *args, reduction, expected=None, budget=None, upstream=None, bound=0.012, **options):
    """The loss has the default's bits. A class's own row shows the tail, which the norm of all rows would hide."""
    if upstream is None and reduction == "none":
        upstream = torch.randn(args[3].shape)
    ours = step(partial(in_fp8_head, reduction=reduction, memory_budget=budget, **options), *args, upstream=upstream)
    assert walks == (expected or WALKS[reduction])
    with torch.no_grad():
        default = in_functional(*args, reduction=reduction, **options)
    torch.testing.assert_close(ours[0], default, rtol=0, atol=0)
    walks.clear()
    exact = partial(_exact_loss, reduction=reduction, **options)
    for whole, of_rows in errors_against_float64(ours[1:], exact, args, upstream):
        assert whole < bound and of_rows < OF_ONE_TERM
    return ours


def _exact_loss(hidden, weight, bias, labels, class_weights=None, scale=1.0, softcap=None, **options):
    logits = F.linear(hidden, weight, bias) * scale
    return flat_loss(
        logits if softcap is None else softcap * (logits / softcap).tanh(), labels, class_weights, **options
    )


@pytest.fixture
def redone(monkeypatch):
    """Returns a list that gets each chunk's flags: which of its tiles of rows were made again."""
    flags, again = [], product.Exponentials.again_in_tiles

    def recorded(self, is_redone):
        flags.append(is_redone.tolist())
        again(self, is_redone)

    monkeypatch.setattr(product.Exponentials, "again_in_tiles", recorded)
    return flags


def limit_tiles(monkeypatch, rows, classes=2**30):
    monkeypatch.setattr(sizes.Fp8Sizes, "chunk_rows", lambda *_: rows)
    monkeypatch.setattr(sizes, "block_classes", lambda vocab_size, _: min(classes, -(-vocab_size // 128) * 128))


@both_walks
def test_several_tiles_of_each_kind(in_fp8, monkeypatch, reduction):
    limit_tiles(monkeypatch, rows=256, classes=256)
    assert_close(in_fp8, *inputs((300,), 136, 401, ignored=0.1), reduction=reduction)


@pytest.mark.parametrize(("reduction", "rows"), [("sum", 8), extended("none", 4), extended("none", 2)])
def test_many_chunks_and_parts_of_the_rows(in_fp8, monkeypatch, reduction, rows):
    limit_tiles(monkeypatch, rows, classes=128)
    tune(monkeypatch, chunk_rows=rows)
    assert_close(in_fp8, *inputs((30,), classes=200), reduction=reduction)


@pytest.mark.parametrize(
    ("trained", "reduction", "expected"),
    [
        ("h", "none", CHUNKS),
        ("w", "mean", CHUNKS),
        extended("h", "mean", CHUNKS),
        extended("w", "none", BLOCKS),
        extended("hb", "none", ["sums", "rows, fp8"]),
    ],
)
def test_only_the_wanted_gradients(in_fp8, trained, reduction, expected):
    *operands, labels = inputs()
    args = *(each.requires_grad_(name in trained) for name, each in zip("hwb", operands, strict=True)), labels
    assert_close(in_fp8, *args, reduction=reduction, expected=expected)


@mostly_chunks
@pytest.mark.parametrize("options", [{"scale": -0.7, "softcap": 4.0}, {"label_smoothing": 0.1}], ids=["cap", "smooth"])
def test_options(in_fp8, reduction, options):
    class_weights = torch.rand(300) + 0.5 if "softcap" in options else None
    assert_close(in_fp8, *inputs(ignored=0.3), class_weights, reduction=reduction, **options)


@pytest.mark.parametrize(("reduction", "rank"), [("mean", 8), extended("none", 48)])
def test_an_adapter(in_fp8, reduction, rank):
    (hidden, weight, _, labels), (*adapter, _, _) = inputs(), inputs(width=rank)

    def exact(hidden, weight, *adapter):
        return flat_loss(F.linear(hidden, weight) + F.linear(*adapter), labels, reduction=reduction)

    def ours(hidden, weight, *adapter):
        return in_fp8_head(hidden, weight, None, labels, adapter=adapter, reduction=reduction)

    args = hidden, weight.detach(), *adapter
    for whole, of_rows in errors_against_float64(step(ours, *args)[1:], exact, args):
        assert whole < 0.012 and of_rows < OF_ONE_TERM
    assert in_fp8[-1:] == CHUNKS


def test_logged_statistics_keep_their_bits(in_fp8):
    hidden, weight, _, labels = inputs()
    logged = partial(functional.linear_statistics, hidden, weight, labels, entropy=True, mean_logit=True)
    ours, default = logged(grad_precision="fp8"), logged()
    torch.testing.assert_close(ours, default, rtol=0, atol=0)
    grads = torch.autograd.grad(-ours.log_probs.sum(), (hidden, weight))
    for whole, of_rows in errors_against_float64(
        grads, partial(head_loss, reduction="sum"), (hidden, weight, None, labels)
    ):
        assert whole < 0.012 and of_rows < OF_ONE_TERM
    assert in_fp8 == ["sums, fp8", "sums", "classes, fp8"]


def test_the_likeliest_classes_are_exact_even_as_neighbours(in_fp8, redone):
    """In 8 bits, each of these would err by 5%."""
    hidden, weight, bias, labels = inputs()
    likeliest = torch.tensor([0, 2, 4, 6, 130, 299])
    bias.detach()[likeliest], labels[:6] = 14, likeliest
    assert_close(in_fp8, hidden, weight, bias, labels, reduction="sum", bound=0.004)
    assert redone == [[0]]


@pytest.mark.parametrize("classes", [[0, 1], [*range(0, 280, 28)]], ids=["in one group", "more than the picks"])
@pytest.mark.parametrize("trained", ["hw", extended("w")])
def test_a_wrong_guess_of_the_scale_makes_only_its_tile_of_rows_again(in_fp8, redone, classes, trained):
    hidden, weight, _, labels = inputs((130,))
    hidden.detach()[:, 0], weight.detach()[:, 0] = 0, 0
    hidden.detach()[129, 0], weight.detach()[classes, 0] = 30, 1
    labels[:] = torch.randint(280, 300, (130,)) if len(classes) > 2 else labels.clamp(min=2)
    hidden.detach()[:128] *= 0.1
    upstream = torch.ones(())
    *_, grad = assert_close(
        in_fp8,
        hidden.requires_grad_("h" in trained),
        weight,
        None,
        labels,
        reduction="sum",
        upstream=upstream,
        bound=0.03,
    )
    assert redone == [[0, 1]] and grad[classes, 0].float().sum().item() == pytest.approx(30, rel=0.03)


@pytest.mark.parametrize("rows", [256, extended(2048)])
def test_rows_with_the_same_softmax_do_not_all_round_alike(in_fp8, rows):
    """The labels cancel most of the bias's gradient, so an error that all rows share would show."""
    hidden, weight, bias, labels = inputs((rows,), 8, 40)
    weight.detach()[:], bias.detach()[:] = 0, 0.1 * (torch.arange(40) % 3)
    assert_close(in_fp8, hidden, weight, bias, labels, reduction="mean", bound=0.03)


def test_a_rows_tied_classes_do_not_all_round_alike(in_fp8):
    """All classes but the labels have one row of the weight, so an error that they share is that of the gradient."""
    hidden, weight, _, labels = inputs((8,), 8, 2048)
    weight.detach()[:], weight.detach()[:8], labels[:] = 1, 0, torch.arange(8)
    hidden.detach().abs_()
    args = hidden, weight, None, labels
    (of_hidden, _), _ = errors_against_float64(step(in_fp8_head, *args)[1:], head_loss, args)
    assert of_hidden < 0.03 and in_fp8 == CHUNKS


def test_the_worst_case_that_the_manual_states(in_fp8):
    """The weight's rows share 16 times their differences, which cancels in the hidden states' gradient."""
    hidden, weight, _, labels = inputs((64,), 64, 512)
    weight.detach().add_(4 * torch.randn(64))
    args = hidden, weight, None, labels
    (of_hidden, _), (of_weight, _) = errors_against_float64(step(in_fp8_head, *args)[1:], head_loss, args)
    assert of_hidden < 0.1 and of_weight < 0.01 and in_fp8 == CHUNKS


def _far_label(hidden, weight, bias, labels):
    bias[7] = 100


def _confident(hidden, weight, bias, labels):
    labels[:], bias[7] = 7, 40


def _rows_of_all_scales(hidden, weight, bias, labels):
    hidden *= torch.logspace(-3, 3, len(hidden))[:, None].to(BF16)


def _outlying_feature(hidden, weight, bias, labels):
    hidden[:, 3] *= 1000
    weight[:, 3] /= 1000


def _masked_classes(hidden, weight, bias, labels):
    bias[5:270], labels[:] = -torch.inf, labels % 5


def _zero_head(hidden, weight, bias, labels):
    weight[:], bias[:] = 0, 0


EXTREMES = [_far_label, _confident, _rows_of_all_scales, _outlying_feature, _masked_classes, _zero_head]


@mostly_chunks
@pytest.mark.parametrize("change", EXTREMES, ids=lambda change: change.__name__[1:])
def test_extreme_inputs(in_fp8, change, reduction):
    args = inputs()
    change(*(each.detach() for each in args))
    ours = step(partial(in_fp8_head, reduction=reduction), *args)
    assert in_fp8 == WALKS[reduction] and all(each.isfinite().all() for each in ours)
    if change is _confident:  # float64 itself cancels in 1 - p
        exact = step(partial(in_functional, reduction=reduction), *args)
        errors = [
            (own - right).float().norm() / right.float().norm() for own, right in zip(ours[1:], exact[1:], strict=True)
        ]
    else:
        errors = [whole for whole, _ in errors_against_float64(ours[1:], partial(head_loss, reduction=reduction), args)]
    assert max(errors) < 0.03


@pytest.mark.parametrize("upstream", [1e-9, 65536.0, "both"])
def test_upstream_gradients_of_any_size(in_fp8, upstream):
    sizes = torch.logspace(-9, 4.8, 24) if upstream == "both" else torch.full((24,), upstream)
    args = inputs()
    ours = step(partial(in_fp8_head, reduction="none"), *args, upstream=sizes)
    errors = errors_against_float64(ours[1:], partial(head_loss, reduction="none"), args, sizes)
    assert in_fp8 == BLOCKS and all(whole < 0.012 and of_rows < OF_ONE_TERM for whole, of_rows in errors)
    assert ours[1].all()


@mostly_chunks
@pytest.mark.parametrize("bad", [torch.nan, extended(torch.inf)])
def test_a_hidden_state_that_is_not_finite_shows_in_the_gradients(in_fp8, reduction, bad):
    hidden, *others = inputs()
    hidden.detach()[3, 0] = bad
    _, of_hidden, of_weight, of_bias = step(partial(in_fp8_head, reduction=reduction), hidden, *others)
    assert of_hidden.isnan().all(1).tolist() == [row == 3 for row in range(24)]
    assert of_weight.isnan().all() and of_bias.isnan().all() and in_fp8 == WALKS[reduction]


@mostly_chunks
def test_uncounted_rows_that_are_ignored_have_no_gradient(in_fp8, monkeypatch, reduction):
    tune(monkeypatch, least_work_for_sync=2**60)
    args = inputs(ignored=0.5)
    ours = step(partial(in_fp8_head, reduction=reduction), *args)
    errors = errors_against_float64(ours[1:], partial(head_loss, reduction=reduction), args)
    assert in_fp8 == WALKS[reduction] and max(whole for whole, _ in errors) < 0.012
    assert ours[1].any(1).tolist() == (args[3] >= 0).tolist()
