"""Replaces each group of uses with one readout, and arithmetic on its values."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_lossfuse._backends.primitives import filled
from thunder_lossfuse._core.options import ReadoutOptions
from thunder_lossfuse._core.tensors import cast, torch_dtype
from thunder_lossfuse._environment import requested_budget
from thunder_lossfuse._patterns import refusals
from thunder_lossfuse._patterns.absorb import names_of
from thunder_lossfuse._patterns.dataflow import Dataflow
from thunder_lossfuse._patterns.edits import grad_enabled, in_order, in_place_of
from thunder_lossfuse._patterns.readouts import rows
from thunder_lossfuse._patterns.readouts.groups import Group, find_groups
from thunder_lossfuse._patterns.readouts.logits import Logits
from thunder_lossfuse._patterns.readouts.uses import Begun, Use
from thunder_lossfuse._patterns.steps import Kind
from thunder_lossfuse._rules.readout import linear_readout, readout
from thunder_lossfuse._sites import Site
from thunder_lossfuse._tasks import UNSCALED, Reader, compute_dtype

_OUT_OF_ORDER = refusals.WHOLE + "one reader needs another's result, or a random operation stands between them"


def with_readouts(trace: TraceCtx) -> list[BoundSymbol] | None:
    """None if nothing is merged. The operations that made the logits are left for DCE."""
    bsyms, flow = trace.bound_symbols, Dataflow(trace.bound_symbols)
    for group in find_groups(bsyms, trace.args):
        site = next(iter(group.sites), None) or Site(group.uses[0].name, "unknown")
        with tracectx(scratch := from_trace(trace)), grad_enabled(), langctx(Languages.CLANG):
            replacements = _Merger(group, flow, scratch, site).trace()
        ordered = in_order([new for bsym in bsyms for new in replacements.get(id(bsym), [bsym])], bsyms)
        if ordered is None:
            site.notes.append(_OUT_OF_ORDER)
        else:
            bsyms = ordered
            site.fused, site.notes = _names(group, site), group.notes
    return None if bsyms is trace.bound_symbols else bsyms


def _names(group: Group, site: Site) -> list[str]:
    heads = [name for name, head in zip(("linear", "teacher's linear"), group.heads, strict=False) if head]
    steps = [step for use in group.uses for side in use.sides for step in side.steps]
    inner = [name for each in group.sites for name in each.fused]
    before = [*names_of([step for step in steps if step.kind not in (Kind.SOFTMAX, Kind.LOG_SOFTMAX)]), *inner]
    others = [*(each.loss for each in group.sites if each is not site), *(use.name for use in group.uses)]
    return [name for name in dict.fromkeys([*heads, *before, *others]) if name != site.loss]


class _Merger:
    def __init__(self, group: Group, flow: Dataflow, scratch: TraceCtx, site: Site) -> None:
        self._group, self._flow, self._scratch, self._site = group, flow, scratch, site
        self._rows = group.roots[0].shape[:-1]
        self._labels: list[TensorProxy] = []
        self._lives: list[TensorProxy | None] = []
        self._readers: list[Reader] = []

    def trace(self) -> dict[int, list[BoundSymbol]]:
        """What stands in the place of each use, by the identity of its operation. The readout is at the last."""
        uses = self._group.uses
        begun, before = zip(*(self._recorded(self._begin, use) for use in uses), strict=True)
        values, merged = self._recorded(self._readout)
        merged[-1].tags.add(self._site)
        remaining, replacements = iter(values), {}
        for use, start, first in zip(uses, begun, before, strict=True):
            result, last = self._recorded(self._finish, use, start, [next(remaining) for _ in use.values])
            middle = in_place_of(use.bsym.from_bsym(tags=set()), merged, {}) if use is uses[-1] else []
            renamed = {variableify(result): use.result}
            replacements[id(use.bsym)] = [*first, *middle, *in_place_of(use.bsym, last, renamed)]
        return replacements

    def _recorded(self, function: Callable[..., Any], *args: Any) -> tuple[Any, list[BoundSymbol]]:
        start = len(self._scratch.bound_symbols)
        return function(*args), self._scratch.bound_symbols[start:]

    def _begin(self, use: Use) -> Begun:
        begun, side = use.begin(), use.sides[0]
        if begun.label is not None:
            self._labels.append(self._in_all_rows(begun.label, side))
        live = begun.live
        if any(step.kind is Kind.SLICE for step in side.row_steps):
            shape = side.row_steps[-1].result.shape[:-1]
            live = filled(shape, 1, side.root, torch.int64) if live is None else cast(live, torch.int64)
            self._lives.append(self._in_all_rows(live, side) != 0)
        else:
            self._lives.append(None if live is None else self._in_all_rows(live, side))

        for value in use.values:
            views = [self._group.views.index((each.root.name, each.scaling)) for each in value.sides]
            trains = [any(each is trained for trained in self._group.trained) for each in value.sides]
            label = len(self._labels) - 1 if value.statistic in ("logit", "log_prob") else None
            weight = sum(reader.has_gradient for reader in self._readers) if any(trains) else None
            partner = views[1] if value.partner else None
            self._readers.append(Reader(value.statistic, views[0], partner, label, weight, None, *trains))
        return begun

    def _in_all_rows(self, values: TensorProxy, side: Logits) -> TensorProxy:
        return clang.reshape(rows.backwards(values, side.row_steps), self._rows)

    def _readout(self) -> Sequence[TensorProxy]:
        group = self._group
        dtypes = [torch_dtype(each) for use in group.uses for each in (*use.path, use.result, *group.roots)]
        scalings = [view and view[1] for view in group.views]
        pairs = list(zip(group.heads, group.roots, strict=True))
        operand_dtypes = [torch_dtype(root) if head else None for head, root in pairs]
        options = ReadoutOptions(
            tuple(self._readers),
            compute_dtype(torch.float64 if torch.float64 in dtypes else torch.float32),
            scalings[0] or UNSCALED,
            scalings[1],
            scalings[2] or UNSCALED,
            (operand_dtypes[0], [*operand_dtypes, None][1]),
            next((site.memory_budget for site in group.sites if site.memory_budget), requested_budget()),
        )
        operands: list[Any] = [head.trace_operands(self._flow) if head else [root] for head, root in pairs]
        own, *others = operands
        other = [(clang.reshape(first, (*self._rows, first.shape[-1])), *rest) for first, *rest in others]
        lives = [each for each in self._lives if each is not None]
        live = reduce(prims.bitwise_or, lives) if len(lives) == len(self._lives) else None
        smoothed = (use for use in group.uses if any(value.statistic == "log_prob_sum" for value in use.values))
        class_weights = next((use.class_weights for use in smoothed), None)
        operator = linear_readout if group.heads[0] else readout
        return operator(*own, other[0] if other else (), tuple(self._labels), (), live, class_weights, options)

    def _finish(self, use: Use, begun: Begun, values: list[TensorProxy]) -> TensorProxy:
        side = use.sides[0]
        own_rows = [rows.forwards(clang.reshape(each, side.root.shape[:-1]), side.row_steps) for each in values]
        result = clang.reshape(cast(begun.finish(own_rows), use.result.dtype), use.result.shape)
        # Eager's result is contiguous, and a later `view` may rely on that. It is also an operation to rename.
        return ltorch.contiguous(result) if side.row_steps and result.ndim else prims.shallow_copy(result)
