"""Checks a caught call with eager, and gives any reason to leave it to the other executors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.devices import Device, DeviceType
from thunder.core.proxies import TensorProxy, pyval
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx
from thunder.extend import Executor

from thunder_lossfuse._thunder import nvfuser
from thunder_lossfuse._thunder.backends.choice import why_no_kernels
from thunder_lossfuse._thunder.traces.registry import earlier_executors, is_gpu, nvfuser_runs_on, requested_backend

_NVFUSER_LEFT_OUT = "nvFuser is not in the executor list. Use executors=[lossfuse_ex, *thunder.get_default_executors()]"


def unsupported_operands(loss: str, tensors: Sequence[TensorProxy]) -> str | None:
    if any(type(tensor) is not TensorProxy for tensor in tensors):
        return "an operand is a tensor subclass"
    if len({tensor.device for tensor in tensors}) > 1:
        return "the operands are on different devices"
    for tensor in tensors:
        if tensor.device.devicetype not in (DeviceType.CPU, DeviceType.CUDA):
            return f"the operands are on the {tensor.device.type} device"
        if dtypes.is_complex_dtype(tensor.dtype):
            return "an operand is complex"
        if loss == "logsumexp" and not dtypes.is_float_dtype(tensor.dtype):
            return "the input is not floating point"
    return None


def why_unfused(device: Device) -> str | None:
    """Why neither back end can fuse anything on this GPU."""
    if is_gpu(device) and not nvfuser_runs_on(device) and (no_kernels := why_no_kernels(device)):
        return f"{no_kernels}; and {nvfuser.why_unavailable() or _NVFUSER_LEFT_OUT}"
    return None


def missing_backend(device: Device) -> tuple[str, str] | None:
    """Returns the effect and the reason if a back end that the user counts on cannot run."""
    backend = requested_backend()
    if reason := why_unfused(device):
        return "losses on the GPU run unfused, slowly and in much memory", reason
    if backend == "triton" and (reason := why_no_kernels(device)):
        return f'backend="triton" has no effect on {device.type} tensors', reason
    if is_gpu(device) and backend == "auto" and (reason := why_no_kernels(device)):
        return "nvFuser takes all losses, and no linear layer is fused", reason
    if is_gpu(device) and backend == "auto" and (reason := nvfuser.why_broken()):
        return "the losses run in Triton, and the rest of the model without nvFuser", reason
    return None


def slower_than_stock(loss: str, device: Device) -> str | None:
    """Unfused, a decomposed softmax would slow attention down. The losses stay: stock Thunder gets some wrong."""
    return why_unfused(device) if loss in ("softmax", "log_softmax") else None


def earlier_claimant(trace_stock: Callable[[], Any]) -> Executor | None:
    """Finds the first executor ahead of ours in the list that implements this call of Thunder's symbol."""
    candidates = [executor for executor in earlier_executors() if executor.implmap]
    if not candidates:
        return None
    trace = get_tracectx()
    depth = len(trace.scopes)
    bsyms: list[BoundSymbol] = []
    trace.push_scope(bsyms)
    try:
        trace_stock()
    except Exception:  # Thunder's symbol refuses the call, so no executor of that symbol can take it
        return None
    finally:
        del trace.scopes[depth:]  # a symbol that raises leaves its own scope open
    return next((executor for executor in candidates if executor.can_execute(bsyms[-1])), None)


def result_dtype(function: Callable[..., torch.Tensor], args: Sequence[object], kwargs: dict[str, Any]) -> torch.dtype:
    """Calls eager on small stand-ins for the traced tensors, so that its checks and dtypes are not written twice."""
    sizes = {pyval(size) for value in (*args, *kwargs.values()) for size in getattr(value, "shape", ())}
    # Validity depends only on which sizes are 0, 1 or equal to each other.
    small = {0: 0, 1: 1} | {size: 2 + rank for rank, size in enumerate(sorted(sizes - {0, 1}))}
    try:
        return _call_on_stand_ins(function, args, kwargs, small)
    except Exception:  # whatever eager raises, it raises again below, with the real sizes in the message
        pass
    return _call_on_stand_ins(function, args, kwargs, {size: size for size in sizes})


def _call_on_stand_ins(
    function: Callable[..., torch.Tensor], args: Sequence[object], kwargs: dict[str, Any], sizes: dict[int, int]
) -> torch.dtype:
    def stand_in(value: object) -> Any:
        if isinstance(value, dtypes.dtype):
            return dtypes.to_torch_dtype(value)
        if not isinstance(value, TensorProxy):
            return value
        zero = torch.zeros((), dtype=dtypes.to_torch_dtype(value.dtype), device="cpu")
        return zero.expand([sizes[pyval(size)] for size in value.shape])

    with torch.autocast("cpu", enabled=False):
        result = function(*map(stand_in, args), **{name: stand_in(value) for name, value in kwargs.items()})
    return result.dtype
