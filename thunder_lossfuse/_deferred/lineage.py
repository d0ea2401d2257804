"""How each stand-in was made, so that eager's gradient of one can be worked out after autograd has passed it by."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.trees import map_arguments


@dataclass(eq=False)
class Lineage:
    """A tensor as it was at one time. Among the arguments of its `function`, a meta tensor stands for a stand-in."""

    value: Callable[[str], Tensor] | None  # takes the reason why it is needed; a reader's result has none
    sources: Mapping[int, "Lineage"] = field(default_factory=dict)  # by the `id` of each argument that has one
    function: Any = None
    arguments: tuple[Any, Any] = ((), {})
    autocast: tuple[str, torch.dtype, bool] = ("cpu", torch.bfloat16, False)
    place: int = 0  # among the function's results
    trains: bool = True  # its gradient passes on to the sources
    is_in_head: bool = False  # the fused head gives it its gradient, as to a layer's result or an added bias


Factors = Mapping[Lineage, float]  # by which hooks have multiplied each gradient


def path_factors(lineage: Lineage, factors: Factors) -> dict[Lineage, set[float]]:
    """Returns all that its gradient reaches, each with the product of the factors on every path there."""
    found = defaultdict[Lineage, set[float]](set, {lineage: {1.0}})
    waiting = [(lineage, 1.0)]
    while waiting:
        own, product = waiting.pop()
        for source in own.sources.values() if own.trains else ():
            if (further := product * factors.get(source, 1.0)) not in found[source]:
                found[source].add(further)
                waiting.append((source, further))
    return found


def gradient_at(wanted: Lineage, seeds: Sequence[tuple[Lineage, Tensor]], factors: Factors, reason: str) -> Tensor:
    """Runs eager's operations again from there on. Each seed's gradient has passed its own hooks already."""
    assert wanted.value
    with torch.inference_mode(False), torch.enable_grad():  # the first turns autograd on inside an operation too
        leaf = wanted.value(reason).detach().requires_grad_()
        rerun = _Rerun(wanted, {wanted: leaf}, factors, reason)
        pairs = [(rerun.before_hooks(lineage).view_as(grad), grad) for lineage, grad in seeds]
        del rerun  # and the values that autograd has not saved
        results, grads = ([pair[at] for pair in pairs if pair[0].requires_grad] for at in (0, 1))
        found = torch.autograd.grad(results, leaf, grads, materialize_grads=True) if results else None
    return found[0] if found else torch.zeros_like(leaf)


@dataclass
class _Rerun:
    start: Lineage
    values: dict[Lineage, Tensor]
    factors: Factors
    reason: str

    def before_hooks(self, lineage: Lineage) -> Tensor:
        if lineage not in self.values:
            is_constant = self.start not in path_factors(lineage, {})
            self.values[lineage] = (
                lineage.value(self.reason).detach() if is_constant and lineage.value else self._run(lineage)
            )
        return self.values[lineage]

    def _run(self, lineage: Lineage) -> Tensor:
        def operand(tensor: Tensor) -> Tensor:
            return self._after_hooks(lineage.sources[id(tensor)]) if id(tensor) in lineage.sources else tensor.detach()

        args, kwargs = map_arguments(Tensor, operand, *lineage.arguments)
        with torch.autocast(*lineage.autocast):
            result = lineage.function(*args, **kwargs)
        return result[lineage.place] if isinstance(result, (tuple, list)) else result

    def _after_hooks(self, lineage: Lineage) -> Tensor:
        value, factor = self.before_hooks(lineage), self.factors.get(lineage, 1.0)
        if factor == 1 or not value.requires_grad:
            return value
        if factor == 0:
            return value.detach()
        (value := value.view_as(value)).register_hook(lambda grad: grad * factor)
        return value
