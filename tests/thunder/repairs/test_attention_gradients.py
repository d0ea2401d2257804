"""Attention's upstream gradient is stored as in eager, since torch reuses cuDNN's plan whatever its strides."""

import json
import re
import tempfile
from functools import partial
from pathlib import Path

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import thunderfx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import extended
from tests.thunder.huggingface.test_loss_only import DEVICES, MODELS, Output, batch, is_fused, loss_and_gradient, on
from thunder_lossfuse import explain, loss_only, lossfuse_ex
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.repairs.attention import attention
from thunder_lossfuse._thunder.report import COMPILED_ATTRIBUTE

# Of a result with the dimensions batch, head, token and feature.
MERGES = {
    "batch first": lambda result: result.transpose(1, 2).reshape(2, 16, 64),
    "tokens first": lambda result: result.permute(2, 0, 1, 3).contiguous().view(16, 2, 64),
    "heads last but one": lambda result: torch.movedim(result, 1, -2).flatten(2),
}


class Attention(torch.nn.Linear):
    def __init__(self, merge, **options):
        super().__init__(64, 11)
        self.query, self.key, self.value = (torch.nn.Parameter(torch.randn(2, 2, 16, 32)) for _ in range(3))
        self.merge, self.options = MERGES[merge], options

    def forward(self, labels):
        merged = self.merge(F.scaled_dot_product_attention(self.query, self.key, self.value, **self.options))
        logits = F.linear(merged, self.weight, self.bias)
        return Output(loss=F.cross_entropy(logits.flatten(0, 1).float(), labels))


def gradient_and_upstream_strides(model, inputs, autocast=None):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        _, gradient = loss_and_gradient(model, inputs, autocast)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    calls = [each for each in events if re.fullmatch("aten::_scaled_dot_product.*_backward", each["name"])]
    return gradient.float(), [each["args"]["Input Strides"][0] for each in calls]


def assert_as_in_eager(compiled, model, inputs, autocast=None):
    """Eager runs first, so that the plan that torch keeps is eager's."""
    expected, expected_strides = gradient_and_upstream_strides(model, inputs, autocast)
    loss_and_gradient(compiled, inputs, autocast)  # the profiler would also record the compilation
    actual, strides = gradient_and_upstream_strides(compiled, inputs, autocast)
    assert strides == expected_strides != []
    assert (actual - expected).norm() <= 0.02 * expected.norm()


def attention_and_labels(device, merge, **options):
    return Attention(merge, **options).to(device, torch.bfloat16), {"labels": torch.randint(11, (32,), device=device)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("merge", MERGES)
def test_a_call_that_thunder_refuses(device, merge):
    model, inputs = attention_and_labels(device, merge, enable_gqa=True)
    compiled = thunderfx(model, executors=[lossfuse_ex, *thunder.get_default_executors()])
    compiled.parameters = model.parameters
    assert_as_in_eager(compiled, model, inputs)
    assert "linear," in explain(compiled)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("merge", MERGES)
def test_an_executor_that_stores_the_gradient_in_another_order(device, merge, monkeypatch):
    model, inputs = attention_and_labels(device, merge)
    wrapper = loss_only(model)
    assert_as_in_eager(wrapper, model, inputs)
    monkeypatch.setattr(torch, "permute", lambda tensor, order: tensor.permute(order).contiguous())  # as nvFuser may
    assert_as_in_eager(wrapper, model, inputs)
    assert is_fused(wrapper) and "lossfuse_eager_call(" in str(getattr(wrapper, COMPILED_ATTRIBUTE).last_traces[-1])


RUNS = ["autocast padded", "autocast", "autocast padded checkpoints", "autocast checkpoints", "bf16 padded", "bf16"]


@pytest.mark.parametrize(
    ("device", "run"),
    [
        ("cpu", RUNS[0]),
        *(extended("cpu", run) for run in RUNS[1:]),
        *(pytest.param("cuda", run, marks=pytest.mark.gpu) for run in RUNS),
    ],
)
def test_a_model_without_nvfuser(device, run):
    """Its operands have eager's strides, and so share eager's plan."""
    model, inputs = MODELS["Qwen2"]().to(device), on(device, batch())
    model, autocast = (model.bfloat16(), None) if "bf16" in run else (model, torch.bfloat16)
    if "checkpoints" in run:
        model.gradient_checkpointing_enable()
    if "padded" not in run:
        del inputs["attention_mask"]
    others = [each for each in thunder.get_default_executors() if each.name != "nvfuser"]
    assert_as_in_eager(wrapper := loss_only(model, executors=[lossfuse_ex, *others]), model, inputs, autocast)
    assert is_fused(wrapper)


def _returned_from_a_checkpoint(attend, *operands):
    return MERGES["batch first"](checkpoint(attend, *operands, use_reentrant=False))


UNKNOWN_ORDERS = {
    "a checkpoint returns the result": _returned_from_a_checkpoint,
    "a gate comes first": lambda attend, *operands: MERGES["tokens first"](attend(*operands) * 2),
    "two readers": lambda attend, *operands: MERGES["batch first"](result := attend(*operands)) + result.sum(),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", UNKNOWN_ORDERS)
def test_cudnn_gets_no_call_whose_order_is_unknown(device, name):
    def fn(*operands):
        merged = UNKNOWN_ORDERS[name](partial(F.scaled_dot_product_attention, enable_gqa=True), *operands)
        return (merged * factors.view(merged.shape)).sum()

    class Choices(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if re.fullmatch("_scaled_dot_product.*(?<!_backward)", operation.overloadpacket.__name__):
                may_take_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
            return operation(*args, **kwargs or {})

    operands = [torch.randn(2, 2, 16, 32, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    factors = torch.randn(2 * 16 * 64, device=device, dtype=torch.bfloat16)
    torch.autograd.grad(fn(*operands), operands)  # leaves a plan, unless an earlier test has left another
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.autograd.grad(fn(*operands), operands)
    compiled = thunderfx(fn, executors=[lossfuse_ex, *thunder.get_default_executors()])
    for ours, theirs in zip(torch.autograd.grad(compiled(*operands), operands), expected, strict=True):
        assert (ours - theirs).float().norm() <= 0.02 * theirs.float().norm()
    (part,) = internals.parts_for_inductor(internals.thunderfx_backend(compiled).subgraph_infos[0].split_graph_module)
    graphs = [each.graph for each in part.graph_module.modules()]
    assert [node.args[0] for graph in graphs for node in graph.nodes if node.target is attention] == [None]
    may_take_cudnn = []
    with Choices():
        attention(None, *operands), attention((0, 2, 1, 3), *operands)
    assert may_take_cudnn == [False, True]
