"""Finds the uses that can share a readout, and the linear layers that it can replace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._patterns import refusals
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs
from thunder_lossfuse._patterns.heads import Head, as_head, with_added_bias
from thunder_lossfuse._patterns.readouts.gradients import Gradients, has_effects
from thunder_lossfuse._patterns.readouts.logits import Logits, Tracer
from thunder_lossfuse._patterns.readouts.uses import Use, as_use
from thunder_lossfuse._patterns.steps import Kind, is_detached, step_before, steps_before
from thunder_lossfuse._rules.cross_entropy import cross_entropy
from thunder_lossfuse._rules.operators import is_operator
from thunder_lossfuse._sites import Site, own_site
from thunder_lossfuse._tasks import Scaling

_MOST_READERS = 12  # each takes registers, and time to compile


@dataclass(eq=False)
class Group:
    uses: list[Use]
    operations: list[BoundSymbol]  # that it replaces
    # The root that may get a gradient comes first.
    roots: list[TensorProxy] = field(default_factory=list)
    heads: list[Head | None] = field(default_factory=list)
    views: list[tuple[str, Scaling] | None] = field(default_factory=list)  # a root's name, and a scaling of it
    trained: list[Logits] = field(default_factory=list)  # the sides through which a gradient flows
    notes: list[str] = field(default_factory=list)

    @property
    def sites(self) -> list[Site]:
        """Those of the uses come first."""
        bsyms = [*(use.bsym for use in self.uses), *self.operations]
        return list(dict.fromkeys(site for bsym in bsyms if is_operator(bsym.sym) and (site := own_site(bsym))))


def find_groups(bsyms: Sequence[BoundSymbol], inputs: Sequence[object]) -> list[Group]:
    """Starts with every use, and gives some up until no tensor that a readout does without is needed elsewhere."""
    flow, candidates = Dataflow(bsyms), list(bsyms)
    gradients = Gradients(bsyms, inputs)
    stops: set[str] = set()
    while True:
        tracer = Tracer(flow, stops)
        uses = [use for bsym in candidates if (use := as_use(bsym, tracer))]
        needed, read_elsewhere = _needed(bsyms, uses)
        uses = [use for use in uses if use.result.name in needed]
        if exposed := [tensor for use in uses for tensor in use.path if tensor.name in needed]:
            stops.update(tensor.name for tensor in exposed)
            _note_shared_softmaxes(exposed, flow)
            continue
        groups = [Group(each, _operations(each, flow)) for each in _sharing_roots(uses)]
        given_up = [group for group in groups if not _is_planned(group, flow, gradients, read_elsewhere)]
        if not given_up:
            return groups
        for group in given_up:
            for site in group.sites[:1]:
                site.notes += group.notes
            candidates = [bsym for bsym in candidates if all(bsym is not use.bsym for use in group.uses)]


def _needed(bsyms: Sequence[BoundSymbol], uses: list[Use]) -> tuple[set[str], set[str]]:
    """The names that are needed once the uses read their roots, and those of them that something else reads."""
    by_operation = {id(use.bsym): use for use in uses}
    needed: set[str] = set()
    read_elsewhere: set[str] = set()
    for bsym in reversed(bsyms):
        if not has_effects(bsym) and not any(each.name in needed for each in bsym.flat_proxy_outs):
            continue
        if use := by_operation.get(id(bsym)):
            needed.update(side.root.name for side in use.sides)
        operands = use.constants if use else () if bsym.sym is prims.shape else bsym.flat_proxy_args
        read_elsewhere.update(each.name for each in operands)
        needed.update(each.name for each in operands)
    return needed, read_elsewhere


def _note_shared_softmaxes(exposed: list[TensorProxy], flow: Dataflow) -> None:
    for step in filter(None, (step_before(tensor, flow) for tensor in exposed)):
        if step.kind in (Kind.SOFTMAX, Kind.LOG_SOFTMAX) and (site := own_site(step.bsym)):
            site.notes.append(refusals.of_shared_softmax(step))


def _sharing_roots(uses: list[Use]) -> Iterator[list[Use]]:
    components: dict[str, set[str]] = {}
    for use in uses:
        joined = set().union(*(components.get(side.root.name, {side.root.name}) for side in use.sides))
        components.update(dict.fromkeys(joined, joined))
    for names in {id(each): each for each in components.values()}.values():
        yield [use for use in uses if use.sides[0].root.name in names]


def _operations(uses: list[Use], flow: Dataflow) -> list[BoundSymbol]:
    makers = [flow.producer(tensor) for use in uses for tensor in use.path]
    return [*(use.bsym for use in uses), *filter(None, makers)]


def _is_planned(group: Group, flow: Dataflow, gradients: Gradients, read_elsewhere: set[str]) -> bool:
    """Fills in the group, and says whether a readout can take it and is worth having."""
    uses, first = group.uses, group.uses[0].bsym
    values = [value for use in uses for value in use.values]
    if all(value.statistic in ("argmax", "logit") for value in values):
        return False
    if len(uses) == 1 and first.sym is cross_entropy:  # it has kernels and chunks of its own
        return False

    reached = [side for use in uses if gradients.is_reached(use.result) for side in use.sides]
    group.trained = [side for side in reached if not side.is_frozen and gradients.is_trained(side.root)]
    roots = {side.root.name: side.root for side in (*group.trained, *(side for use in uses for side in use.sides))}
    found = {name: _head_of(root, flow, group, name in read_elsewhere) for name, root in roots.items()}
    order = list(roots) if group.trained else sorted(roots, key=lambda name: isinstance(found[name], str))
    group.roots = [roots[name] for name in order]
    heads = [head if isinstance(head := found[name], Head) else None for name in order]
    group.heads = [heads[0] and head for head in heads]
    for name in order:
        if isinstance(refusal := found[name], str):
            group.notes += refusals.notes(refusal, roots[name], flow)
    is_alone = len(uses) == 1 and is_operator(first.sym) and not uses[0].path
    if is_alone and group.heads[0] is None:
        return False

    sides = [*group.trained, *(side for use in uses for side in use.sides)]
    views = list(dict.fromkeys((side.root.name, side.scaling) for side in sides))
    own, others = ([view for view in views if (view[0] == order[0]) == is_own] for is_own in (True, False))
    group.views = [*own, None][:2] + [*others, None][:1]
    if reason := _why_separate(group, gradients, len(own) > 2 or len(others) > 1):
        group.notes = [refusals.WHOLE + reason]
    return reason is None


def _why_separate(group: Group, gradients: Gradients, has_more_views: bool) -> str | None:
    values = [(value, use) for use in group.uses for value in use.values]
    class_weights = [use.class_weights for value, use in values if value.statistic == "log_prob_sum"]
    if len({side.root.name for side in group.trained}) > 1:
        return "both sides of a divergence need a gradient. Detach the teacher"
    if has_more_views:
        return "they are read at more than two temperatures, or beside more than one teacher's logits"
    if len(values) > _MOST_READERS or len({getattr(each, "name", None) for each in class_weights}) > 1:
        return f"they have more than {_MOST_READERS} readers, or two smoothed losses with different class weights"
    if any(not side.has_rows_of(use.sides[0]) for use in group.uses for side in use.sides[1:]):
        return "their rows are cut or arranged otherwise than the teacher's. Do that to the hidden states"
    if any(use.class_weights is not None and gradients.is_trained(use.class_weights) for use in group.uses):
        return "the class weights need a gradient"
    return None


def _head_of(root: TensorProxy, flow: Dataflow, group: Group, is_read_elsewhere: bool) -> Head | str:
    """The linear layer that makes these logits, or why it stays separate."""
    producer = flow.producer(root)
    if is_read_elsewhere:
        return refusals.of_readers(root, flow, group.operations)
    if producer is None or not tensor_inputs(producer):
        return refusals.GIVEN
    head = as_head(producer) or with_added_bias(producer, flow)
    if head is None:
        steps = steps_before(root, flow)
        return refusals.of_step(steps[0]) if steps else refusals.of_operation(producer)
    product = head.product.output
    if product.name != root.name and not flow.has_one_reader(product):
        return refusals.of_readers(product, flow, [producer])
    if is_detached(product) and not is_detached(root):
        return refusals.DETACHED
    return refusals.of_head(head, root, flow) or head
