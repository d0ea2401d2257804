"""The workloads that start from hidden states, and the peers' ways to compute them."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F

from benchmarks.workloads import Function, Tensors, random_labels

_TRL_CLASSES = 32768  # of a chunk, as its trainers choose


@dataclass(frozen=True)
class Head:
    name: str
    tokens: int
    width: int
    classes: int
    ignored: float = 0.0
    autocast: torch.dtype | None = None  # of fp32 operands; without it they are bf16
    trains: tuple[bool, bool] = (True, True)  # the hidden states, and the weight

    def inputs(self, times: int = 1) -> Tensors:
        torch.manual_seed(0)
        random = partial(torch.randn, dtype=torch.float32 if self.autocast else torch.bfloat16, device="cuda")
        hidden, weight = random(times * self.tokens, self.width), 0.02 * random(self.classes, self.width)
        labels = random_labels(hidden.shape[:1], self.classes, self.ignored)
        return hidden.requires_grad_(self.trains[0]), weight.requires_grad_(self.trains[1]), labels

    def as_called(self, function: Function) -> Function:
        return torch.autocast("cuda", self.autocast)(function) if self.autocast else function

    def loss_scale(self) -> torch.Tensor | None:
        return torch.tensor(65536.0, device="cuda") if self.autocast is torch.float16 else None

    def bare_gemms(self, inputs: Tensors) -> tuple[Function, Tensors]:
        """Returns the products that any head needs, on the rows that count, and their operands.

        The vocabulary is padded and the results have their memory, so that nothing else takes time.
        """
        hidden, weight = (each.detach().to(self.autocast or each.dtype) for each in inputs[:2])
        states, weight = hidden[inputs[2] >= 0], F.pad(weight, (0, 0, 0, -self.classes % 128))
        logits, for_states, for_weight = states @ weight.T, torch.empty_like(states), torch.empty_like(weight)

        def products(states: torch.Tensor) -> torch.Tensor:
            torch.mm(states, weight.T, out=logits)
            if self.trains[0]:
                torch.mm(logits, weight, out=for_states)
            if self.trains[1]:
                torch.mm(logits.T, states, out=for_weight)
            return logits

        return products, (states,)


HEADS = [
    Head("lce-llama3", 8192, 4096, 128256),
    Head("lce-sft", 8192, 4096, 128256, ignored=0.5),
    Head("lce-qwen", 16384, 896, 151936),
    Head("lce-gpt2", 16384, 768, 50257),
    Head("lce-bert", 16384, 768, 30522, ignored=0.85),
    Head("lce-nanogpt", 12288, 768, 50304),
    Head("lce-gemma-270m", 8192, 640, 262144),
    Head("lce-sft-1b", 8192, 2048, 128256, ignored=0.5),
    Head("lce-short", 1024, 2048, 128256, ignored=0.3),
    Head("lce-bf16-autocast", 12288, 768, 50304, autocast=torch.bfloat16),
    Head("lce-fp16-autocast", 12288, 768, 50304, autocast=torch.float16),
]


def loss(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, reduction: str = "mean") -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction=reduction)


def libraries() -> dict[str, Function]:
    """Each takes the arguments of `loss`, in bf16."""
    liger = import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    found = {
        "Liger": liger,
        "Liger, large chunks": partial(liger, chunk_mem_const=32),
        "cut-cross-entropy": import_module("cut_cross_entropy").linear_cross_entropy,
        "TRL": partial(_in_trl, import_module("trl.kernels").ChunkedLogProbFunction),
    }
    if hasattr(F, "linear_cross_entropy"):
        found["linear_cross_entropy"] = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    return found


def _in_trl(
    head: torch.autograd.Function,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    reduction: str = "mean",
) -> torch.Tensor:
    """With none of its logged statistics. As its trainers do, a mean leaves the ignored rows out beforehand."""
    if reduction == "mean":
        is_kept = labels >= 0
        hidden, labels = hidden[is_kept], labels[is_kept]
    losses = -head.apply(hidden, weight, None, labels, 1.0, _TRL_CLASSES, None, 1.0, (), None, None)[0]
    return losses.mean() if reduction == "mean" else losses
