"""Tiny instances of transformers' language models. `make test-models` runs them all."""

import pytest
import torch

from tests.support import tiny_models
from tests.support.deferred import gradients
from tests.support.helpers import extended
from thunder_lossfuse import defer_logits, explain

# Plain; Conv1D layers; a soft cap; a scale; experts; a transform and a bias; two ways to add a bias later; and T5.
SAMPLE = [
    *(f"causal-{name}" for name in ("llama", "gpt2", "gemma2", "cohere", "mixtral", "falcon")),
    *("masked-bert", "masked-esm", "seq2seq-bart", "seq2seq-t5"),
]
NOT_FUSED = {"masked-mobilebert": "has not been called"}  # it multiplies by a concatenation of two weights


def _report(model):
    try:
        return explain(model)
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize("case", [each if each in SAMPLE else extended(each) for each in tiny_models.ALL])
@pytest.mark.filterwarnings("ignore")
def test_a_step_is_eagers_and_is_fused(case):
    def step():
        torch.manual_seed(0)
        model.zero_grad()
        output = model(**{name: each.clone() for name, each in batch.items()})
        output.loss.backward()
        return output.loss, gradients(model), output.logits

    if (model := tiny_models.build(case)) is None:
        assert case not in SAMPLE
        pytest.skip("no tiny instance trains in eager")
    batch, names = tiny_models.batch(), list(model.state_dict())
    expected = step()
    defer_logits(model)
    actual, report = step(), _report(model)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert list(model.state_dict()) == names
    assert NOT_FUSED[case] in report if case in NOT_FUSED else " linear" in report and "whole" not in report
