"""Makes a task differentiable: a `torch.library` operator for tracers, and a shortcut past it for eager."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from thunder_lossfuse._chunked.passes import multiplied
from thunder_lossfuse._core.tasks import CrossEntropy, Divergence, Head, Readout, Softmax
from thunder_lossfuse._platform import torch_internals

Tensors = Sequence[Any]  # tensors or None; if they are gradients, those of the leading arguments


class Loss(ABC):
    """Registers `lossfuse::<name>` and `lossfuse::<name>_backward`. A subclass says where the task runs.

    `task` and `in_torch` take the `parameters`, which are tensors and then settings. `in_torch` computes the same loss
    with torch's operations, for the derivatives beyond the first.
    """

    def __init__(self, name: str, parameters: str, task: Callable[..., Any], in_torch: Callable[..., Tensor]) -> None:
        self._task, self._in_torch, self._tensor_count = task, in_torch, parameters.count("Tensor")
        schema = f"bool[] wanted, {parameters}) -> Tensor[]"
        self._operator = self._define(name, f"({schema}", self.forward, self.empty_outputs)
        self._operator.register_autograd(self._differentiate, setup_context=self._setup_context)
        self._backward_operator = self._define(
            f"{name}_backward", f"(Tensor upstream, Tensor stats, {schema}", self.backward, self.empty_gradients, 2
        )

    def __call__(self, *args: Any) -> Tensor:
        tensors = args[: self._tensor_count]
        wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in tensors]
        if torch_internals.operations_are_observed() or any(map(torch_internals.is_traced, tensors)):
            return self._operator(wanted, *args)[0]
        return _Eager.apply((self, wanted, args[self._tensor_count :]), *tensors)

    def task_for(self, wanted: Sequence[bool], args: Sequence[Any]) -> Any:
        """`wanted` says which of the tensors need a gradient."""
        return self._task(*args)

    @abstractmethod
    def forward(self, task: Any, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        """Returns the result, a tensor of statistics, and any prepared gradients.

        In an operator, `from_prepared` must be able to finish those.
        """

    @abstractmethod
    def backward(self, task: Any, wanted: Sequence[bool], upstream: Tensor, stats: Tensor, *prepared: Any) -> Tensors:
        """Returns the gradients, with None for those that are not wanted."""

    @abstractmethod
    def empty_outputs(self, task: Any, wanted: Sequence[bool]) -> Tensors: ...

    @abstractmethod
    def empty_gradients(self, task: Any, wanted: Sequence[bool], *_: Tensor) -> Tensors: ...

    def from_prepared(self, args: Sequence[Any], upstream: Tensor, stats: Tensor, prepared: Tensor) -> Tensor:
        """Finishes an operator's prepared gradient in torch's operations, which Inductor fuses and may do in place."""
        return multiplied(prepared, upstream * stats)

    def saved_args(self, args: Sequence[Any], result: Tensor) -> Sequence[Any]:
        return args

    def task_for_backward(self, task: Any, stats: Tensor) -> Any | None:
        """Returns a task that later writes to the arguments do not reach, or None if autograd must forbid those."""
        return None

    def gradients_in_torch(self, args: Sequence[Any], wanted: Sequence[bool], upstream: Tensor) -> Tensors:
        again, places = torch.is_grad_enabled(), [place for place, is_wanted in enumerate(wanted) if is_wanted]
        with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
            # Views, so that a tensor that is given twice has two gradients.
            operands = [each.view_as(each) if place in places else each for place, each in enumerate(args)]
            inputs = [operands[place] for place in places]
            return _spread(torch.autograd.grad(self._in_torch(*operands), inputs, upstream, create_graph=again), wanted)

    def _define(self, name: str, schema: str, run: Any, fake: Any, leading: int = 0) -> Any:
        def on_task(method: Callable[..., Tensors]) -> Callable[..., list[Tensor]]:
            def call(*given: Any) -> list[Tensor]:
                wanted, *args = given[leading:]
                made = method(self.task_for(wanted, args), wanted, *given[:leading])
                return [each for each in made if each is not None]

            return call

        operator = custom_op(f"lossfuse::{name}", on_task(run), mutates_args=(), schema=schema)
        operator.register_fake(on_task(fake))
        return operator

    def _setup_context(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.prepared_for = inputs[0]
        save(ctx, tuple(self.saved_args(inputs[1:], output[0])), *output[1:])

    def _differentiate(self, ctx: Any, upstreams: list[Tensor]) -> tuple[Tensor | None, ...]:
        (args, stats, *prepared), upstream = restore(ctx), upstreams[0]
        wanted = list(ctx.needs_input_grad[1 : 1 + self._tensor_count])
        if needs_torch(upstream):
            gradients = self.gradients_in_torch(args, wanted, upstream)
        elif prepared and wanted == ctx.prepared_for:
            gradients = _spread([self.from_prepared(args, upstream, stats, each) for each in prepared], wanted)
        else:
            gradients = _spread(self._backward_operator(upstream, stats, wanted, *args), wanted)
        return None, *gradients, *[None] * (len(args) - len(gradients))


class _Eager(torch.autograd.Function):
    """Spares the dispatcher's time, and hands out a prepared gradient itself, as no operator can return its input."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Loss, list[bool], tuple[Any, ...]], *tensors: Any) -> Any:
        loss, wanted, settings = call
        args = *tensors, *settings
        task = loss.task_for(wanted, args)
        result, *for_backward = loss.forward(task, wanted, in_operator=False)
        if (saved := loss.saved_args(args, result)) is not args:
            task = loss.task_for(wanted, saved)
        # The task has the operands as autocast has made them, so the backward pass casts and counts nothing again.
        shielded = loss.task_for_backward(task, for_backward[0])
        # Only a second derivative reads the arguments themselves. Under saved-tensor hooks autograd checks nothing.
        is_unchecked = shielded is not None and torch_internals.saved_tensor_hooks() is None
        ctx.unchecked = (args, _versions(tensors)) if is_unchecked else None
        save(ctx, loss, wanted, None if is_unchecked else saved, shielded or task, *for_backward)
        return result

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        loss, wanted, args, task, *from_forward = restore(ctx)
        if needs_torch(upstreams[0]):
            gradients = loss.gradients_in_torch(args or _unchanged(*ctx.unchecked), wanted, upstreams[0])
        else:
            gradients = loss.backward(task, wanted, upstreams[0], *from_forward)
        if not torch_internals.keeps_graph():
            ctx.unchecked = None
        return None, *gradients, *[None] * (len(wanted) - len(gradients))


