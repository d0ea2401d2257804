"""Compares a compiled function with eager, and reads what its traces did."""

import itertools
import re

import pytest
import thunder
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.dynamo import thunderfx
from torch.overrides import TorchFunctionMode

from thunder_lossfuse import LossFuseExecutor, lossfuse_ex
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.backends import chunks
from thunder_lossfuse._thunder.backends.kernels import BACKWARDS, FORWARDS
from thunder_lossfuse._thunder.passes.order import rewritten_trace
from thunder_lossfuse._thunder.traces.registry import is_operator
from thunder_lossfuse._thunder.traces.sites import own_site, sites_within, walk

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


# The `device` fixture sets it.
BACKEND = "auto"


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def by_default(chosen, *axes):
    """The product of the axes, of which all but the chosen cases are extended."""
    cases = list(itertools.product(*axes))
    assert all(case in cases for case in chosen)
    return [case if case in chosen else extended(*case) for case in cases]


def executors(budget=None, grad_precision=None):
    ours = LossFuseExecutor(BACKEND, memory_budget=budget, grad_precision=grad_precision)
    ours = lossfuse_ex if BACKEND == "auto" and not (budget or grad_precision) else ours
    # The kernels are forced without nvFuser, as on torch 2.11.
    return [ours, *(each for each in thunder.get_default_executors() if BACKEND != "triton" or each.name != "nvfuser")]


def compiled_with_lossfuse(fn, via="jit", budget=None, grad_precision=None, **options):
    return {"jit": thunder.jit, "thunderfx": thunderfx}[via](fn, executors=executors(budget, grad_precision), **options)


def leaf(*shape, dtype=torch.float32):
    """Scores spread widely enough that the softmax is far from uniform."""
    return (3 * torch.randn(shape)).to(dtype).requires_grad_()


def distribution(*shape, dtype=torch.float32, dim=-1):
    return torch.randn(shape).softmax(dim).to(dtype)


def jitted_parts(compiled):
    backend = internals.thunderfx_backend(compiled)
    return [fn for info in backend.subgraph_infos for fn in info.thunder_compiled_fns] if backend else [compiled]


def rewritten_operations(compiled):
    rewritten = [rewritten_trace(thunder.last_traces(fn)) for fn in jitted_parts(compiled)]
    return [inner for trace in rewritten for bsym in trace.bound_symbols for inner in walk(bsym)]


def operators(compiled):
    """The lossfuse operators left after the rewrites, in order and without their prefix."""
    return [bsym.sym.name.removeprefix("lossfuse_") for bsym in rewritten_operations(compiled) if is_operator(bsym.sym)]


def final_traces(compiled):
    parts = jitted_parts(compiled)
    return [
        traces[-1] for fn in parts for traces in (thunder.last_traces(fn), thunder.last_backward_traces(fn)) if traces
    ]


def backward_prims(compiled):
    return [inner for bsym in thunder.last_backward_traces(compiled)[-1].bound_symbols for inner in walk(bsym)]


def saved_for_backward(compiled, at_least):
    """The dtypes of the saved tensors that have `at_least` elements, but for a kernel's row statistics and gradient."""
    saved, _ = thunder.last_traces(compiled)[-1].output[1]
    outputs = [each for bsym in kernel_calls(compiled) if bsym.sym in FORWARDS for each in bsym.output[1:3]]
    left_out = {each.name for each in outputs if each is not None}
    large = [tensor for tensor in saved if tensor.numel >= at_least and tensor.name not in left_out]
    return [thunder.dtypes.to_torch_dtype(tensor.dtype) for tensor in large]


def _calls(compiled, symbols):
    inner = [inner for trace in final_traces(compiled) for bsym in trace.bound_symbols for inner in walk(bsym)]
    return [bsym for bsym in inner if bsym.sym in symbols]


def kernel_calls(compiled):
    """The Triton operations of the forward and then the backward trace."""
    return _calls(compiled, FORWARDS | BACKWARDS)


def chunked_calls(compiled):
    return _calls(compiled, {chunks.FORWARD, chunks.BACKWARD})


def _has_a_kernel(operator):
    if operator.sym.name in ("lossfuse_nll_loss", "lossfuse_linear_cross_entropy", "lossfuse_linear_readout"):
        return False
    tensors = operator.args[: 2 if "kl_div" in operator.sym.name else 1]
    has_rows = any(each.ndim for each in tensors) and all(each.numel for each in tensors)
    return has_rows and len(getattr(operator.args[-1], "dims", ())) < 2


# What torch would run for a loss, or for its backward, if ours were not used.
_STOCK = re.compile(r"cross_entropy|nll_loss|kl_div|softmax|logsumexp|scatter")


