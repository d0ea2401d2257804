"""A checkpoint's second run of a deferred head saves what its first did."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.soak.deferred_programs import selective
from tests.support import readers
from tests.support.deferred import CLASSES, Layer, deferred_layer, gradients, is_fused, tokens, twins
from tests.support.heads import flat_loss, head_inputs, step
from thunder_lossfuse import defer_logits, explain

pytestmark = [pytest.mark.usefixtures("eager_device"), pytest.mark.filterwarnings("ignore:thunder_lossfuse")]

PROGRAMS = {
    "a log-probability": lambda z, y: readers.log_probs(z, y).sum(),
    "an entropy": lambda z, y: readers.entropy(z).sum(),
    "a soft cap": lambda z, y: flat_loss(3 * (z / 3).tanh(), y),
    "a sum over a tensor": lambda z, y: flat_loss(z, y, reduction="sum") / (y >= 0).sum(),
    "z-loss": lambda z, y: readers.z_loss(z, y)[0],
}
KINDS = {
    "plain": {},
    "selective": {"context_fn": selective("mm", "addmm")},
    "keeping small results": {"context_fn": selective("sum", "div", "_to_copy")},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_two_checkpoints_around_the_head_and_its_reader(name, kind):
    def loss(head, hidden, weight):
        def part(states, labels):
            return PROGRAMS[name](head(states, weight), labels)

        pairs = zip(hidden.chunk(2), labels.chunk(2), strict=True)
        return sum(checkpoint(part, *each, use_reentrant=False, **KINDS[kind]) for each in pairs)

    (hidden, weight, _, labels), head = head_inputs((4, 5)), deferred_layer()
    expected = step(loss, Layer(), hidden, weight)
    for _ in range(2):
        torch.testing.assert_close(step(loss, head, hidden, weight), expected, rtol=1e-4, atol=1e-5)
        assert is_fused(head)


def test_gemma_2():
    def result(model):
        checkpoint(lambda: model(ids, labels=ids).loss, use_reentrant=False).backward()
        return gradients(model)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Gemma2Config(vocab_size=CLASSES, num_hidden_layers=1, head_dim=8, use_cache=False, **sizes)
    models, ids = twins(transformers.Gemma2ForCausalLM(config)), tokens()
    torch.testing.assert_close(*map(result, models))
    assert "soft cap" in explain(models[0]) and is_fused(models[0])


def test_the_gradient_of_logits_beside_a_checkpoint():
    def result(head):
        logits = head(hidden, weight)
        other = checkpoint(
            lambda states: PROGRAMS["a soft cap"](head(states, weight), labels), hidden, use_reentrant=False
        )
        return torch.autograd.grad(flat_loss(logits, labels) + other, [logits, hidden])

    hidden, weight, _, labels = head_inputs((4, 5))
    torch.testing.assert_close(result(deferred_layer()), result(Layer()))


def test_a_checkpoint_inside_the_head():
    class Head(nn.Linear):
        def forward(self, hidden):
            return checkpoint(super().forward, hidden, use_reentrant=False)

    (hidden, *_, labels), head = head_inputs((4, 5)), Head(16, CLASSES)
    expected = step(lambda states: flat_loss(head(states), labels), hidden)
    defer_logits(head, head=head)
    torch.testing.assert_close(step(lambda states: flat_loss(head(states), labels), hidden), expected)
    assert "a checkpoint begins inside the head" in explain(head)
