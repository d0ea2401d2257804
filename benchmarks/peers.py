"""The libraries' ways to compute a head's loss from hidden states."""

import logging
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Function

TEMPERATURE = 2.0  # of a distillation
_TRL_CLASSES = 32768  # of a chunk, as its trainers choose
_QUACK_ROWS = (4096, 2048, 8192)  # of a chunk. Its default comes first, but raises for some heads.


def of_cross_entropy(reduction: str, classes: int, width: int) -> dict[str, Function]:
    """Each takes the hidden states, the weight and the labels, in bf16."""
    liger = import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    found = {
        "Liger": liger,
        "Liger, large chunks": partial(liger, chunk_mem_const=classes // width // 4),
        "Liger, CuTe": _in_ligers_cute,
        "cut-cross-entropy": import_module("cut_cross_entropy").linear_cross_entropy,
        "TRL": _in_trl,
    }
    if hasattr(F, "linear_cross_entropy"):
        found["linear_cross_entropy"] = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    found = {name: partial(function, reduction=reduction) for name, function in found.items()}
    return found if reduction == "none" else found | {"quack": _Quack()}


def of_distillation() -> dict[str, Function]:
    """Each also takes the teacher's hidden states and weight. A Jensen-Shannon divergence with β = 0 is the KL."""
    in_triton = import_module("liger_kernel.transformers").LigerFusedLinearJSD(0.0, temperature=TEMPERATURE)
    chunked = import_module("liger_kernel.chunked_loss").LigerFusedLinearJSDLoss(0.0, 1.0, 0.0, -100, TEMPERATURE)
    return {
        "Liger": lambda hidden, weight, labels, *teacher: in_triton(hidden, weight, *teacher, None),
        "Liger, large chunks": lambda hidden, weight, labels, *teacher: chunked(hidden, weight, *teacher, labels),
    }


def trls_head(function: Any, outputs: tuple[str, ...], hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Calls TRL's function, or what stands for it, as a trainer does. Returns each token's loss."""
    return -function.apply(hidden, weight, None, labels, 1.0, _TRL_CLASSES, None, 1.0, outputs)[0]


def _in_trl(hidden: Tensor, weight: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """With none of its logged statistics. As its trainers do, a mean leaves the ignored rows out beforehand."""
    if reduction == "mean":
        is_kept = labels >= 0
        hidden, labels = hidden[is_kept], labels[is_kept]
    losses = trls_head(import_module("trl.kernels").ChunkedLogProbFunction, (), hidden, weight, labels)
    return losses.mean() if reduction == "mean" else losses


def _in_ligers_cute(hidden: Tensor, weight: Tensor, labels: Tensor, reduction: str) -> Tensor:
    module = import_module("liger_kernel.ops.fused_linear_scaled_cross_entropy")
    losses = module.LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, labels)
    return losses.sum() / (labels >= 0).sum() if reduction == "mean" else losses


class _Quack:
    def __init__(self) -> None:
        self._function: Function | None = None

    def __call__(self, *arguments: Tensor) -> Tensor:
        if self._function:
            return self._function(*arguments)
        logging.Logger.__quack_semantic_key__ = lambda logger: logger.name  # or 0.6.5 fails to hash its kernels
        chunked = import_module("quack.linear_cross_entropy").chunked_linear_cross_entropy
        for rows in _QUACK_ROWS:
            self._function = partial(chunked, chunk_size=rows, tuned=False)
            try:
                return self._function(*arguments)
            except Exception:
                if rows == _QUACK_ROWS[-1]:
                    raise
        raise AssertionError
