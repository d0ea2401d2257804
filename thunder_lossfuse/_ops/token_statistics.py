"""Several statistics of each token of a linear layer, from one pass in chunks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.losses import head_of
from thunder_lossfuse._core.tasks import (
    MOST_CLASSES_FOR_ARGMAX,
    NO_ROW_SCALES,
    STUDENT,
    Readout,
    Scaling,
    Statistic,
    compute_dtype,
    is_moderate,
)
from thunder_lossfuse._core.tensors import checked
from thunder_lossfuse._ops import arguments, eligibility
from thunder_lossfuse._ops.definitions import functions, head_logits
from thunder_lossfuse._ops.factory import Tensors
from thunder_lossfuse._ops.readouts import READOUT_PARAMETERS, HeadReadout, packed, unpacked, with_tangents

_RESULTS = ("log_probs", "entropy", "logsumexp", "mean_logit", "top_log_probs", "top_classes")


class Arguments(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    adapter_hidden: Tensor | None
    adapter_weight: Tensor | None
    row_scale: Tensor | None
    earlier: Tensor | None
    target: Tensor | None
    ignore_index: int
    entropy: bool
    logsumexp: bool
    mean_logit: bool
    top_k: int
    scale: float
    softcap: float | None
    learns_scale: bool
    operand_dtype: torch.dtype
    budget: int | None
    uses_kernels: bool

    def label_count(self) -> int | None:
        """None for one label a token, in no dimension of its own."""
        return None if self.target is None or self.target.ndim < self.hidden.ndim else int(self.target.shape[-1])


_PARAMETERS = (
    f"{READOUT_PARAMETERS}, Tensor? target, int ignore_index, bool entropy, bool logsumexp, bool mean_logit, "
    "int top_k, float scale, float? softcap, bool learns_scale, ScalarType operand_dtype, int? budget, "
    "bool uses_kernels"
)


def _statistics(args: Arguments) -> dict[str, Statistic]:
    """In the order of the operator's result. The mean logit is made of two."""
    candidates = {
        "log_probs": args.target is not None and Statistic("log_prob", label=0, width=args.label_count()),
        "entropy": args.entropy and Statistic("cross_entropy", q=STUDENT),
        "logsumexp": (args.logsumexp or args.mean_logit) and Statistic("logsumexp"),
        "log_prob_sum": args.mean_logit and Statistic("log_prob_sum"),
        "top_log_probs": args.top_k and Statistic("log_prob", width=args.top_k),
    }
    asked = [(name, each) for name, each in candidates.items() if isinstance(each, Statistic)]
    trained = {name: replace(each, weight=place) for place, (name, each) in enumerate(asked)}
    return trained | ({"top_classes": Statistic("top", width=args.top_k)} if args.top_k else {})


def _labels(args: Arguments) -> tuple[Any, Any]:
    """Returns the labels with 0 for those that are ignored, and the tokens that have no other."""
    if args.target is None:
        return None, None
    is_ignored = args.target == args.ignore_index
    is_skipped = is_ignored if args.label_count() is None else (~is_ignored).sum(-1) == 0
    return args.target.masked_fill(is_ignored, 0), is_skipped


def _values_in_torch(args: Arguments) -> dict[str, Tensor]:
    wide, (labels, is_skipped) = compute_dtype(args.operand_dtype), _labels(args)
    logits = head_logits(args[:5], args.operand_dtype, wide, args.scale, args.softcap, args.row_scale)
    log_p, found = functions().log_softmax(logits, -1), {}
    if labels is not None:
        is_one = args.label_count() is None
        found["log_probs"] = log_p.gather(-1, labels.unsqueeze(-1)).squeeze(-1) if is_one else log_p.gather(-1, labels)
    if args.entropy:
        found["entropy"] = -(log_p.exp() * log_p).sum(-1)
    if args.logsumexp or args.mean_logit:
        found["logsumexp"] = functions().logsumexp(logits, -1)
    if args.mean_logit:
        found["log_prob_sum"] = log_p.sum(-1)
    if args.top_k:
        found["top_log_probs"], found["top_classes"] = log_p.topk(args.top_k, -1)
    if is_skipped is None:
        return found
    masks = is_skipped, is_skipped.unsqueeze(-1)
    return {name: each.masked_fill(masks[each.ndim > is_skipped.ndim], 0) for name, each in found.items()}


