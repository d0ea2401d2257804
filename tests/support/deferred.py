"""Models and checks for `defer_logits`."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.support.helpers import assert_matches_eager
from thunder_lossfuse import defer_logits, explain

CLASSES = 43


class Layer(nn.Module):
    """A head that is given its parameters, so that one function serves each dtype."""

    def forward(self, hidden, weight, bias=None):
        return F.linear(hidden, weight, bias)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, how):
        return how(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2, None


def deferred_layer(**options):
    return defer_logits(layer := Layer(), head=layer, **options)


def on_head(program, cast=lambda logits: logits):
    """Turns a program of logits and labels into one for `check`."""
    return lambda head, hidden, weight, bias, labels: program(cast(head(hidden, weight, bias)), labels)


def is_fused(model):
    return "linear" in explain(model) and "whole" not in explain(model)


def check(program, *args, whole=None, steps=1, budget=None, scale=1.0, norm=2):
    """`program(head, *args)` has eager's values and gradients, and is fused unless `whole` gives the reason."""
    head = deferred_layer(memory_budget=budget)
    for _ in range(steps):
        assert_matches_eager(
            lambda *given: program(head, *given), lambda *given: program(Layer(), *given), *args, scale=scale, norm=norm
        )
        assert whole in explain(head) if whole else is_fused(head), explain(head)
    return head


class NanoGpt(nn.Module):
    def __init__(self, tied=True, bias=False):
        super().__init__()
        self.embedding, self.body = nn.Embedding(CLASSES, 16), nn.Linear(16, 16)
        self.lm_head = nn.Linear(16, CLASSES, bias)
        self.lm_head.weight = self.embedding.weight if tied else self.lm_head.weight

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.body(self.embedding(input_ids)).tanh())
        return logits, None if labels is None else F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))


def qwen(tied=False, layers=1, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(
        vocab_size=CLASSES, num_hidden_layers=layers, tie_word_embeddings=tied, use_cache=False, **sizes | settings
    )
    return transformers.Qwen2ForCausalLM(config)


def twins(model):
    """The model under `defer_logits`, and a copy that is not."""
    eager = copy.deepcopy(model)
    return defer_logits(model), eager


def tokens(*shape):
    return torch.randint(CLASSES, shape or (4, 6))


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}
