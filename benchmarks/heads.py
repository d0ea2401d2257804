"""The workloads that start from hidden states, and the peers' ways to compute them."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F

from benchmarks.workloads import Function, Tensors, random_labels


@dataclass(frozen=True)
class Head:
    name: str
    tokens: int
    width: int
    classes: int
    ignored: float = 0.0

    def inputs(self, times: int = 1) -> Tensors:
        torch.manual_seed(0)
        hidden = torch.randn(times * self.tokens, self.width, dtype=torch.bfloat16, device="cuda")
        weight = 0.02 * torch.randn(self.classes, self.width, dtype=torch.bfloat16, device="cuda")
        return (
            hidden.requires_grad_(),
            weight.requires_grad_(),
            random_labels(hidden.shape[:1], self.classes, self.ignored),
        )


HEADS = [
    Head("lce-llama3", 8192, 4096, 128256),
    Head("lce-sft", 8192, 4096, 128256, ignored=0.5),
    Head("lce-qwen", 16384, 896, 151936),
    Head("lce-gpt2", 16384, 768, 50257),
    Head("lce-bert", 16384, 768, 30522, ignored=0.85),
]


def loss(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def libraries() -> dict[str, Function]:
    liger = import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    return {
        "Liger": liger,
        "Liger, large chunks": partial(liger, chunk_mem_const=32),
        "cut-cross-entropy": import_module("cut_cross_entropy").linear_cross_entropy,
    }
