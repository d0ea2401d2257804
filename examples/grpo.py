"""Group-relative policy optimisation with an entropy bonus. Run with `python -m examples.grpo`."""

import torch
from torch import Tensor, nn

from examples.tiny_model import language_model, random_tokens, train
from thunder_lossfuse import functional

TEMPERATURE, CLIP, ENTROPY_BONUS = 0.7, 0.2, 0.01


class GRPO(nn.Module):
    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, tokens: Tensor, old_log_probs: Tensor, advantages: Tensor) -> Tensor:
        logits = self.policy(tokens)[:, :-1].float() / TEMPERATURE
        log_probs = logits.gather(-1, tokens[:, 1:, None]).squeeze(-1) - logits.logsumexp(-1)
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        ratio = (log_probs - old_log_probs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        return -(gain + ENTROPY_BONUS * entropy).mean()


def main(fused: bool = True) -> list[float]:
    torch.manual_seed(0)
    policy, tokens = language_model(32), random_tokens(8, 24)  # a group of completions
    rewards = (tokens % 2).float().mean(-1, keepdim=True)
    advantages = (rewards - rewards.mean()) / rewards.std()
    with torch.no_grad():  # outside compiled code, `functional` does without the logits too
        hidden, head = policy[:-1](tokens[:, :-1]), policy[-1]
        old_log_probs = functional.linear_log_probs(
            hidden, head.weight, tokens[:, 1:], linear_bias=head.bias, temperature=TEMPERATURE
        )
    return train(GRPO(policy), lambda: (tokens, old_log_probs, advantages), fused)


if __name__ == "__main__":
    main()
