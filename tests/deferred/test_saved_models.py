"""A model that an earlier release saved with `torch.save` opens whole, and is still deferred."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support.deferred import is_fused
from thunder_lossfuse import restore_logits
from thunder_lossfuse._platform import torch_internals


@pytest.fixture
def saved():
    return torch.load(Path(__file__).with_name("saved_model_v1.pt"), weights_only=False)


def test_it_gives_the_loss_that_it_gave_then(saved):
    model, tokens = saved["model"], saved["tokens"]
    torch.testing.assert_close(loss := F.cross_entropy(model(tokens), tokens), saved["loss"])
    ours = torch.autograd.grad(loss, list(model.parameters()))
    assert is_fused(model)
    logits = restore_logits(model)(tokens)
    assert type(logits) is torch.Tensor
    torch.testing.assert_close(ours, torch.autograd.grad(F.cross_entropy(logits, tokens), list(model.parameters())))


def test_its_hook_also_runs_after_an_error(saved):
    with pytest.raises(RuntimeError):
        saved["model"][1](torch.zeros(3, 5))
    assert not torch_internals.function_modes()
