"""Layouts and sizes on which nvFuser fails, or is wrong."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core.proxies import unvariableify
from thunder.executors.torch_compile import TorchCompileExecutor

from tests.support import helpers, readers
from tests.support.deferred import deferred_layer
from tests.support.heads import flat_loss, step
from tests.support.helpers import assert_matches_eager, check, compiled_with_lossfuse, distribution, leaf
from thunder_lossfuse import explain, lossfuse_ex
from thunder_lossfuse._thunder.repairs import regions
from thunder_lossfuse._thunder.traces.sites import walk


class FailingFuser(TorchCompileExecutor):
    """Stands for nvFuser on the CPU: it makes regions, which raise when they run."""

    def __init__(self, error):
        super().__init__("nvfuser")
        self._implmap, self._error = dict(thunder.pytorch_executor.implmap), error

    def fuse(self, region, fusion_counter):
        inputs, outputs = (list(map(unvariableify, each)) for each in (region.inputs, region.outputs))
        bsyms = [each for bsym in region.bound_symbols for each in walk(bsym) if each.sym.is_prim]
        fusion = self.register_temporary_operation(
            f"nvFusion{fusion_counter}",
            lambda *args: self.run(fusion, args),
            inputs=inputs,
            outputs=outputs,
            bsyms=bsyms,
        )
        return fusion

    def run(self, fusion, args):
        raise self._error


class MiscompilingFuser(FailingFuser):
    """Its regions reverse each result if an operand is not contiguous."""

    def __init__(self):
        super().__init__(None)
        self.calls = 0

    def run(self, fusion, args):
        self.calls += 1
        results = regions.region_in_torch(fusion)(*args)
        return results if all(each.is_contiguous() for each in args) else [each.flip(-1) for each in results]


def smoothed(x, y):
    return F.cross_entropy(x.float(), y, label_smoothing=0.1)


def test_a_region_that_does_not_compile_runs_in_torch():
    compiled = thunder.jit(
        smoothed, executors=[lossfuse_ex, FailingFuser(RuntimeError("INTERNAL ASSERT FAILED: Fuser"))]
    )
    args = leaf(4, 7, dtype=torch.bfloat16), torch.tensor([1, -100, 6, 0])
    with pytest.warns(UserWarning, match="cross_entropy at .*test_rescue.py.*nvFuser fails on these operands"):
        assert_matches_eager(compiled, smoothed, *args)
    assert_matches_eager(compiled, smoothed, *args)
    assert "torch runs it" in explain(compiled)


class PointerFuser(FailingFuser):
    def run(self, fusion, args):
        assert all(map(torch.Tensor.data_ptr, args))
        return regions.region_in_torch(fusion)(*args)


@pytest.mark.filterwarnings("ignore:thunder_lossfuse")
def test_a_region_gets_the_memory_of_deferred_logits(default_device):
    def fn(logits):
        return logits.sin() * 2

    executors = helpers.executors() if default_device == "cuda" else [lossfuse_ex, PointerFuser(None)]
    compiled, head = thunder.jit(fn, executors=executors), deferred_layer()
    assert_matches_eager(lambda *args: compiled(head(*args)), lambda *args: fn(F.linear(*args)), leaf(4, 3), leaf(7, 3))
    assert "nvFusion" in str(thunder.last_traces(compiled)[-1])


def test_a_region_without_a_loss_runs_in_torch_too():
    def fn(x):
        return (x * 2).sin()

    compiled = thunder.jit(fn, executors=[lossfuse_ex, FailingFuser(RuntimeError("INTERNAL ASSERT FAILED: Fuser"))])
    with pytest.warns(UserWarning, match="nvFuser fails on a region without a loss"):
        assert_matches_eager(compiled, fn, leaf(4, 7))


def test_a_wrong_result_in_a_new_layout_is_replaced():
    def fn(x):
        return x / x.sum(-1, keepdim=True)

    x, fuser = torch.rand(4, 4), MiscompilingFuser()
    compiled = thunder.jit(fn, executors=[lossfuse_ex, fuser])
    for _ in range(2):
        torch.testing.assert_close(compiled(x), fn(x))
    with pytest.warns(UserWarning, match="nvFuser fails on a region without a loss"):
        torch.testing.assert_close(compiled(x.T), fn(x.T))
    torch.testing.assert_close(compiled(x.T), fn(x.T))
    assert fuser.calls == 3


def test_a_right_result_stays_fused():
    def fn(x):
        return x.T.sum(-1).log()

    x, fuser = torch.randn(9, 9), MiscompilingFuser()
    compiled = thunder.jit(fn, executors=[lossfuse_ex, fuser])
    for _ in range(3):
        torch.testing.assert_close(compiled(x), fn(x), equal_nan=True)
    assert fuser.calls == 3


class FuserInFloat64(FailingFuser):
    """It rounds otherwise than torch, and adds `error` to its sums."""

    def __init__(self, error):
        super().__init__(None)
        self._offset = error

    def run(self, fusion, args):
        return [(args[0].double().T.sum(-1) + self._offset).float()]


@pytest.mark.parametrize("error", [0, 0.01])
def test_sums_that_cancel_may_differ_by_their_rounding_alone(error, recwarn):
    """As the gradient of a bias on attention's keys, which is zero but for rounding."""
    x = torch.randn(256, 8)
    compiled = thunder.jit(lambda x: x.T.sum(-1), executors=[lossfuse_ex, FuserInFloat64(error)])
    torch.testing.assert_close(compiled(x - x.mean(0)), torch.zeros(8), atol=1e-4, rtol=0)
    assert any("nvFuser fails" in str(each.message) for each in recwarn) == bool(error)