def _finished(found: dict[str, Tensor], args: Arguments) -> dict[str, Tensor]:
    if args.label_count():
        found["log_probs"] = found["log_probs"].masked_fill(args.target == args.ignore_index, 0.0)  # type: ignore[arg-type]
    if args.mean_logit:
        found["mean_logit"] = found["log_prob_sum"] / args.weight.shape[0] + found["logsumexp"]
    return found


def _in_torch(args: Arguments) -> dict[str, Tensor]:
    return _finished(_values_in_torch(args), args)


def _operator_in_torch(*given: Any) -> Tensor:
    args = Arguments(*given)
    values = list(_values_in_torch(args).values())
    return packed(values, args.hidden.shape[:-1], compute_dtype(args.operand_dtype), args.earlier)


def _all_statistics(args: Arguments) -> tuple[Statistic, ...]:
    statistics = tuple(_statistics(args).values())
    return with_tangents(statistics) if args.learns_scale else statistics


def _task(*given: Any) -> Readout:
    args = Arguments(*given)
    head, (labels, is_skipped) = head_of(args[:5], args.operand_dtype, args.budget, args.uses_kernels), _labels(args)
    return Readout(
        head,
        _all_statistics(args),
        compute_dtype(args.operand_dtype),
        Scaling(args.scale / (args.softcap or 1), args.softcap),
        labels=() if labels is None else (labels,),
        valid=None if labels is None else ~is_skipped,
        constants=() if args.row_scale is None else (args.row_scale,),
        row_scales=NO_ROW_SCALES if args.row_scale is None else (0, None, None),
    )


class _Checked(HeadReadout):
    def forward(self, task: Any, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        """On a GPU, a label out of range gives NaN."""
        for labels in task.labels if task.logits.hidden.is_cpu else ():
            checked(labels, task.logits.shape[-1], ignore_index=0)
        return super().forward(task, wanted, in_operator)


_operator = _Checked("linear_statistics", _PARAMETERS, _task, _operator_in_torch)


def _in_chunks(args: Arguments) -> dict[str, Tensor]:
    values = unpacked(_operator(*args), _all_statistics(args))
    found = {
        name: each.long() if name == "top_classes" else each.clone(memory_format=torch.contiguous_format)
        for name, each in zip(_statistics(args), values, strict=False)
    }
    return _finished(found, args)


def linear_statistics(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor | None,
    *asked: Any,
    linear_bias: Tensor | None,
    adapter: Any,
    temperature: float | Tensor,
    ignore_index: int,
    softcap: float | None,
    memory_budget: int | None,
) -> tuple[Tensor, ...]:
    """Returns those that are asked for, since a node of a graph gives only tensors."""
    *flags, top_k = arguments.constants(*asked or (False, False, False, 0))
    ignore_index = arguments.ignored_label(ignore_index)
    softcap, memory_budget = arguments.constants(softcap, memory_budget)
    operands = [input, linear_weight, *arguments.given(linear_bias)]
    arguments.check_tensors("linear_statistics", *operands, *arguments.given(target))
    arguments.check_settings(1.0, softcap, memory_budget)
    arguments.check_statistics(operands, target, ignore_index, top_k)
    wanted = [target is not None, *map(bool, flags), top_k, top_k]
    if not any(wanted):
        raise ValueError("linear_statistics needs a target, or to be asked for a statistic")
    dtype, low_rank = arguments.operand_dtype(operands), arguments.adapter_operands(adapter, input, linear_weight)
    scale, row_scale = arguments.inverse_of(temperature, input, compute_dtype(dtype))
    scaling = scale, softcap and softcap * scale, arguments.is_learned(row_scale)
    settings: tuple[Any, ...] = (
        ignore_index,
        *wanted[1:5],
        *scaling,
        dtype,
        memory_budget,
        eligibility.uses_kernels(input),
    )
    tensors: tuple[Any, ...] = input, linear_weight, linear_bias, *low_rank, row_scale, None, target
    args = Arguments(*tensors, *settings)
    fits = eligibility.runs_in_chunks(*operands, *arguments.given(*low_rank, row_scale, target))
    fits = fits and is_moderate(args.softcap or 1) and linear_weight.shape[0] <= MOST_CLASSES_FOR_ARGMAX
    found = (_in_chunks if fits else _in_torch)(args)
    return tuple(found[name] for name, is_wanted in zip(_RESULTS, wanted, strict=True) if is_wanted)
