"""Who runs a call: fallbacks, executor order, errors, caching and the ways to switch the executor on."""

import re
import subprocess
import sys

import pytest
import thunder
import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.dynamo import ThunderCompiler, thunderfx
from thunder.extend import OperatorExecutor
from thunder.recipes import BaseRecipe
from torch import nn
from torch.distributed.tensor import DeviceMesh, distribute_tensor

from tests.support.helpers import check, compiled_with_lossfuse, distribution, executors, leaf, operators
from thunder_lossfuse import LossFuseExecutor, LossFusePlugin, explain, lossfuse_ex


def test_integer_logsumexp_falls_back():
    compiled, x = compiled_with_lossfuse(lambda x: torch.logsumexp(x, 1)), torch.tensor([[1, 2, 3]])
    assert compiled(x).item() == pytest.approx(3.4076, abs=1e-4)
    assert operators(compiled) == [] and "fallback: the input is not floating point" in explain(compiled)


def test_complex_logsumexp_falls_back():
    def fn(x):
        return torch.special.logsumexp(x, 1)

    compiled, x = compiled_with_lossfuse(fn), torch.randn(2, 3, dtype=torch.complex64)
    torch.testing.assert_close(compiled(x), fn(x))
    assert operators(compiled) == [] and "fallback: an operand is complex" in explain(compiled)


def test_a_dtensor_falls_back():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        x = distribute_tensor(torch.randn(2, 3), DeviceMesh("cpu", [0]))
        compiled = compiled_with_lossfuse(lambda x: torch.special.softmax(x, 1))
        torch.testing.assert_close(compiled(x).to_local(), x.to_local().softmax(1))
    finally:
        torch.distributed.destroy_process_group()
    assert operators(compiled) == [] and "fallback: an operand is a DTensor" in explain(compiled)


def test_the_meta_device_falls_back():
    compiled = compiled_with_lossfuse(lambda x: x.softmax(1))
    result = compiled(torch.empty(2, 3, device="meta"))
    assert result.is_meta and result.shape == (2, 3)
    assert operators(compiled) == [] and "on the meta device" in explain(compiled)


@pytest.mark.gpu
def test_a_cpu_scalar_beside_a_gpu_tensor_falls_back():
    def fn(x, p):
        return F.kl_div(x, p, reduction="sum")

    compiled, args = compiled_with_lossfuse(fn), (torch.randn(3, device="cuda"), torch.tensor(0.5))
    torch.testing.assert_close(compiled(*args), fn(*args))
    assert operators(compiled) == [] and "different devices" in explain(compiled)


@pytest.mark.gpu
def test_with_neither_back_end_a_gpu_loss_warns_and_softmax_falls_back():
    def fn(x, y):
        return F.cross_entropy(x.softmax(-1), y, label_smoothing=0.2)

    compiled = thunder.jit(fn, executors=[LossFuseExecutor("nvfuser")])
    x, y = torch.randn(4, 5, device="cuda", requires_grad=True), torch.tensor([1, -100, 0, 4], device="cuda")
    with pytest.warns(UserWarning, match="run unfused.*nvFuser is not"):
        loss = compiled(x, y)
    torch.testing.assert_close(loss, fn(x, y))
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(fn(x, y), x))
    assert operators(compiled) == ["cross_entropy"]
    assert re.search(r"softmax .*fallback: .*nvFuser is not", explain(compiled))


@pytest.mark.gpu
def test_with_neither_back_end_thunderfx_leaves_kl_div_to_inductor():
    backend = ThunderCompiler(executors=[LossFuseExecutor("nvfuser")])

    def split_only(graph, inputs):
        backend(graph, inputs)
        return graph

    torch.compile(lambda x: F.kl_div(x, x, reduction="sum"), backend=split_only)(torch.rand(2, 3, device="cuda"))
    assert re.search("kl_div .* Inductor", explain(backend))


def rival(by_lookaside):
    """An executor whose cross-entropy is 42."""
    executor = OperatorExecutor("rival")
    operator = executor.register_operator(
        "rival_loss",
        like=ltorch.cross_entropy,
        fn=lambda *args: torch.tensor(42.0),
        replaces=F.cross_entropy if by_lookaside else None,
    )
    if not by_lookaside:
        executor.register_implementation(ltorch.cross_entropy, operator)
    return executor


def plain_loss(x, y):
    return F.cross_entropy(x, y)


