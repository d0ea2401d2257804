"""A stand-in for a language model, and the training loop that the examples share."""

from collections.abc import Callable

import thunder
import torch
from torch import Tensor, nn

from thunder_lossfuse import explain, lossfuse_ex

VOCABULARY = 1000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def language_model(width: int, padding: int = 0) -> nn.Sequential:
    """From tokens to the logits of each next token, and of `padding` more classes."""
    body = nn.Embedding(VOCABULARY, width), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*body, nn.Linear(width, VOCABULARY + padding)).to(DEVICE)


def random_tokens(*shape: int) -> Tensor:
    return torch.randint(VOCABULARY, shape, device=DEVICE)


def train(
    objective: nn.Module, batch: Callable[[], tuple[Tensor, ...]], fused: bool, learning_rate: float = 2.0
) -> list[float]:
    """The loss of each step. `fused` changes one line."""
    loss_of = thunder.jit(objective, executors=[lossfuse_ex, *thunder.get_default_executors()]) if fused else objective
    optimizer = torch.optim.SGD([each for each in objective.parameters() if each.requires_grad], lr=learning_rate)
    losses = []
    for step in range(8):
        loss = loss_of(*batch())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    if fused:
        print(explain(loss_of))
    return losses
