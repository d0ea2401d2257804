"""Checks a call of `functional` that starts from hidden states, and runs it on the fused head if that can take it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.query import MOST_CLASSES_FOR_ARGMAX, is_moderate
from thunder_lossfuse._core.tensors import FLOATS, compute_dtype
from thunder_lossfuse._ops import checks, definitions, from_hidden, sharded
from thunder_lossfuse._ops.checks import REDUCTIONS
from thunder_lossfuse._ops.definitions import Inputs, Settings, functions

_RESULTS = ("log_probs", "entropy", "logsumexp", "mean_logit", "top_log_probs", "top_classes")
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_MOST_CHECKED = 1024
_checked: dict[Hashable, tuple[Settings, bool]] = {}


def cross_entropy_settings(inputs: Inputs, *options: object) -> tuple[Settings, bool]:
    """Also says whether the fused head can take the call. The checks take as long as two launches, hence a cache."""
    if not _PLAIN_TYPES.issuperset(map(type, inputs)):
        return _checked_cross_entropy(inputs, *options)
    try:
        facts = [t if t is None else (t.shape, t.dtype, t.device, t.layout, t.requires_grad) for t in inputs]
        key = *facts, *options, *map(type, options), functions().autocast_dtype(inputs.hidden.device.type)
        found = _checked.get(key)
    except (TypeError, RuntimeError, AttributeError):  # an option may have no hash, and a nested tensor has no shape
        return _checked_cross_entropy(inputs, *options)
    if found is None:
        if len(_checked) >= _MOST_CHECKED:
            _checked.clear()
        found = _checked[key] = _checked_cross_entropy(inputs, *options)
    return found


def _checked_cross_entropy(
    inputs: Inputs, ignore_index: object, reduction: Any, grad_precision: object, *numbers: object
) -> tuple[Settings, bool]:
    """A call that torch's own functions would refuse is left to those."""
    ignore_index, (smoothing, scale, softcap, budget) = checks.ignored_label(ignore_index), checks.constants(*numbers)
    checks.check_settings(scale, softcap, budget)
    layer, class_weights = checks.layer_of(inputs.student), checks.given(inputs.class_weights)
    checks.check_tensors("linear_cross_entropy", *layer, inputs.labels, *class_weights)
    settings = Settings("loss", checks.operand_dtype(layer), budget, scale, softcap, reduction, ignore_index, smoothing)
    settings = settings._replace(permits_fp8=checks.permits_fp8(grad_precision))
    checks.check_adapter(inputs.student)
    if not checks.are_plain(*checks.given(*inputs)) or (inputs.hidden.ndim == 1 and inputs.hidden.is_cuda):
        return settings, False
    classes, (*rows, width) = inputs.weight.shape[:1], inputs.hidden.shape
    conditions = (
        inputs.weight.shape == (*classes, width) and inputs.labels.shape == (*rows,),
        all(vector.shape == classes for vector in checks.given(inputs.bias, inputs.class_weights)),
        all(weights.dtype in FLOATS and not weights.requires_grad for weights in class_weights),
        checks.are_ordinary(ignore_index, reduction, smoothing) and inputs.labels.dtype is torch.int64,
    )
    return settings, all(conditions) and checks.has_head_backend(inputs.hidden.device) and is_moderate(
        scale
    ) and is_moderate(softcap or 1)


def split_cross_entropy(inputs: Inputs, settings: Settings, group: object) -> Tensor:
    given, (inputs, split) = inputs.hidden, sharded.localized(inputs, group)
    assert split
    head, classes = inputs.student, inputs.weight.shape[:1]
    if head.weight.shape != (*classes, *head.hidden.shape[-1:]) or (
        head.bias is not None and head.bias.shape != classes
    ):
        shapes = [tuple(operand.shape) for operand in checks.layer_of(head)]
        raise ValueError(f"The hidden states and this rank's shard of the head do not fit: their shapes are {shapes}")
    if not checks.are_ordinary(*(options := (settings.ignore_index, settings.reduction, settings.smoothing))):
        raise ValueError(f"ignore_index, reduction and label_smoothing cannot be {options}")
    sharded.check_labels_of(head.hidden.shape[:-1], inputs.labels)
    sharded.check_class_weights(inputs.class_weights, split)
    return sharded.like(given, from_hidden.operator(*inputs, *settings._replace(split=split.as_text())))


def _is_learned(row_scale: Tensor | None) -> bool:
    """Under Thunder, the passes find that out."""
    return isinstance(row_scale, Tensor) and row_scale.requires_grad


