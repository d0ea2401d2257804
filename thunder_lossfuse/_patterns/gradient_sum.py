"""Moves a loss's backward next to the addition of its gradient to another, so that one kernel does both.

Thunder emits the loss's backward first. If the logits' other consumer is a matmul, say, that matmul's backward
then separates the loss from the addition, which costs another pass over N×V data.
"""

from collections import defaultdict
from collections.abc import Sequence

from thunder.core import prims
from thunder.core.symbol import BoundSymbol, BoundSymbolTag

from thunder_lossfuse._patterns.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._sites import own_site, walk


def sink_to_gradient_sums(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Reorders a joint forward and backward trace."""
    readers = defaultdict(set)
    for position, bsym in enumerate(bsyms):
        for value in bsym.flat_proxy_args:
            readers[value.name].add(position)
    backward_of = defaultdict(list)
    for position, bsym in enumerate(bsyms):
        site = own_site(bsym)
        if site and not site.fallback and BoundSymbolTag.BACKWARD in bsym.tags and bsym.sym is not prims.get_grad:
            backward_of[site].append(position)

    def readers_of(position: int) -> set[int]:
        return set().union(*(readers[value.name] for value in bsyms[position].flat_proxy_outs))

    def outside_readers(group: list[int]) -> set[int]:
        return set().union(*map(readers_of, group)).difference(group)

    destination: dict[int, int] = {}
    for group in backward_of.values():
        while len(following := outside_readers(group)) == 1 and _is_link(bsyms[min(following)]):
            group.append(min(following))
        first = min(following, default=0)
        if first < max(group) or not _is_addition(bsyms[first]) or destination.keys() & {*group, first}:
            continue
        destination.update(dict.fromkeys(group, first))

    order = sorted(range(len(bsyms)), key=lambda position: (destination.get(position, position), position))
    return [bsyms[position] for position in order]


def _is_link(bsym: BoundSymbol) -> bool:
    """Whether it may be the backward of a cast, view, slice or scaling between the logits and the loss."""
    return own_site(bsym) is None and len(tensor_inputs(bsym)) == 1 and len(tensor_outputs(bsym)) == 1


def _is_addition(bsym: BoundSymbol) -> bool:
    return any(inner.sym is prims.add for inner in walk(bsym)) and own_site(bsym) is None
