"""Finds the readers that can share a readout, and the linear layers that it can replace."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.tensors import are_static, sizes
from thunder_lossfuse._planner.packing import Column, Group, Request, pack
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.readers import (
    BOTH_TRAINED,
    EDITED_TEACHER,
    OF_LOGITS,
    OTHER_ROWS,
    RANK,
    TOP_K,
    TRAINED_CLASS_WEIGHTS,
    TRAINED_MIXTURE,
)
from thunder_lossfuse._recognition.records import SOFTMAXES, Known, Linear
from thunder_lossfuse._recognition.rows import RowSet
from thunder_lossfuse._recognition.values import Reader, Requester, RowValue, with_tangents
from thunder_lossfuse._thunder.operators import cross_entropy
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.traces.dataflow import Gradients, has_effects, tensor_outputs
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.registry import is_operator
from thunder_lossfuse._thunder.traces.sites import Site, own_site, site_of


@dataclass(eq=False)
class ReaderGroup(Requester):
    readers: list[Reader]
    operations: list[BoundSymbol]  # that it replaces, first the one of each reader
    # The student's logits come first, and only they may get a gradient.
    roots: list[Known] = field(default_factory=list)
    layers: list[Linear | None] = field(default_factory=list)
    requested: dict[Reader, list[Request]] = field(default_factory=dict)
    labels: dict[Reader, Column] = field(default_factory=dict)  # they get their values when the readout is traced
    columns: dict[Hashable, Column] = field(default_factory=dict)  # each holds a function that traces its values
    packed: Group = field(init=False)
    trained: list[Logits] = field(default_factory=list)  # those through which a gradient flows
    notes: list[str] = field(default_factory=list)
    unsuited: list[Reader] = field(default_factory=list)  # without which the others may still have a readout

    @property
    def sites(self) -> list[Site]:
        sites = (own_site(bsym) for bsym in self.operations if is_operator(bsym.sym))
        return list(dict.fromkeys(filter(None, sites)))

    def trains(self, logits: Logits) -> bool:
        return logits in self.trained

    def teacher_of(self, logits: Logits, value: RowValue) -> Known | None:
        return None if logits.root is self.roots[0] else logits.root

    def column(self, value: RowValue, key: Hashable, rows: RowSet, make: Callable[..., TensorProxy]) -> Column:
        return self.columns.setdefault(key, Column(rows, make))


def find_groups(bsyms: Sequence[BoundSymbol], inputs: Sequence[object], flow: Knowledge) -> list[ReaderGroup]:
    """Starts with every reader, and gives some up until no tensor that a readout skips is needed elsewhere."""
    gradients, candidates, whole, knowledge = Gradients(bsyms, inputs), list(bsyms), set[str](), flow
    while True:
        readers = {id(bsym): own for bsym in candidates if (own := _as_readers(bsym, knowledge, gradients))}
        needed, read_elsewhere = _needed(bsyms, readers)
        wanted = [reader for own in readers.values() for reader in own if reader.result.tensor.name in needed]
        if exposed := [known for reader in wanted for known in reader.skipped if known.tensor.name in needed]:
            for known in exposed:
                if known.step and known.step.kind in SOFTMAXES:
                    site_of(flow.producer(known.tensor)).notes.append(refusals.of_shared_softmax(known.step))
            whole.update(known.tensor.name for known in exposed)
            knowledge = Knowledge(bsyms, whole)
            continue
        groups = [ReaderGroup(sharing, _operations(sharing, flow)) for sharing in _sharing_roots(wanted)]
        given_up = [group for group in groups if not _is_planned(group, flow, gradients, read_elsewhere)]
        if not given_up:
            return groups
        for group in given_up:
            for site in [] if group.unsuited else group.sites[:1]:
                site.notes += group.notes
            left = {id(flow.producer(reader.result.tensor)) for reader in group.unsuited or group.readers}
            candidates = [bsym for bsym in candidates if id(bsym) not in left]


def _as_readers(bsym: BoundSymbol, flow: Knowledge, gradients: Gradients) -> list[Reader]:
    """Returns one for each result that is used, or none if any of those needs the operation."""
    results = [result for result in tensor_outputs(bsym) if flow.consumers(result) and flow.producer(result) is bsym]
    readers = [reader for result in results if (reader := flow.known(result).fact(Reader))]
    constants = [known.tensor for reader in readers for known in reader.constants]
    if len(readers) < len(results):
        return []
    if not all(type(own) is TensorProxy and (not own.ndim or own.device == results[0].device) for own in constants):
        return []
    return [
        with_tangents(reader, lambda factor: gradients.is_trained(factor.tensor))
        if gradients.is_reached(reader.result.tensor)
        else reader
        for reader in readers
    ]


def _needed(bsyms: Sequence[BoundSymbol], readers: dict[int, list[Reader]]) -> tuple[set[str], set[str]]:
    """Returns the names that are needed once the readers read their roots, and those that something else reads."""
    needed, read_elsewhere = set[str](), set[str]()
    for bsym in reversed(bsyms):
        if not has_effects(bsym) and not any(result.name in needed for result in bsym.flat_proxy_outs):
            continue
        operands = () if bsym.sym is prims.shape else bsym.flat_proxy_args
        if own := readers.get(id(bsym)):
            needed.update(logits.root.tensor.name for reader in own for logits in reader.logits)
            operands = [known.tensor for reader in own for known in reader.constants]
        read_elsewhere.update(operand.name for operand in operands)
        needed.update(operand.name for operand in operands)
    return needed, read_elsewhere


def _sharing_roots(readers: list[Reader]) -> Iterator[list[Reader]]:
    components: dict[Known, set[Known]] = {}
    for reader in readers:
        joined = set().union(*(components.get(logits.root, {logits.root}) for logits in reader.logits))
        components.update(dict.fromkeys(joined, joined))
    for roots in {id(component): component for component in components.values()}.values():
        yield [reader for reader in readers if reader.logits[0].root in roots]


def _operations(readers: list[Reader], flow: Knowledge) -> list[BoundSymbol]:
    made = [*(reader.result for reader in readers), *(known for reader in readers for known in reader.skipped)]
    return [flow.producer(known.tensor) for known in made]


def _is_planned(group: ReaderGroup, flow: Knowledge, gradients: Gradients, read_elsewhere: set[str]) -> bool:
    """Fills in the group, and says whether a readout can take it and is worth having."""
    readers, first = group.readers, group.operations[0]
    values = [value for reader in readers for value in reader.values]
    if not any(_is_worth_a_pass(value, flow) for value in values):
        return False
    is_lone_loss = len(readers) == 1 and first.sym is cross_entropy  # it has kernels and chunks of its own
    if is_lone_loss and not (values[0].p.row_scale or _is_joined(values[0].p.root)):
        return False
    reached = [logits for reader in readers if gradients.is_reached(reader.result.tensor) for logits in reader.logits]
    group.trained = [
        logits for logits in reached if not logits.is_detached and gradients.is_trained(logits.root.tensor)
    ]
    everything = [*group.trained, *(logits for reader in readers for logits in reader.logits)]

    def why_separate(root: Known) -> str | None:
        if root.tensor.name in read_elsewhere:
            return refusals.of_readers(root.tensor, flow, group.operations)
        return refusals.of_layer(root, flow)

    reasons = {root: why_separate(root) for root in dict.fromkeys(logits.root for logits in everything)}
    group.roots = list(reasons) if group.trained else sorted(reasons, key=lambda root: bool(reasons[root]))
    student = group.roots[0]
    group.layers = [None if reasons[student] or reasons[root] else root.linear for root in group.roots]
    if any(layer and not layer.may_teach for layer in group.layers[1:]):
        group.notes = [refusals.SEPARATE + EDITED_TEACHER]
        return False
    group.unsuited = [reader for reader in readers if not _suits(reader, has_head=group.layers[0] is not None)]
    # The layer behind a root that a reader makes, as `topk` does, may yet be fused with that reader.
    for root in (root for root in group.roots if reasons[root] and not root.fact(Reader)):
        group.notes += refusals.notes(reasons[root], root.tensor, flow)
    is_alone = len(readers) == 1 and is_operator(first.sym) and (is_lone_loss or not readers[0].skipped)
    if group.unsuited or (is_alone and group.layers[0] is None):
        return False

    dtype = reduce(torch.promote_types, (reader.dtype for reader in readers))
    group.labels = {reader: Column(reader.logits[0].rows) for reader in readers}
    group.requested = {reader: group.requests(reader, group.labels[reader], dtype) for reader in readers}
    group.packed, *others = pack([request for requests in group.requested.values() for request in requests])
    if reason := _why_whole(group, gradients, everything, others[0].reason if others else None):
        group.notes = [refusals.WHOLE + reason]
    return reason is None


def _is_worth_a_pass(value: RowValue, flow: Knowledge) -> bool:
    """Eager reads an argmax or a logit as quickly, unless that is all that keeps a vocabulary's logits whole."""
    root = value.p.root
    if value.name not in ("argmax", "logit"):
        return True
    if root.linear is None or (producer := flow.producer(root.tensor)) is None:
        return False
    has_others = refusals.HAS_DERIVED_HEADS in producer.tags
    return has_others or (_is_vocabulary(root) and bool(value.width or root.linear.derivation))


