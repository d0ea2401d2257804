"""Replaces each group of readers with one readout, and arithmetic on its values."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace

from thunder_lossfuse._core.options import ReadoutOptions
from thunder_lossfuse._core.tasks import UNSCALED
from thunder_lossfuse._core.tensors import are_static, cast, detached, reshape, sizes, sliced
from thunder_lossfuse._recognition.layers import layer_names, operands_of
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import SOFTMAXES, Reader, Request
from thunder_lossfuse._recognition.rows import RowMap, backwards, in_lanes
from thunder_lossfuse._thunder.operators.readout import linear_readout, readout
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.passes.absorb import fused_steps
from thunder_lossfuse._thunder.passes.readouts.groups import Group, find_groups
from thunder_lossfuse._thunder.traces.edits import in_order, in_place_of, recorded, without_repeats
from thunder_lossfuse._thunder.traces.environment import requested_budget
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.primitives import ASSEMBLE, Places, filled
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


def _names(group: Group, site: Site, flow: Knowledge) -> list[str]:
    layers = layer_names(*group.layers)
    skipped = [each for reader in group.readers for logits in reader.logits for each in logits.skipped]
    steps = fused_steps([each for each in skipped if not each.before(*SOFTMAXES)], flow)
    inner = [name for each in group.sites for name in each.fused]
    others = [*(each.loss for each in group.sites if each is not site), *(reader.name for reader in group.readers)]
    return [name for name in dict.fromkeys([*layers, *steps, *inner, *others]) if name != site.loss]


class _Merger:
    def __init__(self, group: Group, site: Site) -> None:
        self._group, self._site, self._rows = group, site, group.roots[0].shape[:-1]
        self._dtype = reduce(torch.promote_types, (reader.dtype for reader in group.readers))
        self._requests: dict[Reader, Request] = {}

    def trace(self, scratch: TraceCtx) -> dict[int, list[BoundSymbol]]:
        """Returns what replaces each reader, by the identity of its operation. The readout goes with the last."""
        pairs = list(zip(self._group.readers, self._group.operations, strict=False))
        replacements: dict[int, list[BoundSymbol]] = {id(bsym): [] for _, bsym in pairs}
        for reader, bsym in pairs:
            with recorded(scratch, in_prims=True) as traced:
                self._requests[reader] = reader.request()
            replacements[id(bsym)] += traced
        with recorded(scratch, like=bsym.from_bsym(tags=set()), in_prims=True) as merged:
            values = self._readout()
        merged[-1].tags.add(self._site)
        replacements[id(bsym)] += merged
        for reader, bsym in pairs:
            with recorded(scratch, in_prims=True) as traced:
                result = self._finish(reader, [values[place] for place in self._group.layout.value_places[reader]])
            replacements[id(bsym)] += in_place_of(bsym, traced, [(result, reader.result.tensor)])
        return replacements

    def _readout(self) -> Sequence[TensorProxy]:
        group, layout = self._group, self._group.layout
        scalings = [each[0].scaling if each else None for each in layout.distributions]
        classes = {each[0].root: each[0].classes for each in layout.distributions if each}
        pairs = list(zip(group.layers, group.roots, strict=True))
        operands: list[Any] = [
            operands_of(layer, classes[root]) if layer else [_cut(root.tensor, classes[root])] for layer, root in pairs
        ]
        teacher = tuple(
            reshape(each, (*self._rows, each.shape[-1])) if place in (0, 3) and each is not None else each
            for its_operands in operands[1:]
            for place, each in enumerate(its_operands)
        )
        labels = tuple(
            self._in_all_rows([(self._requests[each].label, each.logits[0], each.logits[0].row_maps) for each in lane])
            for lane in layout.labels
        )
        like = operands[0][0]
        constants, row_scales = self._constants(like)
        operand_dtypes = [root.dtype if layer else None for layer, root in pairs]
        options = ReadoutOptions(
            tuple(layout.statistics),
            self._dtype,
            scalings[0] or UNSCALED,
            scalings[1],
            scalings[2] or UNSCALED,
            (operand_dtypes[0], [*operand_dtypes, None][1]),
            next((site.memory_budget for site in group.sites if site.memory_budget), requested_budget()),
            row_scales,
            any(site.widens_logits for site in group.sites),
        )
        smoothed = (reader for reader in group.readers if any(value.name == "log_prob_sum" for value in reader.values))
        class_weights = next((reader.class_weights and reader.class_weights.tensor for reader in smoothed), None)
        operator = linear_readout if group.layers[0] else readout
        return operator(*operands[0], teacher, constants, labels, (), self._valid(like), class_weights, options)

    def _constants(self, like: TensorProxy) -> tuple[tuple[TensorProxy, ...], tuple[int | None, ...]]:
        """Returns them, and the place of each distribution's row scale."""
        layout, places = self._group.layout, []
        constants = [
            self._in_all_rows(
                [(detached(each.log_weights(like, self._dtype)), each.logits, each.logits.row_maps) for each in lane]
            )
            for lane in layout.mixtures
        ]
        for lane in map(layout.row_scales, range(len(layout.distributions))):
            places.append(len(constants) if lane else None)
            parts = [
                (detached(each.row_scale.values(like, self._dtype)), each, each.maps_around_row_scale[0])
                for each in lane
                if each.row_scale
            ]
            constants += [self._in_all_rows(parts, filler=1)] if parts else []
        return tuple(constants), tuple(places)

    def _valid(self, like: TensorProxy) -> TensorProxy | None:
        """Returns the rows that some reader does not ignore."""
        given = [(self._requests[reader].valid, reader.logits[0]) for reader in self._group.readers]
        if any(mask is None and not logits.is_sliced for mask, logits in given):
            return None
        count, masks = math.prod(sizes(self._rows)), []
        for lane in in_lanes(given, count, lambda each: each[1].row_numbers() if are_static(*self._rows) else None):
            is_unmasked = len(lane) > 1 and all(mask is None for mask, _ in lane)
            if is_unmasked and sum(len(each.row_numbers()) for _, each in lane) == count:
                return None
            if len(lane) == 1 and not lane[0][1].is_sliced:
                masks.append(self._in_all_rows([(*lane[0], lane[0][1].row_maps)]))
                continue
            ones = partial(filled, value=1, like=like, dtype=torch.int64)
            parts = [
                (ones(logits.operand.shape[:-1]) if mask is None else cast(mask, torch.int64), logits, logits.row_maps)
                for mask, logits in lane
            ]
            masks.append(self._in_all_rows(parts) != 0)
        return reduce(prims.bitwise_or, masks)

    def _in_all_rows(self, parts: Sequence[tuple[Any, Logits, Sequence[RowMap]]], filler: int = 0) -> TensorProxy:
        """Each part has values for the rows of its logits' root after these maps."""
        first, logits, maps = parts[0]
        in_root = backwards(maps, first, filler)
        more = in_root.shape[logits.root.ndim - 1 :]
        if len(parts) == 1:
            return reshape(in_root, (*self._rows, *more))
        places = Places(torch.cat([logits.row_numbers(maps) for _, logits, maps in parts]))
        return ASSEMBLE(places, tuple(self._rows), tuple(more), filler, *(values for values, *_ in parts))

    def _finish(self, reader: Reader, values: list[TensorProxy]) -> TensorProxy:
        logits, count = reader.logits[0], len(self._rows)
        own_rows = [
            logits.to_operand_rows(reshape(each, (*logits.root.shape[:-1], *each.shape[count:]))) for each in values
        ]
        result = reshape(cast(self._requests[reader].finish(*own_rows), reader.result.dtype), reader.result.shape)
        # Eager's result is contiguous, and a later `view` may rely on that. It is also an operation to rename.
        return ltorch.contiguous(result) if logits.row_maps and result.ndim else prims.shallow_copy(result)


def _cut(logits: TensorProxy, classes: tuple[int, int] | None) -> TensorProxy:
    *rows, _ = logits.shape
    return logits if classes is None else sliced(logits, ((*[0] * len(rows), classes[0]), (*rows, classes[1])))