def _versions(tensors: Tensors) -> list[int | None]:
    return [None if each is None else torch_internals.version(each) for each in tensors]


def _unchanged(args: Sequence[Any], versions: list[int | None]) -> Sequence[Any]:
    if _versions(args[: len(versions)]) != versions:
        raise RuntimeError(
            "An argument of the loss has been modified by an inplace operation, and a second derivative needs it"
        )
    return args


def needs_torch(upstream: Tensor) -> bool:
    """The kernels cannot serve `create_graph=True`, nor a batch of upstream gradients."""
    return torch.is_grad_enabled() or torch_internals.is_batched(upstream)


def _spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> Tensors:
    remaining = iter(gradients)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


class _Place(int):
    """Stands for the saved tensor at this place."""


def save(ctx: Any, *state: Any) -> None:
    """Each tensor goes through `save_for_backward` once, so that autograd's checks and hooks apply to it."""
    found: dict[int, tuple[_Place, Tensor]] = {}
    ctx.state = _mapped(state, Tensor, lambda each: found.setdefault(id(each), (_Place(len(found)), each))[0])
    ctx.save_for_backward(*[tensor for _, tensor in found.values()])


def restore(ctx: Any) -> Any:
    return _mapped(ctx.state, _Place, ctx.saved_tensors.__getitem__)


_CONTAINERS = frozenset((tuple, CrossEntropy, Softmax, Divergence, Readout, Head))
_SETTINGS = frozenset((type(None), bool, int, float, str, torch.dtype))  # `isinstance` is slow to deny a tensor


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Changes everything of one kind in a tuple or a task. A pytree would take the host several times as long."""
    parts = list(value if type(value) is tuple else vars(value).values())
    for place, each in enumerate(parts):
        if type(each) in _CONTAINERS:
            parts[place] = _mapped(each, kind, change)
        elif type(each) not in _SETTINGS and isinstance(each, kind):
            parts[place] = change(each)
    return tuple(parts) if type(value) is tuple else type(value)(*parts)
