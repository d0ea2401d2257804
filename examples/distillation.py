"""Jensen-Shannon distillation from a wider teacher, plus cross-entropy. Run with `python -m examples.distillation`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.tiny_model import VOCABULARY, language_model, random_tokens, train

TEMPERATURE, BETA, SOFT_SHARE = 2.0, 0.3, 0.7


class Distillation(nn.Module):
    def __init__(self, student: nn.Module, teacher: nn.Module) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher.requires_grad_(False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits, counts = self.student(tokens).float(), labels != -100
        log_q = F.log_softmax(logits / TEMPERATURE, -1)
        log_p = F.log_softmax(self.teacher(tokens)[..., :VOCABULARY].float() / TEMPERATURE, -1)
        log_m = torch.stack([log_q + math.log(1 - BETA), log_p + math.log(BETA)]).logsumexp(0)
        of_teacher = F.kl_div(log_m, log_p, reduction="none", log_target=True)
        of_student = F.kl_div(log_m, log_q, reduction="none", log_target=True)
        divergences = (BETA * of_teacher + (1 - BETA) * of_student).sum(-1)
        soft = (divergences * counts).sum() / counts.sum() * TEMPERATURE**2
        hard = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return SOFT_SHARE * soft + (1 - SOFT_SHARE) * hard


def main(fused: bool = True) -> list[float]:
    torch.manual_seed(0)
    tokens = random_tokens(8, 24)
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
    return train(Distillation(language_model(32), language_model(96, padding=24)), lambda: (tokens, labels), fused)


if __name__ == "__main__":
    main()
