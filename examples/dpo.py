"""Direct preference optimisation of a LoRA on the frozen head. Run with `python -m examples.dpo`."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.tiny_model import language_model, random_tokens, train

BETA, RANK, ALPHA = 0.1, 8, 32


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, RANK, bias=False, device=base.weight.device)
        self.up = nn.Linear(RANK, base.out_features, bias=False, device=base.weight.device)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.base(hidden) + self.up(self.down(hidden)) * (ALPHA / RANK)


def sequence_log_probs(model: nn.Module, tokens: Tensor, is_answer: Tensor) -> Tensor:
    log_probs = F.log_softmax(model(tokens)[:, :-1].float(), -1)
    return (log_probs.gather(-1, tokens[:, 1:, None]).squeeze(-1) * is_answer[:, 1:]).sum(-1)


class DPO(nn.Module):
    def __init__(self, model: nn.Sequential) -> None:
        super().__init__()
        self.reference = copy.deepcopy(model).requires_grad_(False)
        self.policy = nn.Sequential(*model[:-1], LoRA(model[-1]))

    def forward(self, tokens: Tensor, is_answer: Tensor) -> Tensor:
        """The first half of the batch is preferred to the second."""
        with torch.no_grad():
            before = sequence_log_probs(self.reference, tokens, is_answer)
        chosen, rejected = (sequence_log_probs(self.policy, tokens, is_answer) - before).chunk(2)
        return -F.logsigmoid(BETA * (chosen - rejected)).mean()


def main(fused: bool = True) -> list[float]:
    torch.manual_seed(0)
    tokens = random_tokens(8, 24)
    is_answer = (torch.arange(24, device=tokens.device) >= 8).expand(8, 24)
    return train(DPO(language_model(32)), lambda: (tokens, is_answer), fused)


if __name__ == "__main__":
    main()