def divergence(
    name: str,
    inputs: Inputs,
    temperature: float | Tensor,
    beta: float,
    reduction: str,
    budget: object,
    grad_precision: object,
    group: object,
) -> Tensor:
    given, (inputs, split) = inputs.hidden, sharded.localized(inputs, group)
    layers, mask = [checks.layer_of(head) for head in (inputs.student, inputs.teacher)], inputs.mask
    checks.check_tensors(name, *layers[0], *layers[1], *checks.given(mask))
    budget = checks.checked_budget(budget)
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    checks.check_head("student's", inputs.student, inputs.student)
    checks.check_head("teacher's", inputs.teacher, inputs.student)
    if mask is not None and tuple(mask.shape) != (rows := tuple(inputs.hidden.shape[:-1])):
        raise ValueError(f"mask must be of shape {rows}, not {tuple(mask.shape)}")
    if isinstance(mask, Tensor) and mask.requires_grad and torch.is_grad_enabled():
        raise ValueError('mask gets no gradient. Detach it, or multiply the result of reduction="none" by it')
    checks.check_adapter(inputs.student)
    dtype, teacher_dtype = map(checks.operand_dtype, layers)
    settings = Settings("divergence", dtype, budget, 1.0, reduction=reduction, teacher_dtype=teacher_dtype, beta=beta)
    settings = settings._replace(permits_fp8=checks.permits_fp8(grad_precision))
    temperature = sharded.whole(temperature) if split else temperature
    scale, row_scale = checks.inverse_of(temperature, inputs.hidden, settings.dtype)
    settings = settings._replace(scale=scale, learns_scale=_is_learned(row_scale), split=split and split.as_text())
    frozen = {name: own for name, own in inputs._asdict().items() if name.startswith(("teacher", "mask"))}
    inputs = inputs._replace(
        row_scale=row_scale, **{name: own.detach() for name, own in frozen.items() if own is not None}
    )
    is_fused = split is not None or checks.runs_in_chunks(*inputs)
    if is_fused and reduction != "none" and not settings.learns_scale:  # such a sum prepares its gradient
        return sharded.like(given, from_hidden.operator(*inputs, *settings))
    return sharded.like(
        given, definitions.reduced(from_hidden.values(inputs, settings, is_fused), inputs.mask, settings)
    )


def linear_statistics(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor | None,
    *asked: object,
    linear_bias: Tensor | None,
    adapter: object,
    temperature: float | Tensor,
    ignore_index: int,
    softcap: float | None,
    memory_budget: int | None,
    grad_precision: str | None,
    process_group: object = None,
) -> tuple[Tensor, ...]:
    """Returns those that are asked for, since a node of a graph gives only tensors."""
    entropy, logsumexp, mean_logit, top_k = checks.constants(*asked or (False, False, False, 0))
    ignore_index, (softcap, budget) = checks.ignored_label(ignore_index), checks.constants(softcap, memory_budget)
    inputs, given = Inputs(*checks.head_of(input, linear_weight, linear_bias, adapter).layer), input
    inputs, split = sharded.localized(inputs, process_group)
    if split:
        input, target, temperature = inputs.hidden, sharded.whole(target), sharded.whole(temperature)
    layer = checks.layer_of(inputs.student)
    checks.check_tensors("linear_statistics", *layer, *checks.given(target))
    checks.check_settings(1.0, softcap, budget)
    checks.check_head("layer's", inputs.student, inputs.student)
    rows, vocab_size = tuple(input.shape[:-1]), split.classes if split else linear_weight.shape[0]
    if type(top_k) is not int or not 0 <= top_k <= vocab_size:
        raise ValueError(f"top_k must be an integer from 0 to the {vocab_size} classes, not {top_k!r}")
    if type(ignore_index) is not int:
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    if target is not None:
        checks.check_label_dtype(target)
        if rows not in (tuple(target.shape), tuple(target.shape[:-1])):
            raise ValueError(f"target must have the shape {rows}, or one more dimension, not {tuple(target.shape)}")
        is_ignored, is_wide = target == ignore_index, target.ndim == input.ndim
        has_label = (~is_ignored).sum(-1) != 0 if is_wide else ~is_ignored
        inputs = inputs._replace(labels=target.masked_fill(is_ignored, 0), mask=has_label)
    wanted = dict(zip(_RESULTS, (target is not None, entropy, logsumexp, mean_logit, top_k, top_k), strict=True))
    if not any(wanted.values()):
        raise ValueError("linear_statistics needs a target, or to be asked for a statistic")
    dtype = checks.operand_dtype(layer)
    checks.check_adapter(inputs.student)
    scale, row_scale = checks.inverse_of(temperature, input, compute_dtype(dtype))
    # The mean logit is made of two statistics.
    computed = wanted | {"logsumexp": logsumexp or mean_logit}
    outputs = [name.replace("mean_logit", "log_prob_sum") for name in _RESULTS if computed[name]]
    settings = Settings(" ".join(outputs), dtype, budget, scale, softcap and softcap * scale, top_k=top_k)
    settings = settings._replace(learns_scale=_is_learned(row_scale), split=split and split.as_text())
    settings = settings._replace(permits_fp8=checks.permits_fp8(grad_precision))
    inputs, is_plain = inputs._replace(row_scale=row_scale), vocab_size <= MOST_CLASSES_FOR_ARGMAX
    if split and top_k and not is_plain:
        raise ValueError(f"A split head has top_k for at most {MOST_CLASSES_FOR_ARGMAX} classes")
    is_plain = is_plain and is_moderate(settings.softcap or 1) and checks.runs_in_chunks(*inputs)
    values = from_hidden.values(inputs, settings, is_plain or split is not None)
    found = dict(zip(outputs, values, strict=True))
    if target is not None and is_wide:
        found["log_probs"] = found["log_probs"].masked_fill(is_ignored, 0.0)
    if mean_logit:
        found["mean_logit"] = found["log_prob_sum"] / vocab_size + found["logsumexp"]
    return tuple(sharded.like(given, found[name]) for name in _RESULTS if wanted[name])
