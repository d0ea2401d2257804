"""Seeded random shapes, strides, dtypes and options against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.helpers import DTYPES, check, compiled_with_lossfuse, extended, final_traces, kernel_calls, operators

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple)
dtypes = st.sampled_from(DTYPES)


def for_random_cases(device, share=1.0):
    """Runs the decorated case at once. On a GPU each example compiles for seconds, so none is shrunk."""
    phases = (Phase.generate, Phase.shrink) if device == "cpu" else (Phase.generate,)

    def run(case):
        @settings(max_examples=round(share * 25), phases=phases)
        @given(data=st.data(), seed=st.integers(0, 2**16))
        def seeded(data, seed):
            torch.manual_seed(seed)
            case(data.draw)

        seeded()

    return run


def strided(draw, values):
    """The same values with their dimensions stored in any order, and with gaps."""
    order = draw(st.permutations(range(values.ndim)))
    gap = draw(st.sampled_from([1, 2]))
    storage = values.new_empty([*(values.shape[dim] for dim in order), gap])[..., -1]
    return storage.permute([order.index(dim) for dim in range(values.ndim)]).copy_(values)


def logits(draw, shape, dtype):
    spread, offset = draw(st.sampled_from([(1, 0), (8, 0), (1, 100)]))
    return strided(draw, (spread * torch.randn(shape) + offset).to(dtype)).requires_grad_(draw(st.booleans()))


def test_class_losses(device):
    @for_random_cases(device)
    def case(draw):
        shape, dtype = draw(shapes), draw(dtypes)
        dim = min(1, len(shape) - 1)
        name = draw(st.sampled_from(["cross_entropy", "soft_cross_entropy", "nll_loss"]))
        options = {"reduction": draw(st.sampled_from(["mean", "sum", "none"]))}
        if name != "nll_loss":
            options["label_smoothing"] = draw(st.sampled_from([0.0, 0.1, 1.0]))
        if name == "soft_cross_entropy":
            target = strided(draw, torch.rand(shape).to(dtype)).requires_grad_(draw(st.booleans()))
        else:
            options["ignore_index"] = draw(st.sampled_from([-100, 0, 7]))
            labels = torch.randint(shape[dim], shape[:dim] + shape[dim + 1 :])
            target = strided(draw, labels.masked_fill(torch.rand(labels.shape) < 0.3, options["ignore_index"]))
        weight = strided(draw, (torch.rand(shape[dim]) + 0.1).to(dtype)) if draw(st.booleans()) else None
        function = F.nll_loss if name == "nll_loss" else F.cross_entropy
        x = logits(draw, shape, dtype)
        if name == "nll_loss" and len(shape) > 2:  # eager's backward refuses other strides
            x = x.detach().contiguous().requires_grad_(x.requires_grad)
        check(lambda x, y, w: function(x, y, w, **options), x, target, weight, uses=name, scale=1)


def test_softmax_family(device):
    @for_random_cases(device)
    def case(draw):
        shape = draw(shapes)
        name = draw(st.sampled_from(["softmax", "log_softmax", "logsumexp"]))
        dim = draw(st.integers(-len(shape), len(shape) - 1))
        x = logits(draw, shape, draw(dtypes))
        if draw(st.booleans()):
            x.detach().masked_fill_(torch.rand(shape) < 0.2, -math.inf)
        # Eager's logsumexp gradient subtracts a rounded result, so float64 itself is only as exact as the scores.
        scale = 1 + x.detach().nan_to_num(neginf=0).abs().max().item() if x.dtype == torch.float64 else 1
        check(lambda x: getattr(torch, name)(x, dim), x, uses=name, scale=scale)


def test_kl_div(device):
    @for_random_cases(device)
    def case(draw):
        shape, dtype = draw(shapes), draw(dtypes)
        dim = draw(st.integers(0, len(shape) - 1))
        log_target, input_is_logits, target_is_logits = (draw(st.booleans()) for _ in range(3))
        reduction = draw(st.sampled_from(["none", "sum", "mean", "batchmean"]))

        def loss(s, t):
            s = s.log_softmax(dim) if input_is_logits else s
            if target_is_logits:
                t = t.log_softmax(dim) if log_target else t.softmax(dim)
            return F.kl_div(s, t, reduction=reduction, log_target=log_target)

        target_shape = shape if target_is_logits else [draw(st.sampled_from([size, 1])) for size in shape]
        target = strided(draw, (torch.rand(target_shape) + 0.01).to(dtype)).requires_grad_(draw(st.booleans()))
        check(loss, logits(draw, shape, dtype), target, uses="kl_div", scale=math.prod(shape))


def _shifted_in_place(x):
    copy = x + 0
    view = copy.view(copy.shape)
    copy.add_(torch.arange(copy.shape[-1]))
    return view


def _without_grad(x):
    with torch.no_grad():
        return x.log_softmax(-1)


STEPS = {
    "log_softmax": lambda x: x.log_softmax(-1),
    "log_softmax over 0": lambda x: x.log_softmax(0),
    "log_softmax without grad": _without_grad,
    "upcast": lambda x: x.double(),
    "detach": lambda x: x.detach(),
    "scale": lambda x: x / 2,
    "contiguous": lambda x: x.contiguous(),
    "drop first": lambda x: x[1:] if len(x) > 2 else x,
    "drop last": lambda x: x[:, :-1] if x.shape[1] > 2 else x,
    "transpose": lambda x: x.transpose(0, -1),
    "roll dims": lambda x: x.movedim(-1, 1),
    "flatten": lambda x: x.reshape(-1, x.shape[-1]),
    "regroup": lambda x: x.reshape(x.shape[-1], -1),
    "unflatten": lambda x: x.reshape(1, *x.shape),
    "in place": lambda x: _shifted_in_place(x.contiguous()),
}


@pytest.mark.parametrize("examples", [15, extended(80)])
def test_random_chains_before_a_loss(examples):
    """Every size is the same, so that a mix-up of dimensions shows in the numbers and not in a shape."""

    @settings(max_examples=examples)
    @given(
        chain=st.lists(st.sampled_from(sorted(STEPS)), max_size=4),
        function=st.sampled_from([F.nll_loss, F.cross_entropy]),
        reduction=st.sampled_from(["none", "mean"]),
    )
    def case(chain, function, reduction):
        steps = [STEPS[name] for name in chain]

        def prepare(x):
            for step in steps:
                x = step(x)
            return x.contiguous()

        def fn(x, y):
            # The second result needs a gradient even when the chain cuts the first one's.
            return function(prepare(x), y, reduction=reduction), x.sin()

        torch.manual_seed(0)
        x = torch.randn(3, 3, 3, requires_grad=True)
        shape = prepare(x).shape
        y = torch.randint(shape[1], (shape[0], *shape[2:]))
        compiled = compiled_with_lossfuse(fn)
        actual, expected = compiled(x, y), fn(x, y)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
        gradients = (torch.autograd.grad(loss.sin().sum() + other.sum(), x) for loss, other in (actual, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        assert operators(compiled)[-1] in ("nll_loss", "cross_entropy")

    case()


@pytest.mark.parametrize("wide", [torch.float32, extended(torch.float64)])
@pytest.mark.parametrize("name", ["cross_entropy", "kl_div"])
def test_kernels_on_random_layouts(kernel_device, name, wide):
    """Each operand has a dtype, an alignment and row gaps of its own, with NaN in the gaps."""

    @for_random_cases(kernel_device, share=0.4)
    def case(draw):
        shape = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.sampled_from([129, 1000, 4101, 64, 31, 7]))

        def placed(values):
            offset, gap, dtype = draw(st.integers(0, 8)), draw(st.integers(0, 8)), draw(narrow_dtypes)
            storage = torch.full((shape[0], shape[1] + gap % 2, offset + shape[2] + gap), math.nan, dtype=dtype)
            return storage[:, : shape[1], offset : offset + shape[2]].copy_(values)

        def fn(x, t, y):
            x, t = (each.float() if wide is torch.float32 else each.double() for each in (x, t))
            if name == "kl_div":
                return F.kl_div((x / 2).log_softmax(-1), t.softmax(-1), reduction=reduction)
            return F.cross_entropy(x.transpose(1, 2), y, t[0, 0].exp(), reduction=reduction, label_smoothing=0.1)

        narrow_dtypes = st.sampled_from(DTYPES[: DTYPES.index(wide) + 1])
        reduction, labels = draw(st.sampled_from(["sum", "none"])), torch.randint(shape[2], shape[:2])
        x, t = placed(3 * torch.randn(shape)).requires_grad_(), placed(torch.randn(shape))
        compiled = check(fn, x, t.requires_grad_(name == "kl_div"), labels, uses=name, scale=1)

        # A copy on the way to the kernel would have none of this layout.
        operands = [kernel_calls(compiled)[0].kwargs.get(field) for field in ("logits", "input", "target")]
        read = [operand.name for operand in operands if operand is not None]
        assert read == [argument.name for argument in final_traces(compiled)[0].args[: len(read)]]
