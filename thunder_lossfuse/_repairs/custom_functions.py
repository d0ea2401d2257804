"""Removes the writes in place from the forward or the backward of a custom autograd function."""

from thunder.core import prims
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.trace import TraceCtx, get_tracectx
from thunder.core.transform_common import dce_bsyms

from thunder_lossfuse._patterns.dataflow import tensor_outputs
from thunder_lossfuse._patterns.edits import recorded
from thunder_lossfuse._repairs.memory import Memory, UnsupportedWriteError, raise_if_unknown
from thunder_lossfuse._repairs.views import Views
from thunder_lossfuse._repairs.writes import target_of, with_writes_opened, without_write


def remove_writes(function: TraceCtx, is_backward: bool) -> None:
    """Each tensor's name then stands for its last value, since the context saves tensors by their names."""
    *opened, last = with_writes_opened(function.bound_symbols)
    if all(target_of(bsym) is None for bsym in opened):
        return
    outer, memory = get_tracectx(), Memory(Views())
    made = {each.name: each for bsym in opened for each in tensor_outputs(bsym)}
    # Nothing reads a backward's upstream gradients or saved tensors after it.
    own = {*made, *(each.name for each in function.args if is_backward and isinstance(each, TensorProxy))}
    body = []
    for bsym in opened:
        if (target := target_of(bsym)) is not None and memory.views.root(memory.tensor(target)).name not in own:
            raise UnsupportedWriteError(bsym, "a custom autograd function changes a tensor from outside it")
        body += without_write(bsym, memory, outer)

    with recorded(outer) as added:
        given = [each for each in last.flat_proxy_args if isinstance(each, TensorProxy) and each.name not in made]
        results = {variableify(each): value for each in given if (value := memory.read(each)).name != each.name}
        changed = [(each, value) for each in made.values() if (value := memory.read(each)).name != each.name]
        earlier = {variableify(tensor): TensorProxy(like=tensor, tags=tensor.tags) for tensor, _ in changed}
    body = [bsym.from_bsym_swap_proxies(earlier) for bsym in (*body, *added)]
    body += [prims.shallow_copy.bind(earlier.get(variableify(value), value), output=each) for each, value in changed]
    last = last.from_bsym_swap_proxies(results)
    raise_if_unknown(dce_bsyms(body, last.args))
    function.bound_symbols = [*body, last]
