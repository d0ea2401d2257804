"""Distillation from a teacher's likeliest classes, found once. Run with `python -m examples.stored_top_k`."""

import torch
from torch import Tensor, nn

from examples.tiny_model import language_model, random_tokens, train
from thunder_lossfuse import functional

CLASSES_KEPT = 16


class Distillation(nn.Module):
    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student = student

    def forward(self, tokens: Tensor, classes: Tensor, log_p: Tensor) -> Tensor:
        log_q = self.student(tokens).float().log_softmax(-1).gather(-1, classes)
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


def main(fused: bool = True) -> list[float]:
    torch.manual_seed(0)
    tokens, teacher = random_tokens(8, 24), language_model(96)
    with torch.no_grad():
        hidden, head = teacher[:-1](tokens), teacher[-1]
        stored = functional.linear_statistics(hidden, head.weight, top_k=CLASSES_KEPT, linear_bias=head.bias)
    log_p = stored.top_log_probs.log_softmax(-1)
    return train(Distillation(language_model(32)), lambda: (tokens, stored.top_classes, log_p), fused)


if __name__ == "__main__":
    main()
