"""`compare`, and the command that runs it on a transformers model."""

import copy
import random
import re
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.support import deferred
from tests.support.deferred import Halved
from tests.support.heads import tune
from thunder_lossfuse import compare, defer_logits, explain
from thunder_lossfuse._compare import pretrained
from thunder_lossfuse._deferred.hooks import deferrals
from thunder_lossfuse._deferred.stand_in import DeferredLogits
from thunder_lossfuse.functional import deferred_linear

pytestmark = pytest.mark.usefixtures("eager_device")
CLASSES, ROWS = 2000, 256


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(CLASSES, 8, max_norm=1.0), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.lm_head, self.tokens = nn.Linear(8, CLASSES), torch.randint(CLASSES, (ROWS,))

    def forward(self, change=lambda logits: logits):
        noise = random.random() + np.random.rand()
        return F.cross_entropy(change(self.lm_head(self.body(self.tokens) * noise)), self.tokens)


def differences(table):
    return map(float, re.search(r"loss differs by (\S+), and the gradients by (\S+)\.", table).groups())


def peak(table, name):
    return float(re.search(rf"{name} +[\d.]+ ms +([\d.]+) MiB", table)[1]) * 2**20


@pytest.mark.parametrize("takes_model", [False, True])
def test_the_table(takes_model, monkeypatch):
    tune(monkeypatch, chunk_rows=16)
    model = Model()
    table = compare(model, (lambda given: given()) if takes_model else lambda: model())
    assert peak(table, "lossfuse") < ROWS * CLASSES * 4 < peak(table, "eager")
    assert all(difference < 1e-5 for difference in differences(table))  # so the dropout was the same
    assert re.search(r"cross_entropy +test_compare.py:\d+ +1 +linear", table) and f"{ROWS} × 8 × {CLASSES}" in table


def test_a_difference_shows():
    def halved_if_deferred(logits):
        return Halved.apply(logits, torch.clone) if isinstance(logits, DeferredLogits) else logits

    model = Model()
    with pytest.warns(UserWarning, match="made whole"):
        of_loss, of_grads = differences(compare(model, lambda: model(halved_if_deferred)))
    assert of_loss < 1e-6 and of_grads == pytest.approx(0.5)


@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize("raises", [False, True])
def test_everything_is_left_as_it_was(is_deferred, raises):
    model, temperature, calls = Model(), torch.tensor(2.0, requires_grad=True), []
    if is_deferred:
        defer_logits(model, memory_budget=10**6)
    model(lambda logits: logits / temperature).backward()
    model.eval()
    model.body[0].weight.data.mul_(3)
    model.body[1].weight.grad = None
    trained, report = [temperature, *model.parameters()], is_deferred and explain(model)
    grads, values = [own.grad for own in trained], copy.deepcopy((model.state_dict(), [own.grad for own in trained]))

    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        return random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def step():
        calls.append(model.train())
        if raises and len(calls) == 4:
            raise KeyError
        return model(lambda logits: logits / temperature)

    expected, _ = (seed(), draw())[1], seed()
    with pytest.raises(KeyError) if raises else nullcontext():
        compare(model, step)
    assert draw() == expected and not any(module.training for module in model.modules())
    assert all(own.grad is grad for own, grad in zip(trained, grads, strict=True))
    torch.testing.assert_close((model.state_dict(), grads), values, rtol=0, atol=0)
    assert [own.memory_budget for _, own in deferrals(model)] == [10**6] * is_deferred
    assert not is_deferred or explain(model) == report
    assert isinstance(model.lm_head(torch.zeros(4, 8)), DeferredLogits) == is_deferred


def test_eager_out_of_memory(eager_device):
    def too_large_in_eager(logits):
        if not isinstance(logits, DeferredLogits):
            if eager_device == "cuda":
                logits.new_empty(2**42)
            raise torch.OutOfMemoryError
        return logits

    model = Model()
    table = compare(model, lambda: model(too_large_in_eager))
    assert re.search("eager +out of memory", table) and "as eager ran out of memory" in table
    assert peak(table, "lossfuse") > 0 and "cross_entropy" in table


def test_a_step_with_deferred_linear_needs_no_head(monkeypatch):
    tune(monkeypatch, chunk_rows=16)
    items, tokens = nn.Embedding(CLASSES, 8), torch.randint(CLASSES, (ROWS,))
    table = compare(items, lambda: F.cross_entropy(deferred_linear(items(tokens), items.weight), tokens))
    assert peak(table, "lossfuse") < ROWS * CLASSES * 4 < peak(table, "eager") and "linear" in table


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: compare(model.forward, model), TypeError, "takes a torch.nn.Module"),
        (lambda model: compare(model, model()), TypeError, "a function"),
        (lambda model: compare(model, lambda: model().item()), TypeError, "must return its loss"),
        (lambda model: compare(model, lambda: model().detach()), TypeError, "must return its loss"),
        (lambda model: compare(model.body, lambda: model()), ValueError, "finds no head"),
        (lambda model: compare(model, lambda: model(), head="output"), ValueError, "no module 'output'"),
        (lambda model: compare(model, lambda: model.body(model.tokens).sum()), ValueError, "not called the model's"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(model := Model())
    assert not deferrals(model) and all(own.grad is None for own in model.parameters())


def test_the_command_on_a_folder(tmp_path):
    deferred.qwen().save_pretrained(tmp_path)
    command = [sys.executable, "-m", "thunder_lossfuse", tmp_path, "--batch", "2", "--length", "24"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "/16 [" in result.stderr, result.stderr
    assert "2 × 24 random tokens" in result.stdout and all(own < 0.02 for own in differences(result.stdout))
    assert torch.cuda.is_available() or "48 × 16 × 43" in result.stdout  # a GPU leaves so small a head to eager


_SIZES = {"vocab_size": 43, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    "build",
    [
        lambda: transformers.RobertaForMaskedLM(transformers.RobertaConfig(**_SIZES, max_position_embeddings=34)),
        lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**_SIZES, decoder_start_token_id=0)),
    ],
    ids=["masked", "sequence to sequence"],
)
def test_other_kinds_of_model(build, tmp_path, capsys):
    build().save_pretrained(tmp_path)
    assert pretrained.run(str(tmp_path), 1, None) == 0
    assert re.search(r"cross_entropy +modeling_\w+.py:\d+ +1 +linear", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("save", "length", "message"),
    [
        (lambda folder: None, None, "is no model in a folder or on the Hugging Face Hub"),
        (lambda folder: deferred.qwen().config.save_pretrained(folder), None, "is no model in a folder"),
        (lambda folder: transformers.ViTConfig().save_pretrained(folder), None, "is no language model"),
        (lambda folder: deferred.qwen(max_position_embeddings=8).save_pretrained(folder), 9, "at most 8 tokens"),
    ],
    ids=["missing", "no weights", "no vocabulary", "too long"],
)
def test_a_bad_model_gets_one_line(save, length, message, tmp_path, capsys):
    save(folder := tmp_path / "model")
    capsys.readouterr()
    assert pretrained.run(str(folder), None, length) == 1
    printed = capsys.readouterr()
    assert not printed.out and len(printed.err.splitlines()) == 1 and message in printed.err
