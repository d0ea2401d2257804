"""Group-relative policy optimisation with an entropy bonus. Run with `python -m examples.grpo`."""

import torch
from torch import Tensor, nn

from examples.tiny_model import language_model, random_tokens, train
from thunder_lossfuse import functional

CLIP, ENTROPY_BONUS = 0.2, 0.01


class GRPO(nn.Module):
    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, tokens: Tensor, temperatures: Tensor, old_log_probs: Tensor, advantages: Tensor) -> Tensor:
        logits = self.policy(tokens)[:, :-1].float() / temperatures
        rows = zip(logits, tokens[:, 1:, None])  # noqa: B905, as Thunder's zip takes no `strict`
        log_probs = torch.stack([row.log_softmax(-1).gather(-1, labels).squeeze(-1) for row, labels in rows])
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        ratio = (log_probs - old_log_probs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        return -(gain + ENTROPY_BONUS * entropy).mean()


def main(fused: bool = True) -> list[float]:
    torch.manual_seed(0)
    policy, tokens = language_model(32), random_tokens(4, 24)  # a group of completions
    temperatures = torch.linspace(0.6, 1.0, len(tokens), device=tokens.device).view(-1, 1, 1)  # one for each
    rewards = (tokens % 2).float().mean(-1, keepdim=True)
    advantages = (rewards - rewards.mean()) / rewards.std()
    with torch.no_grad():  # outside compiled code, `functional` does without the logits too
        hidden, head = policy[:-1](tokens[:, :-1]), policy[-1]
        old = functional.linear_statistics(
            hidden, head.weight, tokens[:, 1:], entropy=True, linear_bias=head.bias, temperature=temperatures
        )
    print(f"the sampler's entropy: {old.entropy.mean():.4f}")
    return train(GRPO(policy), lambda: (tokens, temperatures, old.log_probs, advantages), fused)


if __name__ == "__main__":
    main()
