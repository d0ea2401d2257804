"""A full softmax over items, with the log-Q correction and each user's history masked.

Run with `python -m examples.recommender`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import tiny_model
from examples.tiny_model import train

ITEMS, WIDTH, HISTORY, TEMPERATURE = 2000, 32, 10, 0.5


class Recommender(nn.Module):
    def __init__(self, popularity: Tensor) -> None:
        super().__init__()
        self.items, self.user = nn.Embedding(ITEMS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("log_q", popularity.log())

    def forward(self, history: Tensor, next_item: Tensor) -> Tensor:
        users = self.user(self.items(history).mean(1))
        scores = users @ self.items.weight.T / TEMPERATURE - self.log_q
        return F.cross_entropy(scores.scatter(-1, history, -math.inf), next_item)


def main(fused: bool = True) -> list[float]:
    torch.manual_seed(0)
    popularity = F.normalize(1 / torch.arange(10.0, 10 + ITEMS), p=1, dim=0)
    items = popularity.expand(64, -1).multinomial(HISTORY + 1).to(tiny_model.DEVICE)  # none twice for one user
    batch = items[:, :-1].contiguous(), items[:, -1].contiguous()
    return train(Recommender(popularity).to(tiny_model.DEVICE), lambda: batch, fused, learning_rate=0.2)


if __name__ == "__main__":
    main()
