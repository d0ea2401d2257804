"""Direct preference optimisation. Run with `python -m examples.dpo`."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.tiny_model import language_model, random_tokens, train

BETA = 0.1


def sequence_log_probs(model: nn.Module, tokens: Tensor, is_answer: Tensor) -> Tensor:
    log_probs = F.log_softmax(model(tokens)[:, :-1].float(), -1)
    return (log_probs.gather(-1, tokens[:, 1:, None]).squeeze(-1) * is_answer[:, 1:]).sum(-1)


class DPO(nn.Module):
    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy, self.reference = policy, copy.deepcopy(policy).requires_grad_(False)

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
