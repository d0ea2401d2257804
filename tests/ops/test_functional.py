"""`thunder_lossfuse.functional` in eager, under torch.compile and under Thunder."""

import inspect
import re

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import thunderfx
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import DTYPES, assert_matches_eager, compiled_with_lossfuse, kernel_calls, leaf, operators
from thunder_lossfuse import _kernels, functional

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides", "ignore:size_average", "ignore:Implicit")

# Each takes a module, scores, labels and positive values of the scores' shape.
CALLS = {
    "cross_entropy": lambda m, x, y, p: m.cross_entropy(x, y),
    "options": lambda m, x, y, p: m.cross_entropy(x, y, p[0, :, 0].detach(), ignore_index=-100, label_smoothing=0.2),
    "per token": lambda m, x, y, p: m.cross_entropy(x, y, reduction="none"),
    "soft": lambda m, x, y, p: m.cross_entropy(x, p.detach(), reduction="sum", label_smoothing=0.1),
    "softmax": lambda m, x, y, p: m.softmax(x, 1),
    "log_softmax": lambda m, x, y, p: m.log_softmax(x, dim=-1),
    "kl_div": lambda m, x, y, p: m.kl_div(x, p, reduction="batchmean"),
    "kl_div of logs": lambda m, x, y, p: m.kl_div(x, p, reduction="none", log_target=True),
    "kl_div of one tensor": lambda m, x, y, p: m.kl_div(p, p),
}


def arguments(dtype=torch.float32, rows=2):
    labels = torch.randint(5, (rows, 3))
    labels[0, 1] = -100
    return leaf(rows, 5, 3, dtype=dtype), labels, (torch.rand(rows, 5, 3) + 0.1).to(dtype).requires_grad_()


def bound(name, module):
    call = CALLS[name]
    return lambda x, y, p: call(module, x, y, p)


def ran_on_kernels(result):
    return bool(re.search("Eager|lossfuse", result.grad_fn.name()))


@pytest.fixture
def plain_cpu(monkeypatch):
    """As without the interpreter."""
    monkeypatch.setattr(_kernels, "why_unavailable", lambda device: "the Triton kernels need an NVIDIA GPU")


@pytest.mark.parametrize("name", ["cross_entropy", "kl_div", "log_softmax", "softmax"])
def test_the_signatures_are_torchs(name):
    def parameters(module):
        given = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.default) for each in given if each.name != "process_group"]

    assert parameters(functional) == parameters(F)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_eager(kernel_device, name, dtype):
    args = arguments(dtype)
    assert_matches_eager(bound(name, functional), bound(name, F), *args, scale=1)
    assert ran_on_kernels(CALLS[name](functional, *args))


@pytest.mark.parametrize("name", CALLS)
def test_autocast(kernel_device, name):
    args = arguments(torch.bfloat16)
    with torch.autocast(kernel_device, torch.bfloat16):
        actual, expected = (CALLS[name](module, *args) for module in (functional, F))
    # On a GPU eager rounds the log-probabilities to bf16 before the fp32 loss.
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=1e-2)
    assert ran_on_kernels(actual)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_the_dtype_argument(kernel_device, name, dtype):
    x = leaf(3, 40, dtype=torch.bfloat16)
    actual = getattr(functional, name)(x, -1, dtype=dtype)
    torch.testing.assert_close(actual, getattr(F, name)(x.to(dtype).double(), -1).to(dtype))
    assert ran_on_kernels(actual)


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(kernel_device, name):
    x, y, p = arguments(torch.float64)
    inputs = (x, p if "kl_div" in name else p.detach())

    def fn(x, p):
        return CALLS[name](functional, x, y, p)

    assert gradcheck(fn, inputs, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(fn, inputs, fast_mode=True)
    assert ran_on_kernels(fn(*inputs))


@pytest.mark.parametrize("log_target", [False, True])
def test_kl_divs_hessian_has_all_four_blocks(kernel_device, log_target):
    x, _, p = arguments(torch.float64)
    ours, torchs = (
        torch.autograd.functional.hessian(
            lambda x, p, m=module: m.kl_div(x, p, None, None, "sum", log_target) ** 2, (x, p)
        )
        for module in (functional, F)
    )
    torch.testing.assert_close(ours, torchs)
    assert all(block.any() for row in ours for block in row)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x, y, p: m.cross_entropy(x, y, size_average=False),
        lambda m, x, y, p: m.cross_entropy(x, p),
        lambda m, x, y, p: m.cross_entropy(x[:0], y[:0], reduction="sum"),
        lambda m, x, y, p: m.softmax(x),
        lambda m, x, y, p: m.log_softmax(x[0, 0, 0], 0),
        lambda m, x, y, p: m.kl_div(x, p[0], reduction="sum"),
        lambda m, x, y, p: torch.vmap(lambda row: m.softmax(row, 0))(x),
        lambda m, x, y, p: torch.func.jvp(lambda x: m.cross_entropy(x, y), (x,), (p,))[1],
    ],
)
def test_unusual_calls_go_to_torch(kernel_device, call):
    args = arguments()
    actual = call(functional, *args)
    assert torch.equal(actual, call(F, *args)) and not ran_on_kernels(actual)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x, y, p: m.cross_entropy(x, y[:1]),
        lambda m, x, y, p: m.cross_entropy(x, y.int()),
        lambda m, x, y, p: m.cross_entropy(x, y, p[0, :4, 0].detach()),
        lambda m, x, y, p: m.cross_entropy(x, y, p[0, :, 0]),
        lambda m, x, y, p: m.cross_entropy(x, y, p[0, :, 0].detach().double()),
        lambda m, x, y, p: m.cross_entropy(x, p.detach(), ignore_index=1),
        lambda m, x, y, p: m.cross_entropy(x, y, reduction="batchmean"),
        lambda m, x, y, p: m.cross_entropy(x, y, label_smoothing=1.5),
        lambda m, x, y, p: m.cross_entropy(x, y.tolist()),
        lambda m, x, y, p: m.softmax(x, 3),
        lambda m, x, y, p: m.softmax(y, 0),
        lambda m, x, y, p: m.kl_div(x, p[:, :2], reduction="sum"),
        lambda m, x, y, p: m.kl_div(x, p.long(), reduction="sum"),
    ],
)
def test_invalid_calls_raise_as_torchs_do(kernel_device, call):
    args = arguments()
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)) as eager:
        call(F, *args)
    with pytest.raises(eager.type, match=re.escape(str(eager.value))):
        call(functional, *args)