def assert_loss_is_fused(compiled):
    """Each operator became our own operations: the kernels if they are forced, and on a GPU those or nvFuser's."""
    losses = [bsym for bsym in rewritten_operations(compiled) if is_operator(bsym.sym)]
    final = [inner for trace in final_traces(compiled) for bsym in trace.bound_symbols for inner in walk(bsym)]
    for site in filter(None, map(own_site, losses)):
        made = {bsym.sym.name for bsym in final if own_site(bsym) is site}
        stock = {name for name in made if _STOCK.search(name) and not name.startswith("lossfuse_")}
        assert made and not stock, f"{site.loss} runs as {made}"
    heads = {own_site(bsym) for bsym in losses if bsym.sym.name.startswith("lossfuse_linear")}
    assert heads == {own_site(bsym) for bsym in chunked_calls(compiled)}

    in_kernels = {own_site(bsym) for bsym in kernel_calls(compiled)}
    for bsym in chunked_calls(compiled):
        assert chunks.uses_kernels(bsym) == (BACKEND == "triton" or bsym.kwargs["logits"][0].device.type == "cuda")
    if BACKEND == "triton":
        assert in_kernels == {own_site(bsym) for bsym in losses if _has_a_kernel(bsym)}
        return
    assert BACKEND == "auto" or not in_kernels
    for trace in final_traces(compiled):
        for bsym in trace.bound_symbols:
            ours = any(not site.fallback for site in sites_within(bsym))
            computes = any(inner.sym.is_prim and not _is_not_matrix_work(inner) for inner in walk(bsym))
            on_gpu = any(_is_gpu_float(out) for out in bsym.flat_proxy_outs)
            if (
                ours
                and computes
                and on_gpu
                and bsym.sym not in {*FORWARDS, *BACKWARDS, chunks.FORWARD, chunks.BACKWARD}
            ):
                assert bsym.sym.name.startswith("nvFusion"), f"outside nvFuser: {bsym}"


def _is_gpu_float(value):
    return isinstance(value, TensorProxy) and value.device.type == "cuda" and thunder.dtypes.is_float_dtype(value.dtype)


def _is_not_matrix_work(bsym):
    if bsym.sym.name.removeprefix("lossfuse_") in (
        "view_as_blocks",
        "split_weight",
        "is_valid",
        "total",
        "pad",
        "cast",
    ):
        return True
    return bsym.sym is prims.shape or prims.OpTags.SHAPE_OP in (bsym.sym.tags or ())


class Reversed(torch.autograd.Function):
    """Its backward is not its forward's derivative."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * -3


class FloatMeansDouble(TorchFunctionMode):
    """Keeps the reference in float64 through the `.float()` before a loss."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **(kwargs or {}))


def copy_of(value, dtype=None):
    if not isinstance(value, torch.Tensor):
        return value
    dtype = dtype if dtype and value.is_floating_point() else value.dtype
    storage = torch.empty(0, dtype=value.dtype, device=value.device).set_(value.untyped_storage())
    copy = storage.to(dtype, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def as_list(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def values_and_gradients(fn, args, upstreams):
    """An empty list of `upstreams` is filled with random ones."""
    outputs = as_list(fn(*args))
    inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    if not upstreams:
        upstreams += [torch.randn_like(output) if output.requires_grad else None for output in outputs]
    pairs = [(out, up.to(out.dtype)) for out, up in zip(outputs, upstreams, strict=True) if up is not None]
    if not pairs:
        return outputs
    differentiable, cotangents = zip(*pairs, strict=True)
    return [*outputs, *torch.autograd.grad(differentiable, inputs, cotangents, materialize_grads=True)]


def assert_as_accurate(actual, eager, exact, resolution, scale=0.0, norm=torch.inf):
    """At most twice eager's error against float64, above the rounding noise of the arithmetic."""
    assert (actual.dtype, actual.shape, actual.device) == (eager.dtype, eager.shape, eager.device)
    actual, eager, exact = actual.detach(), eager.detach(), exact.detach()
    finite = exact.to(actual.dtype).isfinite()
    torch.testing.assert_close(actual[~finite], exact.to(actual.dtype)[~finite], equal_nan=True)
    if finite.any():
        error, eager_error = (
            (value.double() - exact)[finite].abs().nan_to_num(nan=torch.inf) for value in (actual, eager)
        )
        eager_error = eager_error.nan_to_num(posinf=0.0).norm(norm)
        assert error.norm(norm) <= 2 * eager_error + 16 * resolution * max(scale, exact[finite].double().norm(norm))


def _relative_error(value, exact):
    return ((value - exact).norm() / exact.norm()).nan_to_num(posinf=0.0).item()


def assert_matches_eager(ours, fn, *args, scale=0.0, norm=torch.inf):
    """Asserts that values and gradients are those of `fn` in eager, and that the arguments end up alike.

    `scale` is the size of the terms, for results in which they cancel. Errors are measured in `norm`.
    """
    upstreams = []
    eager_args, our_args = [copy_of(arg) for arg in args], [copy_of(arg) for arg in args]
    eager = values_and_gradients(fn, eager_args, upstreams)
    with FloatMeansDouble():
        exact = values_and_gradients(fn, [copy_of(arg, torch.float64) for arg in args], upstreams)
    actual = values_and_gradients(ours, our_args, upstreams)

    all_double = all(value.dtype == torch.float64 for value in eager)
    resolution = torch.finfo(torch.float64 if all_double else torch.float32).eps
    for results in zip(actual, eager, exact, strict=True):
        # The errors of a mean's terms may cancel by chance, so there eager's last gradient shows their size.
        noise = _relative_error(eager[-1], exact[-1]) / 64 if norm == 2 and not results[0].ndim else 0.0
        assert_as_accurate(*results, max(resolution, noise), scale, norm)
    for our_arg, eager_arg in zip(our_args, eager_args, strict=True):
        if isinstance(our_arg, torch.Tensor):
            torch.testing.assert_close(our_arg, eager_arg, rtol=0, atol=0, equal_nan=True)


def check(fn, *args, uses, via="jit", scale=0.0, norm=torch.inf, **options):
    """Asserts that `fn` compiles to eager's numbers, with exactly the operators in `uses`, and that they are fused."""
    compiled = compiled_with_lossfuse(fn, via, **options)
    assert_matches_eager(compiled, fn, *args, scale=scale, norm=norm)
    assert operators(compiled) == ([uses] if isinstance(uses, str) else uses)
    assert_loss_is_fused(compiled)
    return compiled
