"""The workloads that start from logits: ordinary PyTorch on random normal logits, and Liger's nearest equivalent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.measure import Function, Tensors

Z_LOSS = 1e-2  # large enough for the check to see its gradient


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    shape: tuple[int, ...]
    function: Function
    other_inputs: Callable[[torch.Tensor], Tensors]
    liger: Function | None = None
    trains: bool = True

    def inputs(self) -> Tensors:
        torch.manual_seed(0)
        logits = torch.randn(self.shape, dtype=torch.bfloat16, device="cuda")
        return logits.requires_grad_(self.trains), *self.other_inputs(logits)


@cache  # or every timed step would build the module
def _liger(name: str, **options: Any) -> Function:
    return getattr(import_module("liger_kernel.transformers"), name)(**options)


def random_labels(shape: torch.Size, classes: int, ignored: float) -> torch.Tensor:
    labels = torch.randint(classes, shape, device="cuda")
    return labels.masked_fill(torch.rand(shape, device="cuda") < ignored, -100)


def _labels(logits: torch.Tensor, ignored: float = 0.0) -> Tensors:
    return (random_labels(logits.shape[:-1], logits.shape[-1], ignored),)


def _cross_entropy(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(x.float(), y)


def _liger_cross_entropy(x: torch.Tensor, y: torch.Tensor, **options: Any) -> Any:
    # Liger widens inside its kernel, so it gets the bf16 logits.
    return _liger("LigerCrossEntropyLoss", loss_dtype=torch.float32, **options)(x, y)


def _with_z_loss_and_accuracy(x: torch.Tensor, y: torch.Tensor) -> Tensors:
    z = x.float()
    return F.cross_entropy(z, y) + Z_LOSS * z.logsumexp(-1).square().mean(), (z.argmax(-1) == y).float().mean()


def _liger_with_z_loss_and_accuracy(x: torch.Tensor, y: torch.Tensor) -> Tensors:
    output = _liger_cross_entropy(x, y, lse_square_scale=Z_LOSS, return_token_accuracy=True)
    return output.loss, output.token_accuracy.detach()


def _half_predicted_labels(logits: torch.Tensor) -> Tensors:
    """With random ones, the check would compare two accuracies of 0."""
    (labels,) = _labels(logits)
    return (labels.where(torch.rand(labels.shape, device="cuda") < 0.5, logits.argmax(-1)),)


def _distill(student: torch.Tensor, teacher: torch.Tensor, kl_div: Callable[..., torch.Tensor]) -> torch.Tensor:
    return kl_div(F.log_softmax(student.float() / 2, -1), F.softmax(teacher.float() / 2, -1)) * 4


def _kl_div(log_q: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    return F.kl_div(log_q, p, reduction="batchmean")


def _liger_kl_div(log_q: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    return _liger("LigerKLDIVLoss", reduction="batchmean")(log_q, p)


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.softmax(q @ k.transpose(-1, -2) / 8, -1, dtype=torch.float32).to(q.dtype) @ v


def _softmax(name: str, shape: tuple[int, int]) -> Workload:
    return Workload(
        name,
        "`softmax`, forward only",
        shape,
        lambda x: F.softmax(x, -1),
        lambda x: (),
        lambda x: _liger("LigerSoftmax")(x),
        trains=False,
    )


LLAMA3 = (8192, 128256)
PROGRAMS = [
    Workload("ce-llama3", "`cross_entropy`", LLAMA3, _cross_entropy, _labels, _liger_cross_entropy),
    Workload(
        "ce-bert",
        "`cross_entropy`, 85% of the labels ignored",
        (16384, 30522),
        _cross_entropy,
        lambda x: _labels(x, ignored=0.85),
        _liger_cross_entropy,
    ),
    Workload(
        "ce-options",
        "`cross_entropy` with class weights and smoothing 0.1",
        LLAMA3,
        lambda x, y, w: F.cross_entropy(x.float(), y, w, label_smoothing=0.1),
        lambda x: (*_labels(x), torch.rand(x.shape[-1], device=x.device) + 0.5),
        lambda x, y, w: _liger_cross_entropy(x, y, weight=w, label_smoothing=0.1),
    ),
    Workload(
        "ce-z-loss",
        "`cross_entropy` plus a z-loss, and the `argmax` accuracy",
        LLAMA3,
        _with_z_loss_and_accuracy,
        _half_predicted_labels,
        _liger_with_z_loss_and_accuracy,
    ),
    Workload(
        "logprobs",
        "`log_softmax(x).gather(labels)`",
        LLAMA3,
        lambda x, y: F.log_softmax(x.float(), -1).gather(-1, y[:, None]).squeeze(-1),
        _labels,
        lambda x, y: -_liger_cross_entropy(x, y, reduction="none", in_place=True),
    ),
    Workload(
        "distill",
        "`kl_div` of two softmaxes at temperature 2",
        (4096, 128256),
        lambda s, t: _distill(s, t, _kl_div),
        lambda x: (torch.randn_like(x),),
        lambda s, t: _distill(s, t, _liger_kl_div),
    ),
    _softmax("softmax-4k", (131072, 4096)),
    _softmax("softmax-128k", (8192, 131072)),
    Workload(
        "attention",
        "`softmax(q @ k.T / 8, dtype=float32).to(bfloat16) @ v`; the shape is q's",
        (8, 16, 2048, 64),
        _attention,
        lambda q: tuple(torch.randn_like(q, requires_grad=True) for _ in "kv"),
    ),
]


# About 2^29 logits each.
SWEEP = [
    Workload(f"V={classes}", "", (2**29 // classes, classes), _cross_entropy, _labels, _liger_cross_entropy)
    for classes in (1000, 4096, 32000, 50257, 262144)
]
