"""Which programs have their linear layer fused, and why the others do not."""

import random
from functools import partial

import pytest
import thunder
import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core.transform_common import Transform
from thunder.extend import OperatorExecutor

from tests.support.heads import FUSED, flat_loss, head_inputs, head_loss
from tests.support.helpers import assert_matches_eager, check, compiled_with_lossfuse, executors, extended, operators
from thunder_lossfuse import LossFuseExecutor, explain, lossfuse_ex
from thunder_lossfuse._thunder.traces.edits import with_operations

ROWS, WIDTH, CLASSES = (4, 6), 8, 12

HEADS = {
    "linear": lambda h, w, b: F.linear(h, w, b),
    "linear without a bias": lambda h, w, b: F.linear(h, w),
    "bias by keyword": lambda h, w, b: F.linear(h, w, bias=b),
    "bias afterwards": lambda h, w, b: b + F.linear(h, w),
    "matmul": lambda h, w, b: h @ w.T + b[None],
    "matmul with an H×V matrix": lambda h, w, b: torch.matmul(h, w.T.contiguous() * 2),
    "mm": lambda h, w, b: h.flatten(0, 1).mm(w.t()).view(*ROWS, -1),
    "addmm": lambda h, w, b: torch.addmm(b, h.flatten(0, 1), w.transpose(0, 1)).view(*ROWS, -1),
    "einsum": lambda h, w, b: torch.einsum("bth,vh->btv", h, w),
    "einsum with an ellipsis": lambda h, w, b: torch.einsum("...h, hv -> ...v", h, w.T),
    "detached operands": lambda h, w, b: h.detach() @ w.T.detach() + b,
}

ENDINGS = {
    "shift": lambda z, y: flat_loss(z[:, :-1].contiguous(), y[:, 1:]),
    "a short slice": lambda z, y: flat_loss(z[1:3, -2:], y[:2, :2], reduction="none"),
    "the last token": lambda z, y: F.cross_entropy(z[:, -1], y[:, 0], reduction="none"),
    "classes second": lambda z, y: F.cross_entropy(z.permute(1, 2, 0), y.T, reduction="none"),
    "scale and cap": lambda z, y: flat_loss(3 * torch.tanh(z / 3) * 0.5, y),
    "log_softmax": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "a class as ignore_index": lambda z, y: flat_loss(z[:, 1:], y[:, 1:].clamp(min=0), ignore_index=0),
    "up and down": lambda z, y: flat_loss((z.double() * 2).to(z.dtype), y),
    "sum over a count": lambda z, y: flat_loss(z, y, reduction="sum") / (y >= 0).sum(),
}


def _inputs(dtype=torch.float32):
    return head_inputs(ROWS, WIDTH, CLASSES, dtype)


@pytest.mark.parametrize(
    ("head", "via"), [*((head, "jit") for head in HEADS), ("mm", "thunderfx"), ("addmm", "thunderfx")]
)
def test_each_spelling_of_the_layer(default_device, head, via):
    compiled = check(lambda h, w, b, y: flat_loss(HEADS[head](h, w, b), y), *_inputs(), uses=FUSED, via=via)
    assert "linear" in explain(compiled) and "separate" not in explain(compiled)


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_way_from_the_layer_to_the_loss(default_device, via, ending):
    check(lambda h, w, b, y: ENDINGS[ending](F.linear(h, w, b), y), *_inputs(), uses=FUSED, via=via)


@pytest.mark.parametrize("transposed", [lambda w: w.T, lambda w: w.mT], ids=["T", "mT"])
def test_a_transpose_between_the_layer_and_the_loss_splits_no_graph(transposed):
    def fn(h, w, b, y):
        return F.cross_entropy(transposed(transposed(F.linear(h[0], w, b))), y[0])

    check(fn, *_inputs(), uses=FUSED, via="thunderfx")


def test_with_nothing_but_the_executor(default_device):
    compiled = thunder.jit(head_loss, executors=[lossfuse_ex])
    assert_matches_eager(compiled, head_loss, *_inputs())
    assert operators(compiled) == [FUSED]


@pytest.mark.parametrize("cast", [torch.Tensor.half, torch.Tensor.bfloat16, partial(torch.Tensor.to, dtype=torch.half)])
def test_a_downcast_of_the_logits_still_rounds_them(default_device, cast):
    def fn(h, w, b, y):
        return flat_loss(cast(F.linear(h, w, b)).float(), y, reduction="none")

    # Whole numbers, so that each GEMM has the same sums, and too large for the narrow dtype.
    h, w, b, y = _inputs()
    args = *((30 * each.detach()).round().requires_grad_() for each in (h, w, b)), y
    compiled = compiled_with_lossfuse(fn)
    torch.testing.assert_close(compiled(*args), fn(*args))
    assert not torch.allclose(fn(*args), head_loss(*args, reduction="none")) and operators(compiled) == [FUSED]


def _made_under_no_grad(h, w, b, y):
    with torch.no_grad():
        z = F.linear(h, w, b)
    return flat_loss(z, y) + h.sum()


