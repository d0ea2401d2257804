"""CLIP's loss: both directions of one similarity matrix, with a learned scale.

Run with `python -m examples.contrastive`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import tiny_model
from examples.tiny_model import train

BATCH, WIDTH = 256, 32


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image_tower, self.text_tower = nn.Linear(48, WIDTH), nn.Linear(24, WIDTH)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, images: Tensor, texts: Tensor) -> Tensor:
        images, texts = F.normalize(self.image_tower(images), dim=-1), F.normalize(self.text_tower(texts), dim=-1)
        logits = images @ texts.T * self.log_scale.exp()
        pairs = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def main(fused: bool = True) -> list[float]:
    torch.manual_seed(0)
    images = torch.randn(BATCH, 48)
    batch = images.to(tiny_model.DEVICE), (images[:, :24] + 0.3 * torch.randn(BATCH, 24)).to(tiny_model.DEVICE)
    return train(TwoTowers().to(tiny_model.DEVICE), lambda: batch, fused, learning_rate=0.1)


if __name__ == "__main__":
    main()
