"""Finds the readers that can share a readout, and the linear layers that it can replace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.tasks import MOST_STATISTICS, Scaling
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.readers import BOTH_TRAINED, OTHER_ROWS, TRAINED_CLASS_WEIGHTS
from thunder_lossfuse._recognition.records import SOFTMAXES, Known, Linear, Reader
from thunder_lossfuse._thunder.operators.losses import cross_entropy
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.traces.dataflow import tensor_outputs
from thunder_lossfuse._thunder.traces.gradient_flow import Gradients, has_effects
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.registry import is_operator
from thunder_lossfuse._thunder.traces.sites import Site, own_site, site_of


@dataclass(eq=False)
class Group:
    readers: list[Reader]
    operations: list[BoundSymbol]  # that it replaces, first the one of each reader
    # The student's logits come first, and only they may get a gradient.
    roots: list[Known] = field(default_factory=list)
    layers: list[Linear | None] = field(default_factory=list)
    distributions: list[tuple[Known, Scaling] | None] = field(default_factory=list)  # in the order of a `Readout`
    trained: list[Logits] = field(default_factory=list)  # those through which a gradient flows
    notes: list[str] = field(default_factory=list)

    @property
    def sites(self) -> list[Site]:
        sites = (own_site(bsym) for bsym in self.operations if is_operator(bsym.sym))
        return list(dict.fromkeys(filter(None, sites)))


def find_groups(bsyms: Sequence[BoundSymbol], inputs: Sequence[object], flow: Knowledge) -> list[Group]:
    """Starts with every reader, and gives some up until no tensor that a readout skips is needed elsewhere."""
    gradients, candidates, whole, knowledge = Gradients(bsyms, inputs), list(bsyms), set[str](), flow
    while True:
        readers = {id(bsym): reader for bsym in candidates if (reader := _as_reader(bsym, knowledge))}
        needed, read_elsewhere = _needed(bsyms, readers)
        wanted = [reader for reader in readers.values() if reader.result.tensor.name in needed]
        if exposed := [each for reader in wanted for each in reader.skipped if each.tensor.name in needed]:
            for known in exposed:
                if known.step and known.step.kind in SOFTMAXES:
                    site_of(flow.producer(known.tensor)).notes.append(refusals.of_shared_softmax(known.step))
            whole.update(each.tensor.name for each in exposed)
            knowledge = Knowledge(bsyms, whole)
            continue
        groups = [Group(each, _operations(each, flow)) for each in _sharing_roots(wanted)]
        given_up = [group for group in groups if not _is_planned(group, flow, gradients, read_elsewhere)]
        if not given_up:
            return groups
        for group in given_up:
            for site in group.sites[:1]:
                site.notes += group.notes
            own = {*map(id, group.operations[: len(group.readers)])}
            candidates = [bsym for bsym in candidates if id(bsym) not in own]


def _as_reader(bsym: BoundSymbol, flow: Knowledge) -> Reader | None:
    results = tensor_outputs(bsym)
    reader = flow.known(results[-1]).reader if results and not any(map(flow.consumers, results[:-1])) else None
    if reader is None or flow.producer(results[-1]) is not bsym:
        return None
    constants, device = [each.tensor for each in reader.constants], results[-1].device
    are_plain = all(type(each) is TensorProxy and (not each.ndim or each.device == device) for each in constants)
    return reader if are_plain else None


def _needed(bsyms: Sequence[BoundSymbol], readers: dict[int, Reader]) -> tuple[set[str], set[str]]:
    """Returns the names that are needed once the readers read their roots, and those that something else reads."""
    needed, read_elsewhere = set[str](), set[str]()
    for bsym in reversed(bsyms):
        if not has_effects(bsym) and not any(each.name in needed for each in bsym.flat_proxy_outs):
            continue
        operands = () if bsym.sym is prims.shape else bsym.flat_proxy_args
        if reader := readers.get(id(bsym)):
            needed.update(each.root.tensor.name for each in reader.logits)
            operands = [each.tensor for each in reader.constants]
        read_elsewhere.update(each.name for each in operands)
        needed.update(each.name for each in operands)
    return needed, read_elsewhere


def _sharing_roots(readers: list[Reader]) -> Iterator[list[Reader]]:
    components: dict[Known, set[Known]] = {}
    for reader in readers:
        joined = set().union(*(components.get(each.root, {each.root}) for each in reader.logits))
        components.update(dict.fromkeys(joined, joined))
    for roots in {id(each): each for each in components.values()}.values():
        yield [reader for reader in readers if reader.logits[0].root in roots]


def _operations(readers: list[Reader], flow: Knowledge) -> list[BoundSymbol]:
    made = [*(reader.result for reader in readers), *(each for reader in readers for each in reader.skipped)]
    return [flow.producer(each.tensor) for each in made]


def _is_planned(group: Group, flow: Knowledge, gradients: Gradients, read_elsewhere: set[str]) -> bool:
    """Fills in the group, and says whether a readout can take it and is worth having."""
    readers, first = group.readers, group.operations[0]
    if all(value.name in ("argmax", "logit") for reader in readers for value in reader.values):
        return False
    if len(readers) == 1 and first.sym is cross_entropy:  # it has kernels and chunks of its own
        return False
    reached = [each for reader in readers if gradients.is_reached(reader.result.tensor) for each in reader.logits]
    group.trained = [each for each in reached if not each.is_detached and gradients.is_trained(each.root.tensor)]
    everything = [*group.trained, *(each for reader in readers for each in reader.logits)]

    def why_separate(root: Known) -> str | None:
        if root.tensor.name in read_elsewhere:
            return refusals.of_readers(root.tensor, flow, group.operations)
        return refusals.of_layer(root, flow)

    reasons = {root: why_separate(root) for root in dict.fromkeys(each.root for each in everything)}
    group.roots = list(reasons) if group.trained else sorted(reasons, key=lambda root: bool(reasons[root]))
    student = group.roots[0]
    group.layers = [None if reasons[student] or reasons[root] else root.linear for root in group.roots]
    for root in filter(reasons.get, group.roots):
        group.notes += refusals.notes(reasons[root], root.tensor, flow)
    if len(readers) == 1 and is_operator(first.sym) and not readers[0].skipped and group.layers[0] is None:
        return False

    distributions = list(dict.fromkeys((each.root, each.scaling) for each in everything))
    own, teachers = ([each for each in distributions if (each[0] is student) == is_own] for is_own in (True, False))
    group.distributions = [*own, None][:2] + [*teachers, None][:1]
    if reason := _why_whole(group, gradients, len(own) > 2 or len(teachers) > 1):
        group.notes = [refusals.WHOLE + reason]
    return reason is None


def _why_whole(group: Group, gradients: Gradients, has_more_distributions: bool) -> str | None:
    values = [(value, reader) for reader in group.readers for value in reader.values]
    class_weights = {reader.class_weights for value, reader in values if value.name == "log_prob_sum"}
    if len({each.root for each in group.trained}) > 1:
        return BOTH_TRAINED
    if has_more_distributions:
        return "they are read at more than two temperatures, or beside more than one teacher's logits"
    if len(values) > MOST_STATISTICS or len(class_weights) > 1:
        return f"they have more than {MOST_STATISTICS} readers, or two smoothed losses with different class weights"
    if any(not each.has_rows_of(reader.logits[0]) for reader in group.readers for each in reader.logits[1:]):
        return OTHER_ROWS
    if any(reader.class_weights and gradients.is_trained(reader.class_weights.tensor) for reader in group.readers):
        return TRAINED_CLASS_WEIGHTS
    return None