def test_a_difference_stands_if_there_is_no_memory_to_explain_it(monkeypatch):
    def out_of_memory(operand):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(regions, "_rounded_up", out_of_memory)
    x = torch.rand(4, 4)
    compiled = thunder.jit(lambda x: x.T.sum(-1), executors=[lossfuse_ex, FuserInFloat64(1)])
    with pytest.warns(UserWarning, match="nvFuser fails on a region without a loss"):
        torch.testing.assert_close(compiled(x), x.sum(0))


class FuserOfLerp(FailingFuser):
    """Like nvFuser, it takes a primitive that Thunder's torch executor lacks."""

    def __init__(self):
        super().__init__(None)

    def run(self, fusion, args):
        return [interpolated_sum(*args)]


def interpolated_sum(x):
    return torch.lerp(x.T, x, 0.25).sum(-1)


def test_a_region_that_torch_cannot_run_is_not_compared():
    compiled = thunder.jit(interpolated_sum, executors=[lossfuse_ex, FuserOfLerp()])
    x = torch.randn(4, 4)
    torch.testing.assert_close(compiled(x), interpolated_sum(x))
    assert "nvFusion0" in str(thunder.last_traces(compiled)[-1])


@pytest.mark.gpu
@pytest.mark.nvfuser
@pytest.mark.filterwarnings("ignore:thunder_lossfuse.*nvFuser fails")
@pytest.mark.parametrize(("rows", "key_heads"), [(1, 2), (4, 1), (4, 2)])
def test_a_norm_before_a_product_with_transposed_angles(rows, key_heads):
    def head(x, weight, cos):
        x = x.view(rows, 16, -1, 32)
        return (weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))).transpose(1, 2) * cos.unsqueeze(1)

    def fn(q, k, q_weight, k_weight, cos):
        return head(q, q_weight, cos), head(k, k_weight, cos)

    compiled = compiled_with_lossfuse(fn)
    for _ in range(3):
        with torch.device("cuda"):
            states = (torch.randn(rows, 16, heads * 32) for heads in (2 * key_heads, key_heads))
            args = *states, torch.randn(32), torch.randn(32), torch.randn(1, 32, 16).transpose(1, 2)
        torch.testing.assert_close(compiled(*args), fn(*args))


@pytest.mark.parametrize(("classes", "is_tried"), [(2**16, True), (2**16 + 8, False)])
def test_two_sums_over_very_long_rows_are_not_tried(classes, is_tried):
    compiled = thunder.jit(F.cross_entropy, executors=[lossfuse_ex, FailingFuser(SystemError("a crash"))])
    with pytest.raises(SystemError) if is_tried else pytest.warns(UserWarning, match="nvFuser fails"):
        assert_matches_eager(compiled, F.cross_entropy, leaf(2, classes).detach(), distribution(2, classes))


@pytest.mark.parametrize("message", ["Fuser: CUDA out of memory", "Fuser: CUDA error: launch failure", "no such thing"])
def test_other_errors_of_a_region_are_raised(message):
    compiled = thunder.jit(smoothed, executors=[lossfuse_ex, FailingFuser(RuntimeError(message))])
    with pytest.raises(RuntimeError, match=message):
        step(compiled, leaf(4, 7), torch.tensor([1, -100, 6, 0]))


WIDE = {
    "softmax": lambda x, y: readers.wide(x).softmax(-1),
    "masked cross-entropy": lambda x, y: flat_loss(readers.wide(x) + y[..., None] / x.shape[-1], y),
    "mixup": lambda x, y: readers.mixup(readers.wide(x), y),
}


@pytest.mark.filterwarnings("ignore:thunder_lossfuse.*nvFuser fails")
@pytest.mark.parametrize("name", WIDE)
@pytest.mark.parametrize(
    ("classes", "dtype", "step"), [(50257, torch.float32, 1), (151936, torch.bfloat16, 2), (151936, torch.float32, 1)]
)
def test_very_long_rows_and_those_that_cannot_be_read_in_vectors(gpu, name, classes, dtype, step):
    x, y = leaf(8, 8, step * classes, dtype=dtype).detach()[..., ::step], torch.randint(classes, (8, 8))
    compiled = compiled_with_lossfuse(WIDE[name])
    assert_matches_eager(compiled, WIDE[name], x.requires_grad_(), y)
    assert helpers.operators(compiled)
    assert helpers.BACKEND == "nvfuser" or step > 1 or "Triton" in explain(compiled)


@pytest.mark.parametrize("labels", ["stepped", "expanded"])
def test_the_causal_shift_of_strided_labels(device, labels):
    def shifted(x, y, w):
        return flat_loss(x[:, :-1], y[:, 1:], w, reduction="none")

    y = torch.randint(7, (4, 8))[:, 1::2] if labels == "stepped" else torch.randint(7, (1, 4)).expand(4, 4)
    compiled = check(shifted, leaf(4, 4, 7), y, torch.rand(7), uses="cross_entropy")
    assert "slice" in explain(compiled)
