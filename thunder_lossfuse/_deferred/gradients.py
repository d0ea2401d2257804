"""Hooks on a stand-in's gradient, which a fused reader never makes. A hook gets a stand-in for that too.

If it ignores that, returns it or multiplies it by a number, the head stays fused. If it reads it, eager's gradient is
computed, and what the hook makes of it replaces the fused one.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._deferred import lazy
from thunder_lossfuse._deferred.lazy import Lazy
from thunder_lossfuse._deferred.lineage import Lineage, gradient_at, path_factors
from thunder_lossfuse._deferred.recipes import Memory, viewed
from thunder_lossfuse._deferred.step_log import Refused
from thunder_lossfuse._platform import torch_internals

_READ = "a hook reads their gradient"
_CHANGED = Refused("a hook changes a part of their gradient, or that of a temperature that is learned")


@dataclass(eq=False)
class _Seed:
    """The gradient of a fused reader's result, or one that a hook has returned."""

    lineage: Lineage
    grad: Tensor
    is_fused: bool
    share: float | None = None  # by which the head multiplies the reader's gradient


@dataclass
class Flow:
    """The gradients that one backward pass has not sent through the stand-ins' own history."""

    seeds: dict[Lineage, list[_Seed]] = field(default_factory=lambda: defaultdict(list))  # by what they reach
    readers: dict[object, _Seed] = field(default_factory=dict)
    factors: dict[Lineage, float] = field(default_factory=dict)

    def add(self, seed: _Seed) -> None:
        for lineage in path_factors(seed.lineage, {}):
            self.seeds[lineage].append(seed)

    def share_of(self, reader: object) -> float:
        return self._share(self.readers[reader]) if reader in self.readers else 1.0

    def _share(self, seed: _Seed) -> float:
        """If the hooks have not scaled the whole of a reader's gradient alike, `missing` gives all of it."""
        if seed.share is None:
            reached = path_factors(seed.lineage, self.factors).items()
            found = {factor for lineage, own in reached if lineage.is_in_head for factor in own}
            seed.share = found.pop() if len(found) == 1 else 0.0
        return seed.share

    def missing(self, lineage: Lineage) -> Tensor | None:
        """Returns what the fused gradient lacks of the true one, for a layer's result or an ordinary operand."""
        fused, wrong = [], []
        for seed in self.seeds.get(lineage, ()):
            share = 0.0 if not seed.is_fused else self._share(seed) if lineage.is_in_head else 1.0
            if path_factors(seed.lineage, self.factors)[lineage] != {share}:
                wrong.append((seed.lineage, seed.grad))
                fused += [(seed.lineage, seed.grad * share)] if share else []
        if not wrong:
            return None
        total = _computed(lineage, wrong, self.factors, _CHANGED)
        return total - _computed(lineage, fused, {}, _CHANGED) if fused else total


flows: weakref.WeakValueDictionary[int, Flow] = weakref.WeakValueDictionary()  # by the backward pass


def add_reader(reader: object, lineage: Lineage, grad_output: Tensor) -> None:
    if (flow := flows.get(torch_internals.backward_pass())) is None:
        flow = flows[torch_internals.backward_pass()] = Flow()
        torch_internals.after_backward_pass(lambda: flow)  # keeps it until then
    flow.readers[reader] = _Seed(lineage, grad_output, is_fused=True)
    flow.add(flow.readers[reader])


def completed(lineage: Lineage, grad: Tensor | None) -> Tensor | None:
    """Adds what hooks have changed to the gradient that autograd has brought to the end of a lineage."""
    flow = flows.get(torch_internals.backward_pass())
    missing = flow.missing(lineage) if flow else None
    return grad if missing is None else missing if grad is None else grad + missing


def _computed(lineage: Lineage, seeds: Sequence[tuple[Lineage, Tensor]], factors: Any, reason: str) -> Tensor:
    with lazy.computing(reason):
        return gradient_at(lineage, seeds, factors, reason)


class DeferredGradient(Lazy):
    """Stands for `factor` times the gradient that a hook was given."""

    given: "weakref.ref[DeferredGradient] | None" = None
    factor = 1.0

    def factor_of(self, result: Tensor) -> float:
        """Returns 0 unless a hook's result is a multiple of this, and neither has been read."""
        if isinstance(result, DeferredGradient) and result.given is self.given and math.isfinite(result.factor):
            return result.factor if self.memory.recipe and result.memory.recipe else 0.0
        return 0.0

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        with torch_internals.without_subclass_functions():
            if name in ("mul", "div", "true_divide") and len(args) == 2 and not kwargs:
                grad, number = args[::-1] if name == "mul" and not isinstance(args[0], cls) else args
                if isinstance(grad, cls) and not grad.has_data and type(number) in (int, float) and number:
                    result = lazy.recorded(function, args, {})
                    result.given, result.factor = grad.given, grad.factor * (number if name == "mul" else 1 / number)
                    return result
            return function(*args, **kwargs or {})


class Hook:
    """Is registered in the place of the program's hook. It keeps nothing alive, since its node outlives the step."""

    def __init__(self, hook: Callable[[Any], Any], lineage: Lineage, meta: Tensor, device: torch.device) -> None:
        self._hook, self._lineage, self._device = hook, weakref.ref(lineage), device
        self._meta = torch.empty(meta.shape, dtype=meta.dtype, device="meta")

    @torch.compiler.disable
    def __call__(self, dense: Tensor | None) -> Any:
        """`dense` comes from whatever has read the whole logits."""
        flow, lineage = flows.get(torch_internals.backward_pass()), self._lineage()
        if flow is None or lineage is None or not (seeds := flow.seeds.get(lineage)):
            return self._hook(dense)
        pairs = [(seed.lineage, seed.grad) for seed in seeds]
        memory = Memory(partial(_values, lineage, pairs, dict(flow.factors), dense), self._meta, self._device)
        given = DeferredGradient.of(memory, self._meta)
        given.given = weakref.ref(given)
        result = given if (returned := self._hook(given)) is None else returned
        if not isinstance(result, Tensor):
            raise TypeError(f"A hook on a gradient must return a tensor or None, not a {type(result).__name__}")
        factor = given.factor_of(result)
        flow.factors[lineage] = flow.factors.get(lineage, 1.0) * factor
        for seed in seeds:  # what an earlier hook of this tensor has returned
            seed.grad = seed.grad * factor if seed.lineage is lineage else seed.grad
        if factor:
            return dense if dense is None or factor == 1 else dense * factor
        result = result.as_ordinary(_READ) if isinstance(result, Lazy) else result
        if dense is not None:
            return result
        if (result.shape, result.dtype, result.device) != (given.shape, given.dtype, given.device):
            raise RuntimeError("A hook has changed the size, the type or the device of a gradient")
        flow.add(_Seed(lineage, result, is_fused=False))  # autograd lets no hook replace None
        return None


def _values(
    lineage: Lineage, seeds: Any, factors: Any, dense: Tensor | None, reason: str, view: Tensor | None
) -> Tensor:
    grad = _computed(lineage, seeds, factors, _READ)
    return viewed((grad if dense is None else grad + dense).clone(memory_format=torch.contiguous_format), view)
