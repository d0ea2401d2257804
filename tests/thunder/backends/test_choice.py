"""Which back end runs a loss."""

import re

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import check, compiled_with_lossfuse, kernel_calls, leaf, rewritten_operations
from thunder_lossfuse import LossFuseExecutor, _kernels, explain, lossfuse_ex
from thunder_lossfuse._thunder.traces.registry import is_operator

ALONE = {
    "plain": lambda x, y, w: F.cross_entropy(x, y),
    "head": lambda x, y, w: F.cross_entropy((F.linear(x, w, w[0]) / 2).float().view(-1, 8), y),
    "returned": lambda x, y, w: (F.cross_entropy(z := x @ w, y), z),
    "logged": lambda x, y, w: (F.cross_entropy(x, y), x.argmax(0), x.detach().mean()),
    "softmax before a matmul": lambda x, y, w: x.softmax(-1) @ w,
    "checkpoint": lambda x, y, w: checkpoint(lambda x, y: F.cross_entropy(x, y), x, y, use_reentrant=False),
    "distillation": lambda x, y, w: F.kl_div(x.log_softmax(-1), (x @ w).softmax(-1), reduction="sum"),
}
WITH_NEIGHBOURS = {
    "bias": lambda x, y, w: F.cross_entropy((x + x.new_ones(8)).view(-1, 8), y),
    "penalty": lambda x, y, w: F.cross_entropy(x, y) + (x.view(-1) ** 2).mean(),
    "a sum over the tokens": lambda x, y, w: F.cross_entropy(x, y) + x.logsumexp(0).sum(),
    "masked softmax": lambda x, y, w: x.masked_fill(x > 2, -9.0).softmax(-1) @ w,
    "softmax before arithmetic": lambda x, y, w: (x.softmax(-1) * 3) @ w,
}
READOUTS = {
    "z-loss": lambda x, y, w: F.cross_entropy(x, y) + x.logsumexp(-1).sum(),
    "log-probabilities": lambda x, y, w: x.log_softmax(-1).gather(-1, y[:, None]),
}
PROGRAMS = ALONE | WITH_NEIGHBOURS | READOUTS


def arguments():
    return leaf(4, 8), torch.randint(8, (4,)), torch.randn(8, 8)


@pytest.mark.parametrize("name", ALONE | WITH_NEIGHBOURS)
def test_neighbours_are_noticed(name):
    compiled = compiled_with_lossfuse(PROGRAMS[name])
    compiled(*arguments())
    losses = [bsym for bsym in rewritten_operations(compiled) if is_operator(bsym.sym)]
    assert {getattr(bsym.args[-1], "stands_alone", True) for bsym in losses} == {name in ALONE}  # a query always does


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("with_nvfuser", [False, pytest.param(True, marks=pytest.mark.nvfuser)])
@pytest.mark.filterwarnings("error:thunder_lossfuse")
def test_the_default_choice(name, with_nvfuser):
    compiled = thunder.jit(PROGRAMS[name], executors=[lossfuse_ex, *["nvfuser"] * with_nvfuser])
    with torch.device("cuda"):
        args = arguments()
    torch.testing.assert_close(compiled(*args), PROGRAMS[name](*args))
    backends = set(re.findall("Triton|nvFuser", explain(compiled)))
    assert backends == {"nvFuser" if with_nvfuser and name in WITH_NEIGHBOURS else "Triton"}


@pytest.mark.gpu
@pytest.mark.parametrize("with_nvfuser", [False, pytest.param(True, marks=pytest.mark.nvfuser)])
def test_few_long_rows_are_spread_over_the_gpu_where_that_is_possible(with_nvfuser):
    def fn(x, p, z):
        return F.kl_div(x, p, reduction="sum"), z.logsumexp(-1)

    compiled = thunder.jit(fn, executors=[lossfuse_ex, *["nvfuser"] * with_nvfuser])
    x, p, z = (torch.rand(2, 2**17, device="cuda") for _ in range(3))
    torch.testing.assert_close(compiled(x, p, z), fn(x, p, z), rtol=1e-5, atol=0)
    assert re.findall("Triton|nvFuser|torch", explain(compiled)) == (
        ["nvFuser"] * 2 if with_nvfuser else ["torch", "Triton"]
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("computed", [False, True])
def test_labels_get_no_region_of_their_own_beside_a_kernel(device, computed, reduction):
    def fn(x, y):
        return F.cross_entropy(x, (y.abs() if computed else y.t()).reshape(-1), ignore_index=3, reduction=reduction)

    compiled = check(fn, leaf(4, 8), torch.tensor([[3, 0], [7, 3]]), uses="cross_entropy")
    names = [bsym.sym.name for bsym in thunder.last_traces(compiled)[-1].bound_symbols]
    assert ("lossfuse_is_valid" in names) == (bool(kernel_calls(compiled)) and "nvFusion0" not in names)
    assert computed or not kernel_calls(compiled) or "nvFusion0" not in names
    (loss,) = (bsym for bsym in rewritten_operations(compiled) if is_operator(bsym.sym))
    assert loss.args[-1].labels_stand_alone != computed


def test_the_default_on_the_cpu_is_the_decomposition():
    assert not kernel_calls(check(ALONE["plain"], *arguments(), uses="cross_entropy"))


def test_executors_keep_their_own_choice(kernel_device):
    compiled = [thunder.jit(ALONE["plain"], executors=[LossFuseExecutor(name)]) for name in ("triton", "nvfuser")]
    args = arguments()
    torch.testing.assert_close(*(fn(*args) for fn in compiled))
    assert [len(kernel_calls(fn)) for fn in compiled] == [2, 0] and lossfuse_ex.backend == "auto"


def test_an_unknown_back_end():
    with pytest.raises(ValueError, match=r"one of .*'triton'.*not 'cuda'"):
        LossFuseExecutor("cuda")


def test_triton_forced_where_it_cannot_run_warns(monkeypatch):
    monkeypatch.setattr(_kernels, "why_unavailable", lambda device: "the Triton kernels need an NVIDIA GPU")
    compiled, args = thunder.jit(ALONE["plain"], executors=[LossFuseExecutor("triton")]), arguments()
    with pytest.warns(UserWarning, match='backend="triton" has no effect on cpu tensors'):
        torch.testing.assert_close(compiled(*args), ALONE["plain"](*args))
    assert re.search("torch +the Triton kernels need an NVIDIA GPU", explain(compiled))
