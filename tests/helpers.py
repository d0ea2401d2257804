"""Compares a compiled function with eager, and reads what its traces did."""

import thunder
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.dynamo import thunderfx
from torch.overrides import TorchFunctionMode

from thunder_lossfuse import _internals, lossfuse_ex
from thunder_lossfuse._patterns.transform import rewritten_trace
from thunder_lossfuse._rules.operators import is_operator
from thunder_lossfuse._sites import sites_within, walk

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def executors():
    return [lossfuse_ex, *thunder.get_default_executors()]


def compiled_with_lossfuse(fn, via="jit", **options):
    return {"jit": thunder.jit, "thunderfx": thunderfx}[via](fn, executors=executors(), **options)


def leaf(*shape, dtype=torch.float32):
    """Scores spread widely enough that the softmax is far from uniform."""
    return (3 * torch.randn(shape)).to(dtype).requires_grad_()


def distribution(*shape, dtype=torch.float32, dim=-1):
    return torch.randn(shape).softmax(dim).to(dtype)


def jitted_parts(compiled):
    backend = _internals.thunderfx_backend(compiled)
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
    """The dtypes of the saved tensors that have `at_least` elements."""
    saved, _ = thunder.last_traces(compiled)[-1].output[1]
    return [thunder.dtypes.to_torch_dtype(tensor.dtype) for tensor in saved if tensor.numel >= at_least]


def assert_loss_is_inside_nvfuser(compiled):
    for trace in final_traces(compiled):
        for bsym in trace.bound_symbols:
            ours = any(not site.fallback for site in sites_within(bsym))
            computes = any(inner.sym.is_prim and not _is_not_matrix_work(inner) for inner in walk(bsym))
            on_gpu = any(_is_gpu_float(out) for out in bsym.flat_proxy_outs)
            if ours and computes and on_gpu:
                assert bsym.sym.name.startswith("nvFusion"), f"outside nvFuser: {bsym}"


def _is_gpu_float(value):
    return isinstance(value, TensorProxy) and value.device.type == "cuda" and thunder.dtypes.is_float_dtype(value.dtype)


def _is_not_matrix_work(bsym):
    if bsym.sym.name in ("lossfuse_view_as_blocks", "lossfuse_split_weight"):  # a view, and O(V)
        return True
    return bsym.sym is prims.shape or prims.OpTags.SHAPE_OP in (bsym.sym.tags or ())


class _FloatMeansDouble(TorchFunctionMode):
    """Keeps the reference in float64 through the `.float()` before a loss."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **(kwargs or {}))


def _copy(value, dtype=None):
    if not isinstance(value, torch.Tensor):
        return value
    dtype = dtype if dtype and value.is_floating_point() else value.dtype
    storage = torch.empty(0, dtype=value.dtype, device=value.device).set_(value.untyped_storage())
    copy = storage.to(dtype, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def _values_and_gradients(fn, args, upstreams):
    outputs = fn(*args)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    if not upstreams:
        upstreams += [torch.randn_like(output) if output.requires_grad else None for output in outputs]
    pairs = [(out, up.to(out.dtype)) for out, up in zip(outputs, upstreams, strict=True) if up is not None]
    if not pairs:
        return outputs
    differentiable, cotangents = zip(*pairs, strict=True)
    return [*outputs, *torch.autograd.grad(differentiable, inputs, cotangents, materialize_grads=True)]


def assert_as_accurate(actual, eager, exact, resolution, scale=0.0):
    """At most twice eager's error against float64, above the rounding noise of the arithmetic."""
    assert (actual.dtype, actual.shape, actual.device) == (eager.dtype, eager.shape, eager.device)
    actual, eager, exact = actual.detach(), eager.detach(), exact.detach()
    finite = exact.to(actual.dtype).isfinite()
    torch.testing.assert_close(actual[~finite], exact.to(actual.dtype)[~finite], equal_nan=True)
    if finite.any():
        error, eager_error = (
            (value.double() - exact)[finite].abs().nan_to_num(nan=torch.inf) for value in (actual, eager)
        )
        eager_error = eager_error.nan_to_num(posinf=0.0).max()
        assert error.max() <= 2 * eager_error + 16 * resolution * max(scale, exact[finite].abs().max())


def check(fn, *args, uses, via="jit", scale=0.0, **options):
    """Asserts that values and gradients are eager's, and that the trace holds exactly the operators in `uses`.

    `scale` is the size of the terms, for results in which they cancel.
    """
    compiled = compiled_with_lossfuse(fn, via, **options)
    upstreams = []
    eager_args, our_args = [_copy(arg) for arg in args], [_copy(arg) for arg in args]
    eager = _values_and_gradients(fn, eager_args, upstreams)
    with _FloatMeansDouble():
        exact = _values_and_gradients(fn, [_copy(arg, torch.float64) for arg in args], upstreams)
    actual = _values_and_gradients(compiled, our_args, upstreams)

    all_double = all(value.dtype == torch.float64 for value in eager)
    for results in zip(actual, eager, exact, strict=True):
        assert_as_accurate(*results, torch.finfo(torch.float64 if all_double else torch.float32).eps, scale)
    for ours, theirs in zip(our_args, eager_args, strict=True):
        if isinstance(ours, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert operators(compiled) == ([uses] if isinstance(uses, str) else uses)
    assert_loss_is_inside_nvfuser(compiled)
    return compiled
