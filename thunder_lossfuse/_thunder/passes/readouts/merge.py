"""Replaces each group of readers with one readout, and arithmetic on its values."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace

from thunder_lossfuse._core.options import ReadoutOptions
from thunder_lossfuse._core.tasks import UNSCALED, Statistic
from thunder_lossfuse._core.tensors import cast, reshape
from thunder_lossfuse._recognition.layers import operands_of
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import SOFTMAXES, Reader, Request
from thunder_lossfuse._thunder.operators.readout import linear_readout, readout
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.passes.absorb import fused_steps
from thunder_lossfuse._thunder.passes.readouts.groups import Group, find_groups
from thunder_lossfuse._thunder.traces.edits import in_order, in_place_of, recorded
from thunder_lossfuse._thunder.traces.environment import requested_budget
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.primitives import filled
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
    return None if bsyms is trace.bound_symbols else bsyms


def _names(group: Group, site: Site, flow: Knowledge) -> list[str]:
    layers = [name for name, layer in zip(("linear", "teacher's linear"), group.layers, strict=False) if layer]
    skipped = [each for reader in group.readers for logits in reader.logits for each in logits.skipped]
    steps = fused_steps([each for each in skipped if not each.before(*SOFTMAXES)], flow)
    inner = [name for each in group.sites for name in each.fused]
    others = [*(each.loss for each in group.sites if each is not site), *(reader.name for reader in group.readers)]
    return [name for name in dict.fromkeys([*layers, *steps, *inner, *others]) if name != site.loss]


class _Merger:
    def __init__(self, group: Group, site: Site) -> None:
        self._group, self._site, self._rows = group, site, group.roots[0].shape[:-1]
        self._labels: list[TensorProxy] = []
        self._masks: list[TensorProxy | None] = []  # for each reader, the rows that it does not ignore
        self._statistics: list[Statistic] = []

    def trace(self, scratch: TraceCtx) -> dict[int, list[BoundSymbol]]:
        """Returns what replaces each reader, by the identity of its operation. The readout goes with the last."""
        pairs, requests, replacements = list(zip(self._group.readers, self._group.operations, strict=False)), [], {}
        for reader, bsym in pairs:
            with recorded(scratch, in_prims=True) as replacements[id(bsym)]:
                requests.append(self._request(reader))
        with recorded(scratch, like=bsym.from_bsym(tags=set()), in_prims=True) as merged:
            values = iter(self._readout())
        merged[-1].tags.add(self._site)
        replacements[id(bsym)] += merged
        for (reader, bsym), request in zip(pairs, requests, strict=True):
            with recorded(scratch, in_prims=True) as traced:
                result = self._finish(reader, request, [next(values) for _ in reader.values])
            replacements[id(bsym)] += in_place_of(bsym, traced, [(result, reader.result.tensor)])
        return replacements

    def _request(self, reader: Reader) -> Request:
        request, logits = reader.request(), reader.logits[0]
        if request.label is not None:
            self._labels.append(self._in_all_rows(request.label, logits))
        mask = request.valid
        if logits.is_sliced:
            operand = logits.skipped[-1].tensor
            mask = filled(operand.shape[:-1], 1, operand, torch.int64) if mask is None else cast(mask, torch.int64)
            self._masks.append(self._in_all_rows(mask, logits) != 0)
        else:
            self._masks.append(None if mask is None else self._in_all_rows(mask, logits))
        for value in reader.values:
            p, *q = [self._group.distributions.index((each.root, each.scaling)) for each in value.logits]
            trains = [each in self._group.trained for each in value.logits]
            label = len(self._labels) - 1 if value.name in ("logit", "log_prob") else None
            weight = sum(each.has_gradient for each in self._statistics) if any(trains) else None
            self._statistics.append(Statistic(value.name, p, q[0] if q else None, label, weight, None, *trains))
        return request

    def _in_all_rows(self, values: TensorProxy, logits: Logits) -> TensorProxy:
        return reshape(logits.to_root_rows(values), self._rows)

    def _readout(self) -> Sequence[TensorProxy]:
        group = self._group
        dtypes = [each.dtype for reader in group.readers for each in (*reader.skipped, reader.result, *group.roots)]
        scalings = [each and each[1] for each in group.distributions]
        pairs = list(zip(group.layers, group.roots, strict=True))
        operand_dtypes = [root.dtype if layer else None for layer, root in pairs]
        options = ReadoutOptions(
            tuple(self._statistics),
            torch.float64 if torch.float64 in dtypes else torch.float32,
            scalings[0] or UNSCALED,
            scalings[1],
            scalings[2] or UNSCALED,
            (operand_dtypes[0], [*operand_dtypes, None][1]),
            next((site.memory_budget for site in group.sites if site.memory_budget), requested_budget()),
        )
        operands: list[Any] = [operands_of(layer) if layer else [root.tensor] for layer, root in pairs]
        teachers = [(reshape(first, (*self._rows, first.shape[-1])), *rest) for first, *rest in operands[1:]]
        valid = None if any(each is None for each in self._masks) else reduce(prims.bitwise_or, self._masks)
        smoothed = (reader for reader in group.readers if any(value.name == "log_prob_sum" for value in reader.values))
        class_weights = next((reader.class_weights and reader.class_weights.tensor for reader in smoothed), None)
        operator = linear_readout if group.layers[0] else readout
        return operator(*operands[0], next(iter(teachers), ()), tuple(self._labels), (), valid, class_weights, options)

    def _finish(self, reader: Reader, request: Request, values: list[TensorProxy]) -> TensorProxy:
        logits = reader.logits[0]
        own_rows = [logits.to_operand_rows(reshape(each, logits.root.shape[:-1])) for each in values]
        result = reshape(cast(request.finish(*own_rows), reader.result.dtype), reader.result.shape)
        # Eager's result is contiguous, and a later `view` may rely on that. It is also an operation to rename.
        return ltorch.contiguous(result) if logits.row_maps and result.ndim else prims.shallow_copy(result)
