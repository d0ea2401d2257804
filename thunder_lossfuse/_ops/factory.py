"""Makes a task differentiable: a `torch.library` operator for tracers, and a shortcut past it for eager."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from thunder_lossfuse._core.query import Head, Readout
from thunder_lossfuse._core.tasks import CrossEntropy, Divergence, Softmax
from thunder_lossfuse._core.trees import map_leaves
from thunder_lossfuse._platform import torch_internals

Arguments = Sequence[Any]  # tensors or None, and then settings
Tensors = Sequence[Any]  # tensors or None; if they are gradients, those of the leading arguments
_RECORDS = frozenset((CrossEntropy, Softmax, Divergence, Readout, Head))


class Loss(ABC):
    """Registers `lossfuse::<name>` and `lossfuse::<name>_backward`. A subclass says where the task runs.

    `wanted` says which of the tensors among the `parameters` need a gradient.
    """

    # From a task and its `saved` tensor, makes a task that later writes to the arguments do not reach. The last
    # argument says that autograd checks none of them.
    shielded: Callable[[Any, Tensor, bool], Any] | None = None

    def __init__(self, name: str, parameters: str) -> None:
        self._tensor_count, schema = parameters.count("Tensor"), f"bool[] wanted, {parameters}) -> Tensor[]"
        self._operator = self._define(name, f"({schema}", self.forward, self.empty_outputs, 0)
        self._operator.register_autograd(self._differentiate, setup_context=self._setup_context)
        schema = f"(Tensor grad_output, Tensor? result, Tensor saved, {schema}"
        self._backward_operator = self._define(f"{name}_backward", schema, self.backward, self.empty_grads, 3)

    def __call__(self, *args: Any) -> Tensor:
        tensors, trains = args[: self._tensor_count], torch.is_grad_enabled()
        wanted = [trains and tensor is not None and tensor.requires_grad for tensor in tensors]
        if torch_internals.operations_are_observed(tensors):
            return self._operator(wanted, *args)[0]
        return _Eager.apply((self, wanted, args[self._tensor_count :]), *tensors)

    @abstractmethod
    def task(self, args: Arguments, wanted: Sequence[bool]) -> Any: ...

    @abstractmethod
    def in_torch(self, args: Arguments) -> Tensor:
        """Computes the same result with torch's operations, for the derivatives beyond the first."""

    @abstractmethod
    def forward(self, task: Any, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        """Returns the result, a tensor to save, and any prepared gradients, which an operator must `finish`."""

    @abstractmethod
    def backward(self, task: Any, wanted: Sequence[bool], grad_output: Tensor, *from_forward: Any) -> Tensors:
        """Takes what `forward` returned, but None for a result that it does not read."""

    @abstractmethod
    def empty_outputs(self, task: Any, wanted: Sequence[bool]) -> Tensors: ...

    @abstractmethod
    def empty_grads(self, task: Any, wanted: Sequence[bool], *_: Tensor) -> Tensors: ...

    def to_save(self, args: Arguments, result: Tensor) -> tuple[Arguments, Tensor | None]:
        """Returns the arguments for the backward pass, and the result if that reads it."""
        return args, None

    def finish(self, prepared: Tensor, grad_output: Tensor, saved: Tensor) -> Tensor:
        """Completes an operator's prepared gradient in torch's operations, which Inductor fuses and may do in place."""
        raise NotImplementedError

    def grads_in_torch(self, args: Arguments, wanted: Sequence[bool], grad_output: Tensor) -> Tensors:
        again, places = torch.is_grad_enabled(), [place for place, is_wanted in enumerate(wanted) if is_wanted]
        with torch.enable_grad(), torch.autocast(grad_output.device.type, enabled=False):
            # Views, so that a tensor that is given twice has two gradients.
            operands = [arg.view_as(arg) if place in places else arg for place, arg in enumerate(args)]
            inputs = [operands[place] for place in places]
            return _spread(
                torch.autograd.grad(self.in_torch(operands), inputs, grad_output, create_graph=again), wanted
            )

    def _define(
        self, name: str, schema: str, run: Callable[..., Tensors], fake: Callable[..., Tensors], leading: int
    ) -> Any:
        def on_task(method: Callable[..., Tensors], *given: Any) -> list[Tensor]:
            wanted, *args = given[leading:]
            return [made for made in method(self.task(args, wanted), wanted, *given[:leading]) if made is not None]

        operator = custom_op(f"lossfuse::{name}", lambda *given: on_task(run, *given), mutates_args=(), schema=schema)
        operator.register_fake(lambda *given: on_task(fake, *given))
        return operator

    def _setup_context(self, ctx: Any, inputs: Arguments, output: list[Tensor]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.prepared_for = inputs[0]
        save(ctx, *self.to_save(tuple(inputs[1:]), output[0]), *output[1:])

    def _differentiate(self, ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
        (args, result, saved, *prepared), grad_output = restore(ctx), grad_outputs[0]
        wanted = list(ctx.needs_input_grad[1 : 1 + self._tensor_count])
        if torch_internals.is_beyond_kernels(grad_output):
            grads = self.grads_in_torch(args, wanted, grad_output)
        elif prepared and wanted == ctx.prepared_for:
            grads = _spread([self.finish(grad, grad_output, saved) for grad in prepared], wanted)
        else:
            grads = _spread(self._backward_operator(grad_output, result, saved, wanted, *args), wanted)
        return None, *grads, *[None] * (len(args) - len(grads))


class _Eager(torch.autograd.Function):
    """Spares the dispatcher's time, and hands out a prepared gradient itself, as no operator can return its input."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Loss, list[bool], tuple[object, ...]], *tensors: Tensor | None) -> Tensor:
        ctx.loss, ctx.wanted, settings = loss, wanted, _ = call
        task = loss.task(args := (*tensors, *settings), wanted)
        result, saved, *prepared = loss.forward(task, wanted, in_operator=False)
        saved_args, saved_result = loss.to_save(args, result)
        # The task has the operands as autocast has made them, so the backward pass casts and counts nothing again.
        task = task if saved_args is args else loss.task(saved_args, wanted)
        has_hooks = loss.shielded is not None and torch_internals.saved_tensor_hooks() is not None
        is_offloading = has_hooks and torch_internals.is_offloading()
        shielded, ctx.unchecked = loss.shielded and loss.shielded(task, saved, is_offloading), None
        # Only a second derivative reads the arguments themselves. A checkpoint makes them again.
        if shielded is not None and (is_offloading or not has_hooks):
            ctx.unchecked, saved_args = (args, torch_internals.versions(tensors)), ()
        (keep if is_offloading else save)(ctx, saved_args, shielded or task, saved_result, saved, *prepared)
        return result

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        args, task, *from_forward = restore(ctx)
        if torch_internals.is_beyond_kernels(grad_outputs[0]):
            grads = ctx.loss.grads_in_torch(args or _unchanged(*ctx.unchecked), ctx.wanted, grad_outputs[0])
        else:
            grads = ctx.loss.backward(task, ctx.wanted, grad_outputs[0], *from_forward)
        if not torch_internals.keeps_graph():
            ctx.unchecked = None
        return None, *grads, *[None] * (len(ctx.wanted) - len(grads))


def _unchanged(args: Arguments, versions: list[int]) -> Arguments:
    if torch_internals.versions(args[: len(versions)]) != versions:
        raise RuntimeError(
            "An argument of the loss has been modified by an inplace operation, and a second derivative needs it"
        )
    return args


def _spread(grads: Sequence[Tensor], wanted: Sequence[bool]) -> Tensors:
    remaining = iter(grads)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


class _Place(int):
    """Stands for the saved tensor at this place."""


def save(ctx: Any, *state: object) -> None:
    """Each tensor goes through `save_for_backward` once, so that autograd's checks and hooks apply to it."""
    places: dict[Tensor, _Place] = defaultdict(map(_Place, count()).__next__)
    ctx.state = map_leaves(Tensor, places.__getitem__, state, _RECORDS)
    ctx.save_for_backward(*places)


def keep(ctx: Any, *state: object) -> None:
    """Passes saved-tensor hooks by, which would copy a head's weight and its gradient to the host and back."""
    ctx.state, ctx.kept = None, state


def restore(ctx: Any) -> Any:
    if ctx.state is None:
        if (state := ctx.kept) is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True")
        ctx.kept = state if torch_internals.keeps_graph() else None
        return state
    return map_leaves(_Place, ctx.saved_tensors.__getitem__, ctx.state, _RECORDS)
