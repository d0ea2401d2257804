import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core import prims
from torch import nn

from tests.support.helpers import (
    DTYPES,
    backward_prims,
    check,
    distribution,
    leaf,
    rewritten_operations,
    saved_for_backward,
)

REDUCTIONS = ["mean", "sum", "none"]


def labels_with_ignored(*shape, classes, ignore_index=-100):
    labels = torch.randint(classes, shape)
    labels.view(-1)[1::3] = ignore_index
    return labels


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_options(device, reduction, weighted, smoothing):
    def loss(x, y, w):
        return F.cross_entropy(x, y, w, reduction=reduction, label_smoothing=smoothing)

    weight = torch.rand(37) + 0.1 if weighted else None
    check(loss, leaf(9, 37), labels_with_ignored(9, classes=37), weight, uses="cross_entropy")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("training", [True, False])
def test_dtypes(device, dtype, training):
    def loss(x, y, w):
        return F.cross_entropy(x, y, w, label_smoothing=0.1)

    x = leaf(16, 1000, dtype=dtype).requires_grad_(training)
    check(loss, x, labels_with_ignored(16, classes=1000), torch.rand(1000, dtype=dtype), uses="cross_entropy")


@pytest.mark.parametrize("ignore_index", [0, 2, -1, 255, 2**40])
def test_any_ignore_index(device, ignore_index):
    labels = labels_with_ignored(8, classes=5, ignore_index=ignore_index)
    check(lambda x, y: F.cross_entropy(x, y, ignore_index=ignore_index), leaf(8, 5), labels, uses="cross_entropy")


@pytest.mark.parametrize(
    ("shape", "label_shape"), [((5,), ()), ((1, 1), (1,)), ((2, 5, 3), (2, 3)), ((2, 5, 1, 3), (2, 1, 3))]
)
@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
def test_ranks(device, function, shape, label_shape):
    classes = shape[min(1, len(shape) - 1)]
    args = leaf(*shape), torch.randint(classes, label_shape), torch.rand(classes)
    check(lambda x, y, w: function(x, y, w, reduction="none"), *args, uses=function.__name__, scale=1)


def test_an_unbatched_input_with_a_label_of_shape_one(device):
    check(lambda x, y: F.cross_entropy(x, y), torch.randn(5), torch.tensor([3]), uses="cross_entropy")


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_nll_loss(device, reduction):
    args = leaf(9, 7, dtype=torch.bfloat16), labels_with_ignored(9, classes=7), torch.rand(7, dtype=torch.bfloat16)
    compiled = check(lambda x, y, w: F.nll_loss(x, y, w, reduction=reduction), *args, uses="nll_loss")
    assert saved_for_backward(compiled, at_least=63) == []


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(7,), (4, 7), (2, 7, 3)])
def test_probability_targets_and_all_their_gradients(device, reduction, shape):
    def loss(x, p, w):
        return F.cross_entropy(x, p, w, reduction=reduction, label_smoothing=0.3)

    unnormalized = torch.rand(shape, requires_grad=True)
    check(loss, leaf(*shape), unnormalized, torch.rand(7, requires_grad=True), uses="soft_cross_entropy")


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_probability_targets_promote(device, dtypes):
    target = distribution(4, 7, dtype=dtypes[1]).requires_grad_()
    check(lambda x, p: F.cross_entropy(x, p), leaf(4, 7, dtype=dtypes[0]), target, uses="soft_cross_entropy")


def test_class_weights_of_another_shape():
    args = leaf(2, 6, 2, 2), torch.randint(6, (2, 2, 2)), torch.rand(2, 3)
    check(lambda x, y, w: F.cross_entropy(x, y, w), *args, uses="cross_entropy")


def test_modules(device, via):
    criterion = nn.CrossEntropyLoss(torch.rand(6), ignore_index=1, label_smoothing=0.1)
    nll = nn.NLLLoss(torch.rand(6), reduction="sum")
    x, y = leaf(8, 6), torch.randint(6, (8,))

    def fn(x, y):
        x = x.to(torch.float32)  # the dtype of the modules' weights
        return criterion(x, y), nll(x, y)

    check(fn, x, y, uses=["cross_entropy", "nll_loss"], via=via, scale=1)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "legacy",
    [
        {"size_average": False},
        {"reduce": False},
        {"reduction": "elementwise_mean"},
        {"label_smoothing": -1.0},
        {"label_smoothing": torch.nan},
    ],
)
def test_unusual_arguments(legacy):
    check(lambda x, y: F.cross_entropy(x, y, **legacy), leaf(4, 5), torch.randint(5, (4,)), uses="cross_entropy")


def test_only_the_narrow_logits_and_row_statistics_are_saved(device):
    def loss(x, y, w):
        return F.cross_entropy(x.float().view(-1, 50), y.view(-1), w, label_smoothing=0.1)

    args = leaf(4, 6, 50, dtype=torch.bfloat16), labels_with_ignored(4, 6, classes=50), torch.rand(50)
    compiled = check(loss, *args, uses="cross_entropy")
    assert saved_for_backward(compiled, at_least=51) == [torch.bfloat16]
    assert not any(bsym.sym is prims.convert_element_type for bsym in rewritten_operations(compiled))


def test_forward_gathers_raw_logits_and_backward_is_pointwise(decomposition_device):
    x, y = leaf(8, 50, dtype=torch.bfloat16), labels_with_ignored(8, classes=50)
    compiled = check(lambda x, y: F.cross_entropy(x.float(), y), x, y, uses="cross_entropy")

    joint = next(trace for trace in thunder.last_traces(compiled) if "Grad transform" in str(trace.get_provenance()))
    (gather,) = [bsym for bsym in joint.bound_symbols if bsym.sym is prims.take_along_axis]
    assert gather.args[0].name == "x"
    backward = [bsym.sym for bsym in backward_prims(compiled)]
    assert prims.iota in backward
    assert not any(prims.OpTags.REDUCTION_OP in (sym.tags or ()) or "scatter" in sym.name for sym in backward)
