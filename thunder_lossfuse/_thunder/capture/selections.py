"""`x[mask]` under `thunder.jit`, which cannot trace a shape that depends on values.

All rows stay, beside the mask, until a sum, a mean or a loss leaves the others out. Whatever would see the number of
rows raises, as Thunder itself does at the index.

The other rows may come to hold anything, and 0·NaN is NaN. So each way back from them to a tensor of the program
passes a fill.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.tensors import compute_dtype, same_sizes, torch_dtype
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.capture.functions import TORCH_FUNCTIONS
from thunder_lossfuse._thunder.traces.knowledge import with_harmless_rows
from thunder_lossfuse._thunder.traces.registry import pass_through

Capture = Callable[..., Any]  # traces `capture(function of torch, *args, **kwargs)`
_OPERATORS = ("add", "sub", "mul", "truediv")
_POINTWISE = (
    *("float", "to", "contiguous", "clone", "detach", "exp", "log", "tanh", "square", "clamp", "masked_fill"),
    *(f"__{method}__" for method in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), "neg", "pow", "eq", "ne")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge")),
)
_ALONG_A_DIMENSION = ("gather", "argmax", "sum", "mean", "unsqueeze", "squeeze")
_SOFTMAXES = ("softmax", "log_softmax", "logsumexp")


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"thunder.jit cannot trace {what} after an index by a mask, since the number of rows is unknown. "
        "Multiply by the mask, or use defer_logits"
    )


def _is_float(value: object) -> bool:
    return isinstance(value, TensorProxy) and dtypes.is_float_dtype(value.dtype)


def _checked_masks(mask: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return mask if mask.equal(other) else _refuse("an operation on the rows of two different masks")


_same_masks = pass_through("lossfuse_same_masks", _checked_masks)


class Selected:
    def __init__(self, values: TensorProxy, mask: TensorProxy, capture: Capture) -> None:
        self.all_rows, self.mask, self.capture = values, mask, capture
        self.dtype, self.device, self.ndim = torch_dtype(values), values.device, values.ndim

    def __getattr__(self, name: str) -> Any:
        _refuse(name)

    def __repr__(self) -> str:
        """Thunder quotes this when it gets one as an operand."""
        return "a selection by a mask, which thunder.jit takes only in a loss, in its methods or left of a tensor,"

    def __len__(self) -> int:
        _refuse("len")

    def __iadd__(self, _: object) -> "Selected":
        _refuse("a write in place")

    __isub__ = __imul__ = __itruediv__ = __ipow__ = __iadd__

    def like(self, values: TensorProxy) -> "Selected":
        return Selected(values, self.mask, self.capture)

    def harmless(self, values: TensorProxy) -> TensorProxy:
        return with_harmless_rows(values, self._others(values))

    def filled(self, values: TensorProxy, filler: int) -> TensorProxy:
        return ltorch.masked_fill(values, self._others(values), filler)

    def _others(self, values: TensorProxy) -> TensorProxy:
        return ~self.mask.reshape(-1, *[1] * (values.ndim - 1))

    def total(self, values: TensorProxy, count: object = None) -> TensorProxy:
        """Sums the values in the rows that are selected, and divides by the `count`."""
        is_float = _is_float(values)
        wide = compute_dtype(torch_dtype(values)) if is_float else torch.int64
        rows = ltorch.sum(values, tuple(range(1, values.ndim)), dtype=wide) if values.ndim > 1 else values.to(wide)
        total = self.filled(rows, 0).sum()
        total = total if count is None else total / count
        return total.to(values.dtype) if is_float else total

    def count(self, values: TensorProxy) -> TensorProxy:
        return self.mask.sum() * math.prod(values.shape[1:])


def is_mask(key: Any) -> bool:
    return type(key) is TensorProxy and key.dtype is dtypes.bool8 and key.ndim > 0


def selected(capture: Capture, tensor: TensorProxy, mask: TensorProxy) -> Selected:
    if not same_sizes(mask.shape, tensor.shape[: mask.ndim]):
        raise IndexError(f"The shape of the mask {mask.shape} does not match that of the tensor, {tensor.shape}")
    # Copies, as the program may write to either afterwards.
    rows = Selected(values := tensor.flatten(0, mask.ndim - 1), mask.flatten().clone(), capture)
    return rows.like(rows.harmless(values))


def _in_all_rows(
    args: Sequence[object], kwargs: dict[str, Any], is_pointwise: bool
) -> tuple[Selected, list[Any], dict[str, Any]]:
    """Returns one of the selections, and the arguments with all their rows."""
    given = *args, *kwargs.values()
    first, *others = (tensor for tensor in given if isinstance(tensor, Selected))
    for other in others:
        if other.mask.name != first.mask.name:
            first = Selected(first.all_rows, _same_masks(first.mask, other.mask), first.capture)
    has_rows = any(isinstance(tensor, TensorProxy) and tensor.ndim >= first.ndim for tensor in given)
    if has_rows or (is_pointwise and any(other.ndim != first.ndim for other in others)):
        _refuse("an operation with a tensor of other rows")

    def plain(value: object) -> Any:
        return value.all_rows if isinstance(value, Selected) else internals.pinned(value)

    return first, [*map(plain, args)], {name: plain(value) for name, value in kwargs.items()}


def call_method(name: str, /, *given: object, **named: object) -> Any:
    if name in _SOFTMAXES:
        return call_loss(getattr(torch.Tensor, name), given, named)
    rows, (values, *args), kwargs = _in_all_rows(given, named, name in _POINTWISE)
    if name in _POINTWISE and any(map(_is_float, (*given, *named.values()))):
        # That operand's gradient is a sum over all rows.
        return rows.like(rows.harmless(getattr(rows.harmless(values), name)(*args, **kwargs)))
    if name in _POINTWISE:
        return rows.like(getattr(values, name)(*args, **kwargs))
    if name in ("sum", "mean") and not (args or kwargs):
        return rows.total(values, rows.count(values) if name == "mean" else None)
    dim = args[0] if args else kwargs.get("dim")
    if type(dim) is not int or dim % (values.ndim + (name == "unsqueeze")) == 0:
        _refuse(f"this {name}")
    if name == "gather":
        args, kwargs = [dim, rows.filled(kwargs.pop("index") if "index" in kwargs else args[1], 0)], {}
    return rows.like(getattr(values, name)(*args, **kwargs))


def call_loss(callee: Callable[..., Any], given: Sequence[object], named: dict[str, Any]) -> Any:
    function = TORCH_FUNCTIONS.get(callee) or _refuse(callee.__name__)
    rows, args, kwargs = _in_all_rows(given, named, is_pointwise=function.loss == "kl_div")
    plain = function.parse(args, kwargs).plain
    (input, second, *rest), options = plain.args, dict(plain.keywords)
    if not all(
        any(arg is own.all_rows for own in (*given, *named.values()) if isinstance(own, Selected))
        for arg in plain.args[: 1 if function.loss in _SOFTMAXES else 2]
    ):
        _refuse("a loss with a tensor of other rows")
    run = partial(rows.capture, plain.func)
    if function.loss in _SOFTMAXES:
        if type(second) is not int or second % input.ndim == 0:
            _refuse(f"this {function.loss}")
        return rows.like(run(*plain.args, **options))
    if function.loss == "kl_div":
        size_average, reduce, reduction, log_target = rest
        if (size_average, reduce) != (None, None) or reduction not in ("none", "sum", "mean", "batchmean"):
            _refuse("this kl_div")
        terms = run(input, second, reduction="none", log_target=log_target)
        counts = {"sum": None, "mean": rows.count(terms), "batchmean": rows.mask.sum()}
        return rows.like(terms) if reduction == "none" else rows.total(terms, counts[reduction])
    if _is_float(second):
        _refuse("a cross-entropy with probabilities")
    loss = run(input, rows.filled(second.to(torch.int64), options["ignore_index"]), *rest, **options)
    return rows.like(loss) if options["reduction"] == "none" else loss


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: call_method(name, *args, **kwargs)


for _name in (*_POINTWISE, *_ALONG_A_DIMENSION, *_SOFTMAXES):
    setattr(Selected, _name, _method(_name))