def _on_logits(fn):
    return lambda h, w, b, y: fn(F.linear(h, w, b), y)


REFUSALS = {
    "returned": (_on_logits(lambda z, y: (flat_loss(z, y), z)), "are returned. Return only the loss"),
    "a view is returned": (_on_logits(lambda z, y: (flat_loss(z, y), z[0])), "more than one reader"),
    "an upcast is returned": (_on_logits(lambda z, y: (flat_loss(z, y), z.double().flatten())), "are returned"),
    "the best token": (
        _on_logits(lambda z, y: (flat_loss(z, y), z.argmax(0).double())),
        "more than one reader (argmax)",
    ),
    "no_grad": (_made_under_no_grad, "made under no_grad"),
    "detached": (_on_logits(lambda z, y: flat_loss(z.detach(), y) + z.shape[0]), "detached"),
    "a view mixes the classes": (_on_logits(lambda z, y: flat_loss(z.view(-1, 24), y[:2])), "mixes the classes"),
    "tokens as classes": (
        _on_logits(lambda z, y: F.cross_entropy(z, y.repeat(1, 2).clamp(max=5))),
        "mixes the classes",
    ),
    "every other class": (_on_logits(lambda z, y: flat_loss(z[..., ::2], y.clamp(max=4))), "Slice the weight"),
    "a bias for each token": (lambda h, w, b, y: flat_loss(F.linear(h, w) + h[..., :1], y), "is added"),
    "two temperatures": (lambda h, w, b, y: flat_loss(F.linear(h, w) * b[:1] / b[1:2], y), "a second tensor"),
    "a temperature after a transpose": (
        lambda h, w, b, y: F.cross_entropy(F.linear(h, w).transpose(1, 2) * b[:1], y),
        "where the classes are not last",
    ),
    "activation": (_on_logits(lambda z, y: flat_loss(z.relu(), y)), "relu stands between"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_gives_its_reason_and_still_fuses_the_loss(default_device, case):
    fn, reason = REFUSALS[case]
    compiled = check(fn, *_inputs(), uses="cross_entropy")
    assert "linear stays separate: " in explain(compiled) and reason in explain(compiled)


@pytest.mark.parametrize(
    "head",
    [
        lambda h, w, b: h @ w.T.expand(ROWS[0], -1, -1),
        lambda h, w, b: torch.addmm(b, h.flatten(0, 1), w.T, alpha=2),
        lambda h, w, b: torch.einsum("bth,vk->btv", h, w),
        lambda h, w, b: torch.einsum("bth,vh->btv", h[..., :1], w),
        lambda h, w, b: torch.einsum("bth,vh->tbv", h, w),
    ],
)
def test_other_products_are_left_alone(head):
    check(lambda h, w, b, y: flat_loss(head(h, w, b), y), *_inputs(), uses="cross_entropy")


def test_a_graph_break_before_the_loss_is_explained():
    def fn(h, w, b, y):
        z = F.linear(h, w, b)
        torch._dynamo.graph_break()
        return flat_loss(z, y)

    assert "made outside this graph" in explain(check(fn, *_inputs(), uses="cross_entropy", via="thunderfx"))


def test_a_write_through_another_argument_that_shares_the_memory():
    def fn(h, alias, w, y):
        z = F.linear(h, w)
        alias.mul_(2)
        return flat_loss(z, y)

    h, w, _, y = (each.detach() for each in _inputs())
    compiled, expected = compiled_with_lossfuse(fn), head_loss(h, w, None, y)
    torch.testing.assert_close(compiled(h, h[0].clone(), w, y), expected)
    assert operators(compiled) == [FUSED]
    before = h.clone()
    torch.testing.assert_close(compiled(h, h[0], w, y), expected)
    torch.testing.assert_close(h, torch.cat([2 * before[:1], before[1:]]))
    assert operators(compiled) == [FUSED]


@pytest.mark.parametrize("uses", [FUSED, "cross_entropy"])
def test_labels_that_change_after_the_loss(default_device, uses):
    def fn(h, w, b, labels):
        z = F.linear(h, w, b)
        return flat_loss(z, labels, reduction="none"), labels.zero_(), None if uses == FUSED else z.argmax()

    compiled = compiled_with_lossfuse(fn)
    args = _inputs()
    assert_matches_eager(
        lambda h, w, b, y: compiled(h, w, b, y.clone())[0], partial(head_loss, reduction="none"), *args
    )
    assert operators(compiled) == [uses]


def test_two_heads_on_the_same_hidden_states(default_device):
    def fn(h, w, b, y):
        return head_loss(h, w, b, y) + 0.3 * head_loss(h[:, :-1], w, None, y[:, 1:])

    check(fn, *_inputs(), uses=[FUSED, FUSED])


def test_class_weights_that_need_a_gradient_raise_as_in_eager():
    with pytest.raises(RuntimeError, match="not differentiable with respect to argument 'weight'"):
        compiled_with_lossfuse(head_loss)(*_inputs(), torch.rand(CLASSES, requires_grad=True))


def test_an_earlier_executor_keeps_its_linear_layer():
    doubling = OperatorExecutor("doubling")
    doubled = doubling.register_operator("doubled", like=ltorch.linear, fn=lambda *args: 2 * F.linear(*args))
    doubling.register_implementation(ltorch.linear, doubled)
    h, w, b, y = (each.detach() for each in _inputs())
    compiled = thunder.jit(head_loss, executors=[doubling, *executors()])
    torch.testing.assert_close(compiled(h, w, b, y), head_loss(h, 2 * w, 2 * b, y))
    assert "the executor 'doubling' comes earlier" in explain(compiled)


def test_the_users_transforms_see_the_linear_layer_first():
    class DropBias(Transform):
        def transform_traces_pre_prologue(self, prologue, trace, epilogue, **kwargs):
            bsyms = [b.from_bsym(args=b.args[:2]) if b.sym is ltorch.linear else b for b in trace.bound_symbols]
            return prologue, with_operations(trace, bsyms, "no bias"), epilogue

    compiled = compiled_with_lossfuse(head_loss, transforms=[DropBias()])
    assert_matches_eager(compiled, lambda h, w, b, y: head_loss(h, w, None, y), *_inputs())
    assert operators(compiled) == [FUSED]


@pytest.mark.gpu
@pytest.mark.nvfuser
def test_a_gpu_without_the_kernels_keeps_its_linear_layer():
    compiled = thunder.jit(head_loss, executors=[LossFuseExecutor("nvfuser"), *thunder.get_default_executors()])
    with torch.device("cuda"):
        assert_matches_eager(compiled, head_loss, *_inputs())
    assert 'linear stays separate: the executor has backend="nvfuser"' in explain(compiled)


def _without_gradient(z):
    with torch.no_grad():
        return z * 2


# On logits of shape (rows, rows, classes), and the same on the labels. These keep the layer fusible.
HARMLESS = {
    "scale": lambda z, y: (z * -0.7, y),
    "divide": lambda z, y: (z / 3, y),
    "contiguous": lambda z, y: (z.contiguous(), y),
    "clone": lambda z, y: (z.clone(), y),
    "upcast": lambda z, y: (z.double(), y),
    "swap": lambda z, y: (z.transpose(0, 1), y.T),
    "regroup": lambda z, y: (z.reshape(z.shape[1], z.shape[0], -1), y.reshape(y.shape[1], -1)),
    "shift": lambda z, y: (z[:, :-1], y[:, 1:]) if z.shape[1] > 1 else (z, y),
    "tail": lambda z, y: (z[-1:], y[:1]),
}
# These may or must stop it. A third result is returned beside the loss.
RISKY = {
    "cap": lambda z, y: (2 * torch.tanh(z / 2), y),
    "mix": lambda z, y: (z.transpose(1, 2).reshape(z.shape), y),
    "roll": lambda z, y: (torch.cat([z[..., 1:], z[..., :1]], -1), y),
    "every other": lambda z, y: (z[:, ::2], y[:, ::2]),
    "offset": lambda z, y: (z + torch.arange(z.shape[-1]), y),
    "detach": lambda z, y: (z.detach(), y),
    "no_grad": lambda z, y: (_without_gradient(z), y),
    "in place": lambda z, y: ((z * 1).add_(1).mul_(0.5), y),
    "residual": lambda z, y: (z + z.detach(), y),
    "return": lambda z, y: (z, y, z),
    "reader": lambda z, y: (z, y, z.square().mean()),
}


@pytest.mark.parametrize("seed", [*range(12), *map(extended, range(12, 60))])
def test_random_programs(default_device, seed):
    draw = random.Random(seed)
    head, is_risky = draw.choice(list(HEADS)), seed % 2
    names = draw.choices(list(HARMLESS), k=draw.randrange(5)) + draw.choices(
        list(RISKY), k=is_risky * draw.randint(1, 2)
    )
    draw.shuffle(names)
    steps = [(HARMLESS | RISKY)[name] for name in names]
    options = {"reduction": draw.choice(["mean", "sum", "none"]), "label_smoothing": draw.choice([0.0, 0.2])}
    is_flat, is_weighted = draw.random() < 0.5, draw.random() < 0.5

    def fn(h, w, b, y, class_weights):
        z, results = HEADS[head](h, w, b), []
        for each in steps:
            z, y, *more = each(z, y)
            results += more
        weight = class_weights.to(z.dtype) if is_weighted else None
        loss = (
            flat_loss(z, y, weight, **options) if is_flat else F.cross_entropy(z.transpose(1, 2), y, weight, **options)
        )
        return loss, b * 2, *results

    h, w, b, y = _inputs()
    compiled = compiled_with_lossfuse(fn, budget=draw.choice([None, 5000, 700]))
    args = h.requires_grad_(draw.random() < 0.8), w.requires_grad_(draw.random() < 0.8), b, y, torch.rand(CLASSES) + 0.5
    assert_matches_eager(compiled, fn, *args, scale=10.0)
    if not is_risky or {*names} & RISKY.keys() != {"cap"}:
        assert operators(compiled) == ["cross_entropy" if is_risky else FUSED], (head, names, explain(compiled))