@pytest.mark.parametrize("by_lookaside", [False, True])
def test_an_earlier_executor_keeps_its_priority_and_the_user_is_told(by_lookaside):
    compiled = thunder.jit(plain_loss, executors=[rival(by_lookaside), *executors()])
    with pytest.warns(UserWarning, match="'rival' comes earlier"):
        assert compiled(torch.randn(2, 3), torch.tensor([0, 1])).item() == 42
    assert "fallback: the executor 'rival' comes earlier" in explain(compiled)


def test_a_later_executor_does_not_take_the_loss():
    compiled, args = thunder.jit(plain_loss, executors=[*executors(), rival(False)]), (leaf(2, 3), torch.tensor([0, 1]))
    torch.testing.assert_close(compiled(*args), plain_loss(*args))
    assert operators(compiled) == ["cross_entropy"]


def test_a_later_lookaside_wins_in_thunder_and_explain_says_so():
    compiled = thunder.jit(plain_loss, executors=[*executors(), rival(True)])
    assert compiled(torch.randn(2, 3), torch.tensor([0, 1])).item() == 42
    assert "the executor 'rival' replaces this function" in explain(compiled)


def test_last_in_the_list_it_still_takes_what_nobody_else_implements():
    def fn(x):
        return F.log_softmax(input=x, dim=1)

    compiled, x = thunder.jit(fn, executors=[*thunder.get_default_executors(), lossfuse_ex]), leaf(2, 3)
    torch.testing.assert_close(compiled(x), fn(x))
    assert operators(compiled) == ["log_softmax"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: F.cross_entropy(x, y, reduction="average"),
        lambda x, y: F.cross_entropy(x, y, label_smoothing=1.5),
        lambda x, y: F.cross_entropy(x, y[:7]),
        lambda x, y: F.cross_entropy(x, y.to(torch.int32)),
        lambda x, y: F.cross_entropy(x, y.float()),
        lambda x, y: F.cross_entropy(x, x, ignore_index=1),
        lambda x, y: F.cross_entropy(x, y, x[:, 0]),
        lambda x, y: F.cross_entropy(x, y, x[0].to(torch.float64)),
        lambda x, y: F.cross_entropy(x.long(), y),
        lambda x, y: F.cross_entropy(x, y, smoothing=0.1),
        lambda x, y: F.cross_entropy(x[0, 0], y[0]),
        lambda x, y: F.nll_loss(x, x),
        lambda x, y: F.nll_loss(x.view(2, 5, 20), y.view(2, 5)),
        lambda x, y: F.kl_div(x, x[:3], reduction="sum"),
        lambda x, y: F.kl_div(x, x.long(), reduction="sum"),
        lambda x, y: F.kl_div(x, x, reduction="batch"),
        lambda x, y: x.softmax(2),
        lambda x, y: y.softmax(0),
        lambda x, y: torch.log_softmax(x, 0, dtype=torch.int64),
        lambda x, y: x.logsumexp((0, -2)),
    ],
)
def test_invalid_arguments_raise_as_eager_does(fn):
    args = torch.randn(10, 20), torch.randint(20, (10,))
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)) as eager:
        fn(*args)
    with pytest.raises(eager.type, match=re.escape(str(eager.value))):
        compiled_with_lossfuse(fn)(*args)


@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
def test_class_weights_that_need_a_gradient_raise(function):
    def fn(x, y, w):
        return function(x, y, w * 2)

    args = leaf(4, 3), torch.tensor([0, 1, 2, 0]), torch.rand(3, requires_grad=True)
    for each in (fn, compiled_with_lossfuse(fn)):
        with pytest.raises(RuntimeError, match="not differentiable with respect to argument 'weight'"):
            each(*args)


def test_out_is_refused_clearly():
    with pytest.raises(NotImplementedError, match="out= argument of logsumexp"):
        compiled_with_lossfuse(lambda x, out: torch.logsumexp(x, 1, out=out))(torch.ones(2, 3), torch.empty(2))


