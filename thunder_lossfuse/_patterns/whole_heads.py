"""Gives a reason for each linear layer before a softmax or a loss that no rewrite has fused or explained."""

from collections.abc import Sequence

import thunder.torch as ltorch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._patterns import refusals
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs
from thunder_lossfuse._patterns.heads import as_head, with_added_bias
from thunder_lossfuse._patterns.steps import Kind, steps_before
from thunder_lossfuse._rules import cross_entropy, kl_div, softmax
from thunder_lossfuse._rules.operators import is_operator
from thunder_lossfuse._rules.projection import linear_cross_entropy
from thunder_lossfuse._rules.readout import linear_readout
from thunder_lossfuse._sites import own_site

_WITH_WHOLE_TARGETS = (cross_entropy.soft_cross_entropy, kl_div.kl_div)
_OTHER_FORM = "it is fused only for static sizes, with the classes last, and with no class weights for soft targets"


def note_whole_heads(bsyms: Sequence[BoundSymbol]) -> None:
    flow = Dataflow(bsyms)
    for bsym in bsyms:
        if bsym.sym is ltorch.checkpoint:
            note_whole_heads(bsym.subsymbols)
        site = own_site(bsym) if is_operator(bsym.sym) else None
        if site is None or bsym.sym in (linear_cross_entropy, linear_readout):
            continue
        if any(note.startswith((refusals.SEPARATE, refusals.WHOLE)) for note in site.notes):
            continue
        for operand in tensor_inputs(bsym)[: 2 if bsym.sym in _WITH_WHOLE_TARGETS else 1]:
            way = refusals.way_from_head(operand, flow)
            site.notes += refusals.notes(_reason(way, bsym, flow) if way else refusals.GIVEN, operand, flow)


def _reason(way: list[BoundSymbol], operator: BoundSymbol, flow: Dataflow) -> str:
    """The first obstacle after the layer, which `way` starts with."""
    layer, *between = way
    for bsym in between:
        is_bias = with_added_bias(bsym, flow) is not None
        if not is_bias and not (isinstance(bsym.output, TensorProxy) and steps_before(bsym.output, flow)):
            return refusals.of_operation(bsym)
    head = as_head(layer)
    assert head is not None
    if reason := refusals.of_head(head, layer.output, flow):
        return reason
    if reason := _read_whole(operator, flow):
        return reason
    shared = next((bsym.output for bsym in way if not flow.has_one_reader(bsym.output)), None)
    if shared is not None:
        return refusals.of_readers(shared, flow, [*way, operator])
    steps = [step for bsym in between for step in steps_before(bsym.output, flow)]
    obstacle = next((step for step in steps if step.kind is Kind.DOWNCAST), None)
    return refusals.of_step(obstacle) if obstacle else _OTHER_FORM


def _read_whole(operator: BoundSymbol, flow: Dataflow) -> str | None:
    """If the operator's result or target has a value for each class."""
    name, options = operator.sym.name.removeprefix("lossfuse_"), operator.args[-1]
    is_unreduced = operator.sym is kl_div.kl_div and options.reduction == "none"
    if operator.sym in (softmax.softmax, softmax.log_softmax) or is_unreduced:
        readers = [each.sym for each in refusals.readers_through_views(operator.output, flow)]
        names = ("the caller" if each is prims.python_return else each.name for each in readers)
        listed = ", ".join(dict.fromkeys(each.removeprefix("lossfuse_") for each in names))
        return f"the result of {name} is read whole, by {listed}. Read it only through statistics of its rows"
    if operator.sym in _WITH_WHOLE_TARGETS:
        return f"an operand of {name} is no plain softmax of logits. Give the teacher's logits or hidden states"
    return None
