"""A long training run follows eager's loss curve, and its memory stays flat."""

import copy
import gc
import re
import resource

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from thunder_lossfuse import LossFuseExecutor, explain, functional

STEPS, SETTLED = 1000, 200
CLASSES, WIDTH, TOKENS = 50257, 256, 4096
MIB = 2**20

pytestmark = [pytest.mark.gpu, pytest.mark.extended]


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))

    def hidden(self, tokens):
        return self.layers(self.embedding(tokens))


def cross_entropy(model, tokens, labels):
    return F.cross_entropy(model.head(model.hidden(tokens)).float(), labels)


def z_loss(model, tokens, labels):
    logits = model.head(model.hidden(tokens)).float()
    return F.cross_entropy(logits, labels) + 1e-3 * logits.logsumexp(-1).square().mean()


def _jitted(function, *args, **settings):
    return thunder.jit(function, executors=[LossFuseExecutor(*args, **settings), *thunder.get_default_executors()])


def _from_logits(model, tokens, labels):
    return functional.cross_entropy(model.head(model.hidden(tokens)), labels)


# The program in eager, ours, and what `explain` must say of it.
WAYS = {
    "linear": (cross_entropy, lambda: _jitted(cross_entropy), "linear, .*Triton"),
    "budget": (cross_entropy, lambda: _jitted(cross_entropy, memory_budget=64 * MIB), "linear, .*Triton"),
    "readout": (z_loss, lambda: _jitted(z_loss), "linear, .*logsumexp.*Triton"),
    "nvfuser": (cross_entropy, lambda: _jitted(cross_entropy, "nvfuser"), "nvFuser"),
    "functional": (cross_entropy, lambda: _from_logits, None),
}


def _batches():
    """Zipf's law for the tokens, two likely successors for each, and a new share of ignored labels at each step."""
    torch.manual_seed(1)
    frequencies, successors = 1 / torch.arange(1, CLASSES + 1), torch.randint(CLASSES, (CLASSES, 2))
    for _ in range(STEPS):
        tokens = torch.multinomial(frequencies, TOKENS, replacement=True)
        labels = successors[tokens, torch.randint(2, (TOKENS,))]
        yield tokens, labels.masked_fill(torch.rand(TOKENS) < 0.9 * torch.rand(()), -100)


def _train(model, loss_of):
    """For each step: the loss; the bytes held after it, at its peak, and reserved; and the host's peak."""
    optimizer, rows = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True), []
    for tokens, labels in _batches():
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model, tokens, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stats, host = torch.cuda.memory_stats(), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        names = "requested_bytes.all.current", "requested_bytes.all.peak", "reserved_bytes.all.current"
        rows.append([loss.item(), *(stats[name] for name in names), host])
    return torch.tensor(rows, dtype=torch.float64, device="cpu").T


@pytest.mark.parametrize(
    "way", [pytest.param(name, marks=[pytest.mark.nvfuser] * (name == "nvfuser")) for name in WAYS]
)
def test_a_thousand_steps(way, record_property):
    in_eager, make_ours, explained = WAYS[way]
    gc.collect()
    with torch.device("cuda"):
        model, ours = LanguageModel(), make_ours()
        reference = copy.deepcopy(model)
        curve, held, peak, reserved, host = _train(model, ours)
        expected = _train(reference, in_eager)[0]
    figures = {
        "first and last loss": (expected[0].item(), expected[-1].item()),
        "largest relative difference": (curve / expected - 1).abs().max().item(),
        "peak and reserved MiB": (peak.max().item() / MIB, reserved[-1].item() / MIB),
        "growth of held MiB": (held[SETTLED:].max() - held[SETTLED]).item() / MIB,
        "growth of peak MiB": (peak[SETTLED:].max() - peak[:SETTLED].max()).item() / MIB,
        "growth of reserved MiB": (reserved[-1] - reserved[SETTLED]).item() / MIB,
        "growth of host MiB": (host[-1] - host[SETTLED]).item() / MIB,
    }
    record_property("figures", figures)
    assert expected[-1] < expected[0] / 2 and figures["largest relative difference"] < 0.01, figures
    assert figures["growth of held MiB"] == 0 and figures["growth of host MiB"] < 16, figures
    # A later step may have a few more labels than any before it.
    assert figures["growth of peak MiB"] < 0.02 * peak.max() / MIB, figures
    assert figures["growth of reserved MiB"] < 0.02 * peak.max() / MIB, figures
    assert explained is None or re.search(explained, explain(ours))
