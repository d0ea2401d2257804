"""Replaces each group of readers with one readout, and arithmetic on its values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace

from thunder_lossfuse._core.query import Head, Readout
from thunder_lossfuse._core.tensors import cast, detached, reshape, sliced
from thunder_lossfuse._planner.packing import Column, Lane, lanes
from thunder_lossfuse._recognition.layers import heads_of, layer_names
from thunder_lossfuse._recognition.records import SOFTMAXES, Derivation
from thunder_lossfuse._recognition.rows import backwards
from thunder_lossfuse._recognition.values import BoundReader, Reader
from thunder_lossfuse._thunder.operators import linear_readout, readout
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.passes.absorb import fused_steps
from thunder_lossfuse._thunder.passes.readouts.groups import ReaderGroup, find_groups
from thunder_lossfuse._thunder.traces.edits import in_order, in_place_of, recorded, without_repeats
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.primitives import ASSEMBLE, Places, filled
from thunder_lossfuse._thunder.traces.registry import head_options, is_operator
from thunder_lossfuse._thunder.traces.sites import Site

_OUT_OF_ORDER = refusals.WHOLE + "one reader needs another's result, or a random operation stands between them"


def with_readouts(trace: TraceCtx) -> list[BoundSymbol] | None:
    """Returns None if nothing is merged. The operations that made the logits are left for dead-code elimination."""
    bsyms, flow = trace.bound_symbols, Knowledge(trace.bound_symbols)
    for group in find_groups(bsyms, trace.args, flow):
        site = next(iter(group.sites), None) or Site(group.readers[0].name, "unknown")
        replacements = _Merger(group, site).trace(from_trace(trace))
        ordered = in_order([new for bsym in bsyms for new in replacements.get(id(bsym), [bsym])], bsyms)
        if ordered is None:
            site.notes.append(_OUT_OF_ORDER)
        else:
            bsyms = ordered
            site.fused, site.notes = _names(group, site, flow), group.notes
    return None if bsyms is trace.bound_symbols else without_repeats(bsyms, trace.bound_symbols)


def _names(group: ReaderGroup, site: Site, flow: Knowledge) -> list[str]:
    layers = layer_names(*group.layers)
    skipped = [known for reader in group.readers for logits in reader.logits for known in logits.skipped]
    steps = fused_steps([known for known in skipped if not known.before(*SOFTMAXES)], flow)
    inner = [name for site in group.sites for name in site.fused]
    others = [*(own.loss for own in group.sites if own is not site), *(reader.name for reader in group.readers)]
    return [name for name in dict.fromkeys([*layers, *steps, *inner, *others]) if name != site.loss]


class _Merger:
    def __init__(self, group: ReaderGroup, site: Site) -> None:
        self._group, self._site, self._rows = group, site, group.roots[0].shape[:-1]
        self._bound: dict[Reader, BoundReader] = {}

    def trace(self, scratch: TraceCtx) -> dict[int, list[BoundSymbol]]:
        """Returns what replaces each reader, by the identity of its operation. The readout goes with the last."""
        pairs = list(zip(self._group.readers, self._group.operations, strict=False))
        replacements: dict[int, list[BoundSymbol]] = {id(bsym): [] for _, bsym in pairs}
        for reader, bsym in pairs:
            with recorded(scratch, in_prims=True) as traced:
                self._bound[reader] = reader.bind()
                self._group.labels[reader].values = self._bound[reader].label
            replacements[id(bsym)] += traced
        with recorded(scratch, like=bsym.from_bsym(tags=set()), in_prims=True) as merged:
            values = self._readout()
        for own in merged:
            own.tags.update([self._site] if is_operator(own.sym) else [])
        replacements[id(bsym)] += merged
        for reader, bsym in pairs:
            with recorded(scratch, in_prims=True) as traced:
                places = map(self._group.packed.places.__getitem__, self._group.requested[reader])
                result = self._finish(reader, [values[place] for place in places])
            replacements[id(bsym)] += in_place_of(bsym, traced, [(result, reader.result.tensor)])
        return replacements

    def _readout(self) -> Sequence[TensorProxy]:
        group, packed = self._group, self._group.packed
        classes = {logits.root: logits.classes for reader in group.readers for logits in reader.logits}
        students, *teachers = (
            heads_of(layer, classes[root]) if layer else [_cut(root.tensor, classes[root])]
            for layer, root in zip(group.layers, group.roots, strict=True)
        )
        like, teacher = students[0].hidden if group.layers[0] else students[0], teachers[0][0] if teachers else None
        if isinstance(teacher, Head):
            teacher = teacher.map_rows(self._in_students_rows)
        elif teacher is not None:
            teacher = self._in_students_rows(teacher)
        for column in group.columns.values():
            column.values = detached(column.values(like))
        query = packed.query
        if group.layers[0]:
            query = replace(
                query,
                operand_dtype=group.roots[0].dtype,
                teacher_dtype=group.roots[1].dtype if any(group.layers[1:]) else None,
                widens_logits=any(
                    [*(site.widens_logits for site in group.sites), *(own and own.edits for own in group.layers)]
                ),
                **head_options(group.sites),
            )
        labels = tuple(self._in_all_rows(lane, filler=0) for lane in packed.labels)
        constants = tuple(self._in_all_rows(lane, filler=1) for lane in packed.constants)
        vectors = labels, (), constants, self._valid(like), packed.class_weights and packed.class_weights.tensor
        if layer := group.layers[0]:
            return _of_heads(Readout(query, None, teacher, *vectors), students, layer.derivation)
        return readout(*students, teacher, *vectors, query)

    def _in_students_rows(self, matrix: TensorProxy) -> TensorProxy:
        return reshape(matrix, (*self._rows, matrix.shape[-1]))

    def _valid(self, like: TensorProxy) -> TensorProxy | None:
        """Returns the rows that some reader does not ignore."""
        readers = {Column(reader.logits[0].rows, bound.valid): reader for reader, bound in self._bound.items()}
        found, masks = lanes(readers), []
        for lane in (lane for lane in found if all(column.values is None for column in lane)):
            # A lone slice may have all rows only at today's symbolic sizes.
            if lane[0].rows.are_all or (lane[1:] and sum(column.rows.count for column in lane) == lane[0].rows.total):
                return None
        for lane in found:
            if lane[0].rows.are_all:
                masks.append(self._in_all_rows(lane, filler=0))
                continue
            for column in lane:
                ones = partial(filled, readers[column].logits[0].operand.shape[:-1], 1, like, torch.int64)
                column.values = ones() if column.values is None else cast(column.values, torch.int64)
            masks.append(self._in_all_rows(lane, filler=0) != 0)
        return reduce(prims.bitwise_or, masks)

    def _in_all_rows(self, lane: Lane, filler: int) -> TensorProxy:
        rows, values = lane[0].rows, lane[0].values
        in_root = backwards(rows.maps, values, filler)
        more = in_root.shape[len(rows.shape) :]
        if len(lane) == 1:
            return reshape(in_root, (*self._rows, *more))
        places = Places(torch.cat([column.rows.numbers() for column in lane]))
        return ASSEMBLE(places, tuple(self._rows), tuple(more), filler, *(column.values for column in lane))

    def _finish(self, reader: Reader, values: list[TensorProxy]) -> TensorProxy:
        logits, count = reader.logits[0], len(self._rows)
        own_rows = [
            logits.to_operand_rows(reshape(value, (*logits.root.shape[:-1], *value.shape[count:]))) for value in values
        ]
        own_rows = [value.of_operand(own) for value, own in zip(reader.values, own_rows, strict=True)]
        result = reshape(cast(self._bound[reader].finish(*own_rows), reader.result.dtype), reader.result.shape)
        # Eager's result is contiguous, and a later `view` may rely on that. It is also an operation to rename.
        return ltorch.contiguous(result) if logits.row_maps and result.ndim else prims.shallow_copy(result)


def _of_heads(whole: Readout, heads: Sequence[Head], derivation: Derivation | None) -> Sequence[TensorProxy]:
    """Joined heads each take their own rows."""
    edits, dim = (derivation.edits, derivation.dim) if derivation else ((None,), 0)
    found, start = [], 0
    for head, own_edits in zip(heads, edits, strict=True):
        part = whole
        if heads[1:]:
            rows = partial(
                clang.slice_in_dim, start_index=start, limit_index=(start := start + head.shape[dim]), dim=dim
            )
            teacher = whole.teacher.map_rows(rows) if isinstance(whole.teacher, Head) else whole.teacher
            part = whole.map_vectors(rows, teacher=rows(teacher) if isinstance(teacher, TensorProxy) else teacher)
        query = replace(part.query, edits=own_edits, widens_logits=bool(part.query.widens_logits or own_edits))
        teacher = tuple(part.teacher) if isinstance(part.teacher, Head) else part.teacher
        found.append(linear_readout(tuple(head), teacher, *part[3:], query)[:-1])
    return [prims.cat(list(values), dim) for values in zip(*found, strict=True)] if heads[1:] else found[0]


def _cut(logits: TensorProxy, classes: tuple[int, int] | None) -> TensorProxy:
    *rows, _ = logits.shape
    return logits if classes is None else sliced(logits, ((*[0] * len(rows), classes[0]), (*rows, classes[1])))
