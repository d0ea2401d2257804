"""The post-training workloads, which start from hidden states, and the libraries' nearest equivalents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F

from benchmarks.heads import Head, libraries, loss
from benchmarks.workloads import Function, Tensors
from thunder_lossfuse import functional

TEMPERATURE = 2.0


@dataclass(frozen=True)
class Objective:
    head: Head
    description: str
    function: Function  # of the hidden states, the weight, the labels, and the teacher's hidden states and weight
    in_functional: Function
    libraries: Callable[[], dict[str, Function]]
    teacher_width: int | None = None

    def inputs(self) -> Tensors:
        own = self.head.inputs()
        if self.teacher_width is None:
            return own
        shapes = [(size, self.teacher_width) for size in (self.head.tokens, self.head.classes)]
        hidden, weight = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
        return *own, hidden, 0.02 * weight


def _log_probs(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.log_softmax(F.linear(hidden, weight).float(), -1).gather(-1, labels[:, None]).squeeze(-1)


def _log_prob_libraries() -> dict[str, Function]:
    compiled = torch.compile(partial(_negated, loss), dynamic=False)  # it runs this spelling faster
    return {"torch.compile, cross_entropy": compiled} | {
        name: partial(_negated, each) for name, each in libraries().items()
    }


def _negated(cross_entropy: Function, *args: torch.Tensor) -> torch.Tensor:
    return -cross_entropy(*args, reduction="none")


def _weighted(cross_entropy: Function) -> Function:
    def mean(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        token_weights = 0.5 + labels.float() / weight.shape[0]
        return (cross_entropy(hidden, weight, labels, reduction="none") * token_weights).sum() / token_weights.sum()

    return mean


def _distillation(hidden: torch.Tensor, weight: torch.Tensor, _: torch.Tensor, *teacher: torch.Tensor) -> torch.Tensor:
    log_q = F.log_softmax(F.linear(hidden, weight).float() / TEMPERATURE, -1)
    log_p = F.log_softmax(F.linear(*teacher).float() / TEMPERATURE, -1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def _distillation_libraries() -> dict[str, Function]:
    """A Jensen-Shannon divergence with beta=0 is the KL divergence."""
    in_triton = import_module("liger_kernel.transformers").LigerFusedLinearJSD(0.0, temperature=TEMPERATURE)
    compiled = import_module("liger_kernel.chunked_loss").LigerFusedLinearJSDLoss(0.0, 1.0, 0.0, -100, TEMPERATURE)
    return {
        "Liger": lambda hidden, weight, labels, *teacher: in_triton(hidden, weight, *teacher, None),
        "Liger, chunked loss": lambda hidden, weight, labels, *teacher: compiled(hidden, weight, *teacher, labels),
    }


OBJECTIVES = [
    Objective(
        Head("logprobs-qwen", 16384, 896, 151936),
        "`log_softmax(linear(h, w)).gather(labels)`, with a random upstream gradient",
        _log_probs,
        functional.linear_log_probs,
        _log_prob_libraries,
    ),
    Objective(
        Head("logprobs-lora", 8192, 1536, 151936, trains=(True, False)),
        "the same with a frozen head",
        _log_probs,
        functional.linear_log_probs,
        _log_prob_libraries,
    ),
    Objective(
        Head("logprobs-ref", 16384, 1024, 151936, trains=(False, False)),
        "the same with no gradient",
        _log_probs,
        functional.linear_log_probs,
        _log_prob_libraries,
    ),
    Objective(
        Head("weighted-lora", 8192, 1536, 151936, trains=(True, False)),
        "a mean of `cross_entropy` with a weight for each token, and a frozen head",
        _weighted(loss),
        _weighted(functional.linear_cross_entropy),
        dict,
    ),
    Objective(
        Head("distill-qwen", 8192, 896, 151936),
        "`kl_div` of two linear layers at temperature 2; the teacher's H is 3584",
        _distillation,
        lambda hidden, weight, _, *teacher: functional.linear_kl_div(hidden, weight, *teacher, temperature=TEMPERATURE),
        _distillation_libraries,
        teacher_width=3584,
    ),
]
