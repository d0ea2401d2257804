"""The rules for logits in which the classes of a row are other than one layer's: transposed, joined or divided."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from thunder_lossfuse._core.query import Head, are_linear
from thunder_lossfuse._core.tensors import are_static
from thunder_lossfuse._recognition.derived import Derived, Later, derivation_of, layer_behind, steps_after
from thunder_lossfuse._recognition.layers import of_classes
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import Kind, Known, Refusal, rule
from thunder_lossfuse._recognition.steps import PERMUTATIONS, RESHAPES, permutation

JOINS = ("cat", "concat", "concatenate", "stack")
_MOST_HEADS = 64  # in one wide layer
_EDITED = "they are transposed after a bias or an edit. Transpose them first"
_UNLIKE = "logits of different dtypes, scales or caps are joined. Scale them afterwards"


def _transposed(name: str, result: Known, input: Known, *args: object, **kwargs: object) -> Derived | Refusal | None:
    """The hidden states and the weight change places."""
    step = permutation(name, result, input, *args, **kwargs) if input.ndim == 2 else None
    if step is None or step.dims != (1, 0) or not isinstance(logits := layer_behind(input), Logits):
        return None
    if not (linear := logits.root.linear) or linear.bias or not are_linear(linear.edits):
        return Refusal(_EDITED)

    def make(head: Head) -> list[Head]:
        return [Head(head.weight, head.hidden, None, head.adapter_weight, head.adapter_hidden)]

    return Derived(derivation_of("transpose", [logits]), (logits,), make, steps_after(result, logits))


for _name in PERMUTATIONS:
    rule(_name)(partial(_transposed, _name))


def _in_new_dim(dim: int, head: Head) -> Head:
    return head.map_rows(lambda rows: rows.unsqueeze(dim))


def _joined(name: str, result: Known, tensors: Sequence[object], dim: Any = 0) -> Derived | Refusal | None:
    if not are_static(dim, *result.shape) or dim % result.ndim == result.ndim - 1:
        return None
    found, dim = [layer_behind(tensor) for tensor in tensors], dim % result.ndim
    if len(sources := [own for own in found if isinstance(own, Logits)]) < len(found):
        return next((own for own in found if isinstance(own, Refusal)), None)
    if len({(own.root.dtype, own.root.tensor.device, own.scaling, own.is_sigmoid) for own in sources}) > 1:
        return Refusal(_UNLIKE)
    edits = tuple(own.edits for own in sources)
    derivation = derivation_of(name if name == "stack" else "cat", sources, edits=edits, dim=dim)

    def make(*heads: Head) -> Sequence[Head]:
        return [_in_new_dim(dim, head) for head in heads] if name == "stack" else heads

    return Derived(derivation, tuple(sources), make, steps_after(result, sources[0]))


for _name in JOINS:
    rule(_name)(partial(_joined, _name))


@rule(*RESHAPES)
def _as_several_heads(result: Known, input: Known, *_: object, **__: object) -> Derived | None:
    """A view that cuts each row into equal parts, each of which has a softmax of its own."""
    if not (input.is_matrix and result.is_matrix and result.dtype is input.dtype and are_static(*input.shape)):
        return None
    if not are_static(*result.shape):
        return None
    classes, dim = result.shape[-1], input.ndim - 1
    count, rest = divmod(input.shape[-1], classes)
    if rest or not 1 < count <= min(classes, _MOST_HEADS) or not isinstance(logits := layer_behind(input), Logits):
        return None
    derivation = derivation_of("several heads", [logits], edits=(logits.edits,) * count, dim=dim)

    def make(head: Head) -> list[Head]:
        head = _in_new_dim(dim, head)
        return [of_classes(head, (start, start + classes)) for start in range(0, count * classes, classes)]

    return Derived(derivation, (logits,), make, (*steps_after(result, logits), Later(Kind.RESHAPE)))