def test_class_weights_computed_from_detached_logits():
    def fn(x, y):
        return F.cross_entropy(x, y, 1 / x.detach().exp().mean(0) + torch.ones_like(x[0]))

    check(fn, leaf(4, 3), torch.tensor([0, 1, 2, 0]), uses="cross_entropy")


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.parametrize(
    ("fn", "first", "second"),
    [
        (lambda x, y, option: F.cross_entropy(x, y, label_smoothing=option), 0.0, 0.4),
        (lambda x, y, option: F.cross_entropy(x, y, ignore_index=option), -100, 1),
        (lambda x, y, option: F.cross_entropy(x, y, reduction=option), "sum", "mean"),
        (lambda x, y, option: F.kl_div(x, x.abs(), reduction="sum", log_target=option), False, True),
        (lambda x, y, option: x.softmax(option), 0, 1),
        (lambda x, y, option: x.logsumexp(option), (0,), (1,)),
        (lambda x, y, option: torch.logsumexp(x, dim=option), [0], [0, 1]),
        (lambda x, y, option: torch.logsumexp(x, option), [0], [1]),
        (lambda x, y, option: x.logsumexp(option), (0,), (0, 1)),
        (lambda x, y, option: x.logsumexp([option]), 0, 1),
        (lambda x, y, option: F.cross_entropy(x, y, label_smoothing=option / 2), 0.2, 0.4),
        (
            lambda x, y, option: F.cross_entropy(x, y, label_smoothing=1 / (option + 1).shape[0]),
            *map(torch.ones, (2, 5)),
        ),
    ],
)
def test_a_changed_option_is_not_served_from_the_cache(fn, first, second, cache):
    compiled, args = compiled_with_lossfuse(fn, cache=cache), (leaf(3, 3), torch.tensor([0, 1, 2]))
    for option in (first, second):
        torch.testing.assert_close(compiled(*args, option), fn(*args, option))
    assert len(operators(compiled)) == 1


def test_symbolic_shapes_reuse_one_trace(device):
    def fn(x, y, t):
        smoothed = F.cross_entropy(x, y, label_smoothing=0.1) + F.cross_entropy(x, t)
        return smoothed + F.kl_div(x.log_softmax(-1), t, reduction="batchmean")

    compiled = compiled_with_lossfuse(fn, cache="symbolic values")
    for rows, classes in [(4, 5), (7, 9)]:
        args = leaf(rows, classes), torch.randint(classes, (rows,)), distribution(rows, classes)
        results = [(loss := f(*args), torch.autograd.grad(loss, args[0])) for f in (compiled, fn)]
        torch.testing.assert_close(*results)
    assert thunder.cache_misses(compiled) == 1
    assert operators(compiled) == ["cross_entropy", "soft_cross_entropy", "kl_div"]


def test_thunderfx_with_changing_shapes():
    def fn(x, y):
        return F.cross_entropy(x.view(-1, x.shape[-1]), y.view(-1), label_smoothing=0.1)

    compiled = compiled_with_lossfuse(fn, "thunderfx")
    for length in (3, 4, 5):
        args = leaf(2, length, 7), torch.randint(7, (2, length))
        torch.testing.assert_close(compiled(*args), fn(*args))
    assert set(operators(compiled)) == {"cross_entropy"} and "Inductor" not in explain(compiled)


def test_the_users_transform_list_is_left_alone():
    transforms = []
    check(plain_loss, leaf(2, 3), torch.tensor([0, 1]), uses="cross_entropy", transforms=transforms)
    assert transforms == []


@pytest.mark.parametrize("plugin", [LossFusePlugin(), "lossfuse"])
def test_plugin(plugin):
    model, args = nn.CrossEntropyLoss(label_smoothing=0.3), (leaf(2, 3), torch.tensor([1, -100]))
    compiled = thunder.compile(model, recipe=BaseRecipe(fuser=None), plugins=[plugin])
    torch.testing.assert_close(compiled(*args), model(*args))
    assert operators(compiled) == ["cross_entropy"]


def test_the_executor_by_name():
    compiled, x = thunderfx(lambda x: F.kl_div(x, x.exp(), reduction="sum"), executors=["lossfuse"]), leaf(2, 3)
    assert compiled(x).item() == pytest.approx(0, abs=1e-4)
    assert operators(compiled) == ["kl_div"]


def test_importing_changes_nothing_for_other_code():
    script = """
import thunder, torch, torch.nn.functional as F
from thunder.dynamo import ThunderCompiler, thunderfx

def observe():
    torch.compiler.reset()
    x, y = torch.arange(6.0).view(2, 3).requires_grad_(), torch.tensor([1, -100])
    jitted = thunder.jit(lambda x, y: F.cross_entropy(x, y, label_smoothing=0.3) + x.softmax(0).sum())
    loss = jitted(x, y).item()
    split = []
    def backend(graph, inputs):
        compiler = thunder.dynamo.ThunderCompiler()
        compiler(graph, inputs)
        split.extend(reason.info for reason in compiler.subgraph_infos[0].split_reasons)
        return graph
    torch.compile(lambda x: F.kl_div(x, x, reduction="sum"), backend=backend)(x)
    symbols = [bsym.sym.name for bsym in thunder.last_traces(jitted)[-1].bound_symbols]
    return loss, symbols, split, thunder.get_default_executors()

before = observe()
import thunder_lossfuse
assert before[2] and observe() == before
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