def _is_joined(root: Known) -> bool:
    return root.linear is not None and root.linear.is_joined


def _is_vocabulary(root: Known) -> bool:
    """Any other layer, such as the router of a mixture of experts, is not worth chunks without a loss."""
    return root.linear is not None and sizes(root.shape)[-1] > sizes(root.linear.hidden.shape)[-1]


def _suits(reader: Reader, has_head: bool) -> bool:
    if reader.name in (TOP_K, OF_LOGITS, RANK):
        return has_head and _is_vocabulary(reader.logits[0].root)
    return has_head or (are_static(*reader.logits[0].root.shape) and not any(value.width for value in reader.values))


def _why_whole(
    group: ReaderGroup, gradients: Gradients, everything: Sequence[Logits], misfit: str | None
) -> str | None:
    readers = group.readers
    if len({logits.root for logits in group.trained}) > 1:
        return BOTH_TRAINED
    if len({(logits.root, logits.classes) for logits in everything}) > len(group.roots):
        return "their readers cut the classes differently. Cut them once, first"
    if misfit:
        return misfit
    if any(not logits.has_rows_of(reader.logits[0]) for reader in readers for logits in reader.logits[1:]):
        return OTHER_ROWS
    if any(reader.class_weights and gradients.is_trained(reader.class_weights.tensor) for reader in readers):
        return TRAINED_CLASS_WEIGHTS
    if any(gradients.is_trained(known.tensor) for reader in readers for known in reader.mixture_weights):
        return TRAINED_MIXTURE
    return None
