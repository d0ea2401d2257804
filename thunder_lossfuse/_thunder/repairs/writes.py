"""Turns a trace's writes in place into operations that return new tensors.

Thunder really overwrites the tensor, even if its backward pass needs the old values, and it passes no gradient through
a write to a view. Without writes, the passes also fuse `logits /= t` as they do `logits / t`.
"""

import inspect
from collections.abc import Iterator, Sequence

import thunder.torch as ltorch
from thunder import clang
from thunder.core import prims
from thunder.core.proxies import ProxyTag, TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_lossfuse._core.tensors import is_detached
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.passes.checkpoints import opened
from thunder_lossfuse._thunder.repairs.memory import Memory
from thunder_lossfuse._thunder.traces.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.edits import recorded
from thunder_lossfuse._thunder.traces.sites import walk

_WITH_RUNNING_STATISTICS = (ltorch.batch_norm, ltorch.instance_norm)  # autograd does not see their writes


def _writes(bsym: BoundSymbol) -> bool:
    return any(each.sym is prims.copy_ or _flagged_arguments(each) for each in walk(bsym))


def target_of(bsym: BoundSymbol) -> TensorProxy | None:
    """Returns the tensor that an opened operation writes to, if any."""
    if bsym.sym is prims.copy_:
        return bsym.args[1]
    return tensor_inputs(bsym)[0] if bsym.sym is ltorch.copy_ or _flagged_arguments(bsym) else None


def _flagged_arguments(bsym: BoundSymbol) -> inspect.BoundArguments | None:
    """Binds the arguments of a call with `inplace=True` that Thunder runs without knowing that it writes."""
    if not any(each is True for each in bsym.flat_args) or any(each.sym is prims.copy_ for each in walk(bsym)):
        return None
    is_unknown = prims.OpTags.AUTO_REGISTERED in (bsym.sym.tags or ())
    function = internals.torch_function_of(bsym.sym) if is_unknown else bsym.sym.meta
    if not inspect.isfunction(function) or "inplace" not in (signature := inspect.signature(function)).parameters:
        return None
    bound = signature.bind(*bsym.args, **bsym.kwargs)
    return bound if bound.arguments.get("inplace") else None


def with_writes_opened(bsyms: Sequence[BoundSymbol], with_gradient: bool = True) -> Iterator[BoundSymbol]:
    """Replaces each operation that holds a write with its parts, so that each write stands alone."""
    for bsym in bsyms:
        if bsym.sym is prims.copy_ and not with_gradient:
            yield bsym.from_bsym(kwargs={"grad_enabled": False})
        elif bsym.sym.is_prim or bsym.sym is ltorch.copy_ or _flagged_arguments(bsym) or not _writes(bsym):
            yield bsym
        else:
            is_recomputed = any(ProxyTag.RECOMPUTE_IN_BACKWARD in each.tags for each in tensor_outputs(bsym))
            inner = opened(bsym) if is_recomputed or bsym.sym is ltorch.checkpoint else bsym.subsymbols
            yield from with_writes_opened(inner, with_gradient and bsym.sym not in _WITH_RUNNING_STATISTICS)


def without_write(bsym: BoundSymbol, memory: Memory, trace: TraceCtx) -> list[BoundSymbol]:
    """Returns what stands for one of the opened operations."""
    with recorded(trace, like=bsym) as added:
        operands = tensor_inputs(bsym)
        values = {variableify(each): value for each in operands if (value := memory.read(each)).name != each.name}
        call = bsym.from_bsym_swap_proxies(values, skip_output=True)
        if (target := target_of(bsym)) is None:
            memory.add(bsym)
        else:
            modes = [each.kwargs["grad_enabled"] for each in walk(bsym) if each.sym is prims.copy_]
            memory.write(target, _written_value(call, target), all(modes) and not is_detached(bsym.output), bsym)
            memory.identify(bsym.output, target)
    return [*added, call] if target is None else added


def _written_value(write: BoundSymbol, target: TensorProxy) -> TensorProxy:
    if bound := _flagged_arguments(write):
        bound.arguments["inplace"] = False
        return write.sym(*bound.args, **bound.kwargs)
    if write.sym is ltorch.copy_:  # its source is another tensor of the program, with memory of its own
        return prims.clone(clang.expand(ltorch.to(write.args[1], target.device, target.dtype), target.shape))
    if (value := write.args[0]).ndim != target.ndim:  # Thunder checks no shape against a scalar on the CPU
        raise RuntimeError(f"output with shape {[*target.shape]} doesn't match the broadcast shape {[*value.shape]}")
    return value
