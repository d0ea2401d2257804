"""Why a linear layer or a softmax stays separate from its loss, and what the user can do about it."""

from collections import deque
from collections.abc import Collection, Iterator

import thunder.torch as ltorch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._backends.choice import why_no_chunks
from thunder_lossfuse._core.tensors import is_empty, torch_dtype
from thunder_lossfuse._environment import earlier_executors, is_from_another_graph
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs, tensor_outputs
from thunder_lossfuse._patterns.heads import Head, as_head, is_one_value_a_class
from thunder_lossfuse._patterns.steps import VIEWS, Kind, Step, step_before
from thunder_lossfuse._sites import walk

SEPARATE = "linear stays separate: "
WHOLE = "its logits stay whole: "
GIVEN = "the logits are an input"
DETACHED = "the logits are detached, or made under no_grad. Compute the loss under the same no_grad"
CLASSES_MIXED = "a view mixes the classes with another dimension. Keep the layer's outputs as the classes"
_RETURNED = "the logits are returned. Return only the loss; for a Hugging Face model, use loss_only"
_ADDED = "another tensor, such as an adapter's output, is added to the logits. Merge it into the weight or the bias"
_OUTSIDE = "the logits are made outside this graph. To fuse a linear layer, compile it too and avoid a graph break"
_OBSTACLES = {
    Kind.RESHAPE: CLASSES_MIXED,
    Kind.SLICE: "a slice cuts the classes, or has a step or a symbolic bound. Slice the weight or the hidden states",
    Kind.SCALE: "the logits' scale is no ordinary constant. Scale the hidden states",
}


def notes(reason: str, logits: TensorProxy, flow: Dataflow) -> list[str]:
    """For `explain`: none if no linear layer comes before the logits."""
    if way_from_head(logits, flow) is not None:
        return [f"{SEPARATE}{reason}"]
    while (producer := flow.producer(logits)) and (earlier := _sources_of_logits(producer)):
        logits = earlier[0]
    return [_OUTSIDE] if is_from_another_graph(logits.name) else []


def of_shared_softmax(step: Step) -> str:
    return f"{step.kind.value} stays separate, as its result is also used elsewhere"


def of_step(step: Step) -> str:
    return _OBSTACLES.get(step.kind) or of_operation(step.bsym)


def of_operation(bsym: BoundSymbol) -> str:
    if bsym.sym is ltorch.add and len(tensor_inputs(bsym)) == 2:
        return _ADDED
    name = bsym.sym.name.removeprefix("lossfuse_")
    return f"{name} stands between it and the loss. Move that to the hidden states, the weight or the labels"


def of_readers(logits: TensorProxy, flow: Dataflow, ours: Collection[BoundSymbol]) -> str:
    found = [reader.sym for reader in readers_through_views(logits, flow) if all(reader is not each for each in ours)]
    if prims.python_return in found:
        return _RETURNED
    others = ", ".join(dict.fromkeys(each.name.removeprefix("lossfuse_") for each in found))
    return f"the logits have more than one reader ({others}). Read them only through statistics of their rows"


def of_head(head: Head, logits: TensorProxy, flow: Dataflow) -> str | None:
    """None if the layer itself can run in chunks."""
    product = head.product.output
    if reason := why_no_chunks(logits.device):
        return reason
    if any(type(tensor) is not TensorProxy or tensor.device != logits.device for tensor in head.tensors):
        return "an operand is a tensor subclass, or on another device"
    if not dtypes.is_float_dtype(product.dtype) or product.dtype.bytes < 2 or is_empty(head.weight.shape):
        return "its weight is empty, or not of fp16, bf16, fp32 or fp64"
    if head.bias is not None and not is_one_value_a_class(head.bias, product):
        return _ADDED
    if any(torch_dtype(each) is not torch_dtype(product) for each in (logits, head.bias) if each is not None):
        return "a bias of another dtype is added to its result. Give the bias to the layer"
    if claimant := next((each for each in earlier_executors() if each.can_execute(head.product)), None):
        return f"the executor '{claimant.name}' comes earlier in the list and takes it"
    return None


def readers_through_views(tensor: TensorProxy, flow: Dataflow) -> Iterator[BoundSymbol]:
    for reader in flow.readers(tensor):
        step = next((step_before(output, flow) for output in tensor_outputs(reader)), None)
        if step and step.kind in (*VIEWS, Kind.UPCAST, Kind.DOWNCAST):
            yield from readers_through_views(step.result, flow)
        else:
            yield reader


def way_from_head(tensor: TensorProxy, flow: Dataflow) -> list[BoundSymbol] | None:
    """The operations from the nearest linear layer to the tensor, unless another product comes between."""
    ways: deque[tuple[TensorProxy, list[BoundSymbol]]] = deque([(tensor, [])])
    seen = {tensor.name}
    while ways:
        tensor, later = ways.popleft()
        if (producer := flow.producer(tensor)) is None:
            continue
        if as_head(producer):
            return [producer, *later]
        earlier = _sources_of_logits(producer)
        ways.extend((each, [producer, *later]) for each in earlier if each.name not in seen)
        seen.update(each.name for each in earlier)
    return None


def _sources_of_logits(bsym: BoundSymbol) -> list[TensorProxy]:
    """A product mixes its operands' last dimension away, so what comes before it holds no classes."""
    if bsym.sym is prims.unpack_trivial or any(prims.OpTags.MATMUL_OP in (each.sym.tags or ()) for each in walk(bsym)):
        return []
    return [each for each in tensor_inputs(bsym) if dtypes.is_float_dtype(each.dtype)]
