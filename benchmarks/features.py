"""Post-training losses with and without one feature, Jensen-Shannon, and the heads of TRL's trainers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import Function, Tensors
from thunder_lossfuse import functional

SEQUENCES, CLASSES, TEMPERATURE, RANK, BETA = 16, 151936, 0.7, 16, 0.5


@dataclass(frozen=True)
class Loss:
    """It is a sum over the sequences, and takes the hidden states, the weight and the rest."""

    program: Function  # takes the linear layer first
    in_functional: Function | None
    inputs: Callable[[], Tensors]


def _random(*shape: int, scale: float = 1.0) -> Tensor:
    return scale * torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def head(length: int = 1024, width: int = 896, is_frozen: bool = False) -> Tensors:
    torch.manual_seed(0)
    hidden, weight = _random(SEQUENCES, length, width), _random(CLASSES, width, scale=0.02)
    labels = torch.randint(CLASSES, hidden.shape[:2], device="cuda")
    return hidden.requires_grad_(), weight.requires_grad_(not is_frozen), labels


def _at(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)


def _clipped(log_probs: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
    ratio = (log_probs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum() / 2**14


def _policy_inputs(temperature: Callable[[], Tensor] | None) -> Tensors:
    """No ratio is near a bound of the clip, at which rounding would decide its gradient, and none is clipped."""
    hidden, weight, labels = head()
    old = torch.full(labels.shape, -math.log(CLASSES) - 8, device="cuda")
    advantages = -torch.rand(SEQUENCES, 1, device="cuda") - 0.1
    return hidden, weight, labels, old, advantages, *([temperature()] if temperature else [])


def _grpo(layer: Function, h: Tensor, w: Tensor, y: Tensor, old: Tensor, adv: Tensor, t: Any = TEMPERATURE) -> Tensor:
    return _clipped(_at(layer(h, w).float() / t, y), old, adv)


def _our_grpo(h: Tensor, w: Tensor, y: Tensor, old: Tensor, adv: Tensor, t: Any = TEMPERATURE) -> Tensor:
    return _clipped(functional.linear_log_probs(h, w, y, temperature=t), old, adv)


def _grpo_by_rows(layer: Function, h: Tensor, w: Tensor, y: Tensor, old: Tensor, adv: Tensor) -> Tensor:
    rows = [_at(logits.float() / TEMPERATURE, labels) for logits, labels in zip(layer(h, w), y)]  # noqa: B905
    return _clipped(torch.stack(rows), old, adv)


def _stored_inputs(count: int) -> Tensors:
    hidden, weight, labels = head()
    ids = (labels.unsqueeze(-1) + 997 * torch.arange(count, device="cuda")) % CLASSES
    return hidden, weight, ids, (2 * torch.randn(ids.shape, device="cuda")).log_softmax(-1) - 0.1


def _divergence(log_q: Tensor, log_p: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum() / 2**14


def _stored(count: int) -> Loss:
    return Loss(
        lambda layer, h, w, ids, log_p: _divergence(layer(h, w).float().log_softmax(-1).gather(-1, ids), log_p),
        lambda h, w, ids, log_p: _divergence(
            functional.linear_statistics(h, w, ids.squeeze(-1)).log_probs.view_as(ids), log_p
        ),
        partial(_stored_inputs, count),
    )


def _lora_inputs(has_adapter: bool) -> Tensors:
    adapter = _random(RANK, 1536, scale=0.02), _random(CLASSES, RANK, scale=0.02)
    return *head(512, 1536, is_frozen=True), *(each.requires_grad_() for each in adapter if has_adapter)


def _lora(reduced: Callable[[Tensor, Tensor], Tensor] | None, has_adapter: bool) -> Loss:
    """Without `reduced`, which takes each token's loss and the labels, the loss is their sum."""
    reduction = "sum" if reduced is None else "none"
    finished = reduced or (lambda loss, _: loss / 2**13)

    def program(layer: Function, h: Tensor, w: Tensor, y: Tensor, *adapter: Tensor) -> Tensor:
        logits = layer(h, w) + layer(F.linear(h, adapter[0]), adapter[1]) * 2 if adapter else layer(h, w)
        return finished(F.cross_entropy(logits.float().flatten(0, 1), y.flatten(), reduction=reduction), y)

    def ours(h: Tensor, w: Tensor, y: Tensor, *adapter: Tensor) -> Tensor:
        pair = (F.linear(h, adapter[0]) * 2, adapter[1]) if adapter else None
        return finished(functional.linear_cross_entropy(h, w, y, adapter=pair, reduction=reduction), y)

    return Loss(program, ours, partial(_lora_inputs, has_adapter))


def _squared(losses: Tensor, _: Tensor) -> Tensor:
    return losses.square().sum() / 2**17


def _policy(temperature: Callable[[], Tensor] | None = None) -> Loss:
    return Loss(_grpo, _our_grpo, partial(_policy_inputs, temperature))