@pytest.mark.parametrize("label", [5, -1, 2**32])
def test_a_label_out_of_range_gives_nan(kernel_device, label):
    assert functional.cross_entropy(leaf(2, 5), torch.tensor([1, label])).isnan()


def test_scores_changed_before_backward_raise(kernel_device):
    x, y, _ = arguments()
    loss = functional.cross_entropy(logits := x + 1, y)
    logits.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("name", "select"),
    [
        ("cross_entropy", lambda x, y, p: (x, y, p[0, :, 0].detach(), -100, "mean", 0.1)),
        ("cross_entropy", lambda x, y, p: (x.transpose(0, 2), p.detach().transpose(0, 2), None, -100, "none", 0.0)),
        ("softmax", lambda x, y, p: (x.transpose(0, 2), 1, False)),
        ("softmax", lambda x, y, p: (x[:, 1:], 2, True)),
        ("kl_div", lambda x, y, p: (x, p, "batchmean", False)),
        ("kl_div", lambda x, y, p: (x.transpose(0, 2), p.transpose(0, 2), "none", True)),
    ],
)
def test_opcheck(kernel_device, name, select, dtype):
    args = [
        each.detach().requires_grad_(each.requires_grad) if isinstance(each, torch.Tensor) else each
        for each in (*select(*arguments(dtype)), torch.float32, *[1.0] * (name == "cross_entropy"))
    ]
    wanted = [getattr(each, "requires_grad", False) for each in args if each is None or isinstance(each, torch.Tensor)]
    forward, backward = (getattr(torch.ops.lossfuse, name + suffix).default for suffix in ("", "_backward"))
    assert set(torch.library.opcheck(forward, (wanted, *args)).values()) == {"SUCCESS"}
    args = [each.detach() if isinstance(each, torch.Tensor) else each for each in args]
    result, stats = forward(wanted, *args)
    assert set(torch.library.opcheck(backward, (result, result, stats, wanted, *args)).values()) == {"SUCCESS"}


def every_call(module):
    calls = list(CALLS.values())
    return lambda x, y, p: tuple(call(module, x, y, p) for call in calls)


def test_torch_compile_with_changing_rows(kernel_device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    compiled = torch.compile(every_call(functional), fullgraph=True, dynamic=True, backend=backend)
    for rows in (2, 7):
        args = arguments(rows=rows)
        assert_matches_eager(compiled, every_call(F), *args, scale=10)
    assert len(graphs) == 1
    with torch.profiler.profile() as profiler:
        sum(each.sum() for each in compiled(*args)).backward()
    names = {event.name.removeprefix("lossfuse::") for event in profiler.events()}
    assert {name + suffix for name in ("cross_entropy", "softmax", "kl_div") for suffix in ("", "_backward")} <= names


def test_a_tracer_sees_the_operators(kernel_device):
    traced = make_fx(bound("cross_entropy", functional))(*arguments())
    args = arguments()
    torch.testing.assert_close(traced(*args), CALLS["cross_entropy"](F, *args))
    assert "lossfuse.cross_entropy" in traced.code


def test_on_the_cpu(plain_cpu):
    args = arguments()
    for fn in (every_call(functional), torch.compile(every_call(functional), fullgraph=True, backend="aot_eager")):
        assert_matches_eager(fn, every_call(F), *args, scale=10)
    with pytest.raises(IndexError, match="Target 5 is out of bounds"):
        functional.cross_entropy(leaf(2, 5), torch.tensor([1, 5]))


OPERATORS = [*["cross_entropy"] * 3, "soft_cross_entropy", "softmax", "log_softmax", *["kl_div"] * 3]


def test_under_thunder(device, via):
    compiled = compiled_with_lossfuse(every_call(functional), via)
    assert_matches_eager(compiled, every_call(F), *arguments(), scale=10)
    assert operators(compiled) == OPERATORS


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_thunder_without_the_executor(where, via, checkpointed):
    """Stock Thunder's own smoothing is wrong."""

    def loss(x, y):
        return functional.cross_entropy(x, y, label_smoothing=0.3)

    def fn(x, y):
        return checkpoint(loss, x, y, use_reentrant=False) if checkpointed else loss(x, y), x.detach().softmax(-1)

    compiled = {"jit": thunder.jit, "thunderfx": thunderfx}[via](fn)
    x, y = (
        torch.tensor([[1.0, 2, 0], [0, -1, 3]], device=where, requires_grad=True),
        torch.tensor([1, -100], device=where),
    )
    result, _ = compiled(x, y)
    assert result.item() == pytest.approx(0.7076, abs=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, x) for each in (result, F.cross_entropy(x, y, label_smoothing=0.3)))
    )
    assert operators(compiled) == ["cross_entropy"] and bool(kernel_calls(compiled)) <= (where == "cuda")
