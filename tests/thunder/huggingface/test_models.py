"""Unedited Hugging Face models through thunderfx."""

import copy

import pytest
import torch
import transformers

from tests.support.helpers import assert_loss_is_fused, compiled_with_lossfuse, operators
from thunder_lossfuse import explain

# The openings of Pride and Prejudice and of Moby-Dick.
TEXTS = [
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife.",
    "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in my purse, and "
    "nothing particular to interest me on shore, I thought I would sail about a little.",
]


@pytest.mark.slow
@pytest.mark.extended
def test_pretrained_bert_on_masked_text():
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.BertForMaskedLM.from_pretrained(name).eval()
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    tokens = batch["input_ids"]
    is_masked = (torch.rand(tokens.shape) < 0.2) & ~torch.isin(tokens, torch.tensor(tokenizer.all_special_ids))
    batch.update(input_ids=tokens.masked_fill(is_masked, tokenizer.mask_token_id), labels=tokens.where(is_masked, -100))

    compiled = compiled_with_lossfuse(model, "thunderfx")
    loss, expected = compiled(**batch).loss, model(**batch).loss
    assert 0 < expected < 5  # a model that has not learnt English scores log(30522) = 10.3
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    parameters = list(model.parameters())
    for ours, eagers in zip(*(torch.autograd.grad(each, parameters) for each in (loss, expected)), strict=True):
        # The floor is for the attention's key biases, whose true gradient is 0.
        assert (ours - eagers).norm() <= 1e-3 * eagers.norm() + 1e-6
    assert operators(compiled) == ["cross_entropy"] and "the logits are returned" in explain(compiled)


def test_bert_from_its_config_follows_eagers_loss_curve(gpu):
    config = transformers.BertConfig(num_hidden_layers=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = transformers.BertForMaskedLM(config).cuda()
    # Few distinct tokens, so that there is something to learn in 20 steps.
    tokens = torch.randint(1000, 1100, (20, 8, 128), device="cuda")
    is_masked = torch.rand(tokens.shape, device="cuda") < 0.15
    batches = list(zip(tokens.masked_fill(is_masked, 103), tokens.where(is_masked, -100), strict=True))

    def train(model, forward):
        optimizer, curve = torch.optim.AdamW(model.parameters(), lr=2e-4), []
        for input_ids, labels in batches:
            loss = forward(input_ids=input_ids, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.item())
        return curve

    reference = copy.deepcopy(model)
    compiled = compiled_with_lossfuse(model, "thunderfx")
    curve, expected = train(model, compiled), train(reference, reference)
    assert expected[-1] < expected[0] - 3
    assert curve == pytest.approx(expected, rel=1e-3)
    assert operators(compiled) == ["cross_entropy"]
    assert_loss_is_fused(compiled)
