"""A readout for each token that prepares its gradient, if the last steps' losses were plain sums of its values.

A trainer reduces the values after the head has run. If it gives all tokens one upstream gradient, as SFT does, the
gradient that was prepared takes three GEMMs in all. If it does not, that gradient is dropped and computed again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from thunder_lossfuse._chunked import passes
from thunder_lossfuse._core.tasks import Readout
from thunder_lossfuse._ops.factory import restore, save
from thunder_lossfuse._platform import torch_internals


@dataclass
class Habit:
    """A wrong guess costs two GEMMs and a right one saves one, so each doubles the steps that must be even first."""

    even_steps: int = 0
    wrong_guesses: int = 0
    unread: list[Tensor] = field(default_factory=list)  # extremes, for which the backward pass need not have waited

    def expects_even(self) -> bool:
        while self.unread:
            self.note(self.unread.pop(0))
        return self.even_steps >= 2**self.wrong_guesses

    def note(self, extremes: Tensor, was_expected: bool = False) -> bool:
        """Says whether the upstream gradients were even. Zeros say nothing of the loss."""
        lowest, highest = extremes.tolist()
        is_even = bool(lowest == highest)
        if lowest or highest:
            self.even_steps = self.even_steps + 1 if is_even else 0
            self.wrong_guesses += was_expected and not is_even
        return is_even


def read(task_of: Callable[..., Readout], shares: Sequence[float], habit: Habit, *operands: Any) -> tuple[Tensor, ...]:
    """Returns the sum of the first values times their `shares`, if there are any, and then each other value.

    `task_of` takes the head's operands. Its first statistics have the weights 0, 1 and so on, and the others none.
    """
    wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in operands]
    return _Read.apply((task_of, shares, habit, wanted), *operands)


def _as_sum(task: Readout, shares: Sequence[float]) -> Readout:
    ones = task.logits.hidden.new_ones(task.logits.shape[:-1], dtype=task.dtype)
    return replace(task, sums=True, weights=tuple(ones if share == 1 else ones * share for share in shares))


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Any) -> tuple[Tensor, ...]:
        task_of, ctx.shares, ctx.habit, wanted = call
        task, count = task_of(*operands), len(ctx.shares)
        task = replace(task, logits=task.logits.with_gradients(wanted))
        # A frozen head prepares the gradient of each token anyway, if one statistic has it.
        ctx.could_sum = count > 0 and (any(wanted[1:]) or (wanted[0] and count > 1))
        ctx.is_sum = ctx.could_sum and ctx.habit.expects_even()
        values, *ctx.from_forward = passes.forward(_as_sum(task, ctx.shares) if ctx.is_sum else task)
        ctx.set_materialize_grads(False)
        save(ctx, task)  # and nothing that depends on the guess, as a checkpoint's second run must save the same
        if count > 1:
            terms = [each * share for each, share in zip(values, ctx.shares, strict=False)]
            return torch.stack(terms).sum(0), *values[count:]
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        (task,), (link, *prepared), shares = restore(ctx), ctx.from_forward, ctx.shares
        if not torch_internals.keeps_graph():
            del ctx.from_forward
        main, *others = upstreams if shares else (None, *upstreams)
        is_alone, nothing = main is not None and all(each is None for each in others), (link.new_ones(()), ())
        if main is not None and ctx.could_sum:
            extremes = torch.stack(main.aminmax()) if is_alone else torch.arange(2)  # which count as uneven
            if not ctx.is_sum:
                ctx.habit.unread.append(extremes)
            elif ctx.habit.note(extremes, was_expected=True):
                return None, *passes.backward(_as_sum(task, shares), main[0], link, prepared)
        weights = [] if main is None else [main if share == 1 else main * share for share in shares]
        statistics = [replace(each, weight=None) if main is None else each for each in task.statistics[: len(shares)]]
        for each, upstream in zip(task.statistics[len(shares) :], others, strict=True):
            statistics.append(each if upstream is None else replace(each, weight=len(weights)))
            weights += [] if upstream is None else [upstream]
        if not weights:
            return (None,) * (1 + len(task.logits.operands))
        trained = tuple(each for each in statistics if each.has_gradient)
        task = replace(task, statistics=trained, weights=tuple(weights))
        earlier = (link, prepared) if is_alone and not ctx.is_sum else nothing
        return None, *passes.backward(task, None, *earlier)
