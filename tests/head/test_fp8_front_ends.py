"""`grad_precision` on each entry point: that it arrives, what `explain` says of it, and the values that it refuses."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import deferred
from tests.support.heads import errors_against_float64, flat_loss, head_inputs, head_loss, in_functional, step, tune
from tests.support.helpers import compiled_with_lossfuse, extended
from thunder_lossfuse import LossFuseExecutor, defer_logits, explain, functional, patch_trl
from thunder_lossfuse._deferred import linear

IN_FP8 = "the gradient's tail is in fp8"


def _of_layer(layer, program=flat_loss):
    return lambda hidden, weight, bias, labels: program(layer(hidden, weight, bias).float(), labels)


def _by_gather(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).mean()


def _executor(via="jit"):
    return (compiled := compiled_with_lossfuse(head_loss, via, grad_precision="fp8")), compiled


def _functional_under_thunder():
    return (compiled := compiled_with_lossfuse(partial(in_functional, grad_precision="fp8"))), compiled


def _deferred(program=flat_loss):
    return _of_layer(layer := deferred.deferred_layer(grad_precision="fp8"), program), layer


def _deferred_linear():
    linear.logs.clear()
    return _of_layer(partial(functional.deferred_linear, grad_precision="fp8")), functional.deferred_linear


FRONT_ENDS = [_executor, _functional_under_thunder, _deferred, partial(_deferred, _by_gather), _deferred_linear]


def inputs(dtype=torch.bfloat16):
    return head_inputs((24,), 16, 100, dtype, ignored=0.0)


def assert_close(fn, args):
    assert all(whole < 0.015 for whole, _ in errors_against_float64(step(fn, *args)[1:], head_loss, args))


@pytest.mark.parametrize("front_end", [*FRONT_ENDS, extended(partial(_executor, "thunderfx"))])
def test_each_front_end(in_fp8, front_end):
    fn, explained = front_end()
    assert_close(fn, inputs())
    assert in_fp8[-1] == "rows, fp8" and IN_FP8 in explain(explained)


@pytest.mark.parametrize("reduction", ["mean", extended("none")])
def test_functional_under_torch_compile(in_fp8, reduction):
    fn = torch.compile(
        partial(in_functional, grad_precision="fp8", reduction=reduction), backend="aot_eager", fullgraph=True
    )
    assert_close(lambda *args: fn(*args).mean(), inputs())
    assert "fp8" in in_fp8[-1]


def test_under_autocast(in_fp8, kernel_device):
    fn, explained = _deferred()
    assert_close(
        torch.autocast(kernel_device, torch.bfloat16)(fn),
        [each.detach().float().requires_grad_() if each.is_floating_point() else each for each in inputs()],
    )
    assert in_fp8 == ["rows, fp8"] and IN_FP8 in explain(explained)


@pytest.fixture
def trl():
    """It comes before the limits are tuned, as its comparison on the CPU must launch no GPU kernel."""
    module = pytest.importorskip("trl")
    assert patch_trl(grad_precision="fp8", memory_budget=2**20)
    yield module
    patch_trl(False)


def test_patch_trl(trl, in_fp8):
    from trl.trainer import utils

    def fn(hidden, weight, bias, labels):
        return -utils._ChunkedLogProbFunction.apply(hidden, weight, bias, labels, 1.0, 16, None, 1.0, ("entropy",))[
            0
        ].mean()

    assert_close(fn, inputs())
    assert "fp8" in in_fp8[-1] and IN_FP8 in explain(object.__new__(trl.SFTTrainer))


@pytest.mark.parametrize("front_end", [_executor, _deferred])
def test_the_count_of_each_step_decides(in_fp8, monkeypatch, front_end):
    tune(monkeypatch, fewest_in_fp8=16)
    (fn, explained), args = front_end(), inputs()
    args[3][10:] = -100
    assert_close(fn, args)
    assert in_fp8 == ["rows"] and "default precision, as 8 bits are no quicker for so few tokens" in explain(explained)


@pytest.mark.parametrize("front_end", [_executor, _deferred])
def test_where_it_does_not_suit_the_default_runs_and_explain_says_why(default_device, front_end):
    (fn, explained), args = front_end(), inputs(torch.float32)
    torch.testing.assert_close(step(fn, *args), step(head_loss, *args))
    is_hopper = default_device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert ("operands in bf16" if is_hopper else "compute capability 9.0") in explain(explained)


def test_a_saved_a_copied_and_a_replaced_head_keep_it():
    model = defer_logits(torch.nn.Sequential(torch.nn.Linear(16, 100)), head="0", grad_precision="fp8")
    torch.save(model, file := io.BytesIO())
    models = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model), model]
    model[0] = torch.nn.Linear(16, 100)
    for each in models:
        F.cross_entropy(each(torch.randn(4, 16)), torch.arange(4)).backward()
        assert "default precision, as" in explain(each)


@pytest.mark.parametrize("value", ["bf16", "FP8", "", True, 8, torch.float8_e5m2, ["fp8"]], ids=repr)
def test_any_other_value_is_refused(value):
    hidden, weight, _, labels = inputs()
    calls = [LossFuseExecutor, partial(defer_logits, deferred.NanoGpt()), patch_trl]
    calls.append(partial(functional.deferred_linear, hidden, weight))
    for function in (functional.linear_cross_entropy, functional.linear_log_probs, functional.linear_statistics):
        calls.append(partial(function, hidden, weight, labels))
    calls += [
        partial(each, hidden, weight, hidden, weight) for each in (functional.linear_kl_div, functional.linear_js_div)
    ]
    for call in calls:
        with pytest.raises(ValueError, match='grad_precision must be "fp8" or None'):
            call(grad_precision=value)