# Each with its description, the loss that has the feature, and the loss without it.
FEATURES = {
    "top-64": ("Distillation from 64 stored classes of each token, and from one", _stored(64), _stored(1)),
    "temperature": (
        "GRPO with a temperature for each sequence, and with a number",
        _policy(lambda: torch.linspace(0.6, 1.0, SEQUENCES, device="cuda").view(-1, 1, 1)),
        _policy(),
    ),
    "learned temperature": (
        "The same with a scalar that needs a gradient",
        _policy(lambda: torch.tensor(TEMPERATURE, device="cuda", requires_grad=True)),
        _policy(),
    ),
    "LoRA": (
        "A summed cross-entropy of a frozen head, with and without rank 16",
        _lora(None, True),
        _lora(None, False),
    ),
    "LoRA, each token": ("The same with a loss for each token", _lora(_squared, True), _lora(_squared, False)),
    "loop": (
        "GRPO as a loop over the 16 sequences, and without one",
        Loss(_grpo_by_rows, None, partial(_policy_inputs, None)),
        _policy(),
    ),
}


def _jensen_shannon(layer: Function, h: Tensor, w: Tensor, _: Tensor, *teacher: Tensor) -> Tensor:
    log_q, log_p = ((layer(*each).float() / TEMPERATURE).log_softmax(-1) for each in ((h, w), teacher))
    log_m = torch.logsumexp(torch.stack([log_q + math.log(1 - BETA), log_p + math.log(BETA)]), 0)
    to_teacher, to_student = (F.kl_div(log_m, each, reduction="sum", log_target=True) for each in (log_p, log_q))
    return (BETA * to_teacher + (1 - BETA) * to_student) / 2**13


def _with_log_add_exp(h: Tensor, w: Tensor, _: Tensor, *teacher: Tensor) -> Tensor:
    log_q, log_p = ((F.linear(*each).float() / TEMPERATURE).log_softmax(-1) for each in ((h, w), teacher))
    log_m = torch.logaddexp(log_q + math.log(1 - BETA), log_p + math.log(BETA))
    return (BETA * log_p.exp() * (log_p - log_m) + (1 - BETA) * log_q.exp() * (log_q - log_m)).sum() / 2**13


JENSEN_SHANNON = Loss(
    _jensen_shannon,
    lambda h, w, _, *teacher: functional.linear_js_div(h, w, *teacher, beta=BETA, temperature=TEMPERATURE),
    lambda: (*head(512), _random(SEQUENCES, 512, 3584), _random(CLASSES, 3584, scale=0.02)),
)


def _flat(function: Function) -> Function:
    return lambda h, w, y, teacher_h, teacher_w: function(
        h.flatten(0, 1), w, y.flatten(), teacher_h.flatten(0, 1), teacher_w
    )


def trl_divergence(function: Any, beta: float = BETA) -> Function:
    return _flat(lambda h, w, _, *teacher: function.apply(h, w, None, *teacher, None, beta, TEMPERATURE)[0].mean())


def jensen_shannon_peers() -> dict[str, Function]:
    in_triton = import_module("liger_kernel.transformers").LigerFusedLinearJSD(BETA, temperature=TEMPERATURE)
    compiled = import_module("liger_kernel.chunked_loss").LigerFusedLinearJSDLoss(0.0, 1.0, BETA, -100, TEMPERATURE)
    return {
        "torch.compile": torch.compile(partial(_jensen_shannon, F.linear), dynamic=False),
        "torch.compile, logaddexp": torch.compile(_with_log_add_exp, dynamic=False),
        "TRL": trl_divergence(import_module("trl.kernels.chunked_divergence").ChunkedDivergenceFunction),
        "Liger": _flat(lambda h, w, _, *teacher: in_triton(h, w, *teacher, None)),
        "Liger, chunked loss": _flat(lambda h, w, y, *teacher: compiled(h, w, *teacher, y)),
    }


@dataclass(frozen=True)
class Trainer:
    outputs: tuple[str, ...]
    is_mean: bool = False  # or else each token has a random upstream gradient
    is_frozen: bool = False
    autocast: bool = False  # of fp32 operands

    def inputs(self) -> Tensors:
        *operands, labels = head(is_frozen=self.is_frozen)
        dtype = torch.float32 if self.autocast else torch.bfloat16
        hidden, weight = (each.detach().to(dtype).requires_grad_(each.requires_grad) for each in operands)
        return hidden.detach().flatten(0, 1).requires_grad_(), weight, labels.flatten()

    def step(self, function: Any) -> Function:
        """Calls TRL's function, or what stands for it, as the trainer does."""

        def run(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensors:
            with torch.autocast("cuda", torch.bfloat16, self.autocast):
                log_probs, *logged = function.apply(hidden, weight, None, labels, 1.0, 32768, None, 1.0, self.outputs)
            return -log_probs.mean() if self.is_mean else log_probs, *(
                each.detach() for each in logged if each is not None
            )

        return run


TRAINERS = {
    "SFT": Trainer(("entropy", "is_top1"), is_mean=True),
    "GRPO, RLOO": Trainer(("entropy",)),
    "DPO": Trainer(("entropy", "mean_logits", "is_top1")),
    "KTO": Trainer(("entropy", "mean_logits")),
    "SFT, autocast": Trainer(("entropy", "is_top1"), is_mean=True, autocast=True),
    "SFT, frozen head": Trainer(("entropy", "is_top1"), is_mean=True, is_frozen=True),
    "GRPO, frozen head": Trainer(("entropy",), is_frozen=True),
}
DISTILLATIONS = {"distillation, KL": 0.0, "distillation, reverse KL": 1.0}  # with their β
