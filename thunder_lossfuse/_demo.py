"""Trains a small language model with the executor and in eager PyTorch, and compares the two."""

import copy
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn

from thunder_lossfuse import explain, lossfuse_ex  # first, for its error if Thunder does not load

# isort: split
import thunder

from thunder_lossfuse._kernels import why_unavailable
from thunder_lossfuse._thunder import nvfuser

_STEPS = 8
_TOLERANCE = 1e-4


class _LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.embedding(tokens).tanh())
        return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1), label_smoothing=0.1)


@dataclass
class _Run:
    losses: list[float]
    milliseconds: float  # median of a step
    peak_mebibytes: float


def _train(model: nn.Module, forward: Callable[..., torch.Tensor], tokens: torch.Tensor) -> _Run:
    labels = tokens.roll(-1, dims=1)
    labels[:, -1] = -100
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses, seconds = [], []
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(_STEPS):
        start = time.perf_counter()
        loss = forward(tokens, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the GPU
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if tokens.is_cuda else 0
    return _Run(losses, 1000 * statistics.median(seconds), peak / 2**20)


def _installed(device: torch.device) -> list[tuple[str, str]]:
    return [
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        ("Thunder", metadata.version("lightning-thunder")),
        ("GPU", torch.cuda.get_device_name() if torch.cuda.is_available() else "none"),
        ("Triton", why_unavailable(device) or metadata.version("triton")),
        ("nvFuser", nvfuser.why_unavailable() or str(thunder.get_executor(nvfuser.NVFUSER).version)),
    ]


def run() -> int:
    """Returns the exit status."""
    on_gpu = torch.cuda.is_available()
    device, vocabulary, length = ("cuda", 32768, 1024) if on_gpu else ("cpu", 2048, 64)
    print(tabulate(_installed(torch.device(device)), tablefmt="plain", disable_numparse=True), end="\n\n")

    torch.manual_seed(0)
    model = _LanguageModel(vocabulary).to(device)
    reference = copy.deepcopy(model)
    tokens = torch.randint(vocabulary, (4, length), device=device)
    compiled = thunder.jit(model, executors=[lossfuse_ex, *thunder.get_default_executors()])
    eager, ours = _train(reference, reference, tokens), _train(model, compiled, tokens)

    curves = zip(range(1, _STEPS + 1), eager.losses, ours.losses, strict=True)
    print(tabulate(curves, headers=("step", "eager loss", "lossfuse loss"), floatfmt=".6f"), end="\n\n")
    print(explain(compiled), end="\n\n")
    if on_gpu:
        costs = [(name, run.milliseconds, run.peak_mebibytes) for name, run in (("eager", eager), ("lossfuse", ours))]
        print(tabulate(costs, headers=("", "ms a step", "peak MiB"), floatfmt=".1f"), end="\n\n")

    difference = (torch.tensor(ours.losses) / torch.tensor(eager.losses) - 1).abs().max().item()
    agrees = difference <= _TOLERANCE
    print(f"The losses {'agree' if agrees else 'DISAGREE'}: the largest relative difference is {difference:.1e}.")
    return 0 if agrees else 1
