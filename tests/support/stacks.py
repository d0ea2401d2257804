"""Trains one small language model under an engine, with and without the fused head."""

import os
import re
import warnings
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_model

from tests.support.heads import peak_bytes
from thunder_lossfuse import explain

CLASSES, ROWS, LENGTH = 2051, 8, 256
STEPS, ACCUMULATED = 3, 2
# On a GPU a chunk would take all of so few rows.
BUDGET = 2**21 if torch.cuda.is_available() else None


def llama(tied=False, classes=CLASSES, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    others = {"tie_word_embeddings": tied, "use_cache": False, "initializer_range": 0.3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=classes, **sizes | others | settings))


def batches(seed=0, count=STEPS * ACCUMULATED):
    generator = torch.Generator("cpu").manual_seed(seed)
    tokens = torch.randint(CLASSES - 3, (count, ROWS, LENGTH), generator=generator, device="cpu")
    return tokens.to(torch.get_default_device())


def dataset(ranks=1):
    return [{"input_ids": row, "labels": row} for row in batches(count=ranks * STEPS * ACCUMULATED).flatten(0, 1).cpu()]


def training_settings(folder):
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": ROWS, "gradient_accumulation_steps": ACCUMULATED}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    return {"output_dir": folder, "optim": "sgd", "learning_rate": 0.5, "logging_steps": 1, **sizes, **quiet}


def logged_losses(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


class Run(NamedTuple):
    losses: torch.Tensor
    updates: torch.Tensor  # of all parameters
    peak: int
    explained: object


def measured(train, parameters, explained):
    """`train` returns the losses, and `parameters` the whole parameters."""

    def flat():
        return torch.cat([each.detach().double().flatten().cpu() for each in parameters()])

    def has_gpu():
        return torch.cuda.is_available() and next(iter(parameters())).is_cuda

    before, losses = flat(), []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "thunder_lossfuse")
        peak = peak_bytes(lambda: losses.extend(map(float, train())), "cuda" if has_gpu() else "cpu")
    return Run(torch.tensor(losses), flat() - before, peak, explained)


def assert_trains_alike(run, tolerance=1e-3, fused_with="linear"):
    """`run(is_fused)` returns a `Run`."""
    eager, ours = run(False), run(True)
    report = explain(ours.explained)
    assert re.search(fused_with, report) and not re.search("whole|fallback", report), report
    assert len(eager.losses) >= STEPS and eager.updates.abs().max() > 1e-3
    torch.testing.assert_close(ours.losses, eager.losses, rtol=tolerance / 10, atol=1e-5)
    error = (ours.updates - eager.updates).norm() / eager.updates.norm()
    assert error < tolerance and ours.peak < eager.peak / 3, (error, ours.peak, eager.peak)


def loop(model, optimizer, tokens, loss_of=None, backward=torch.Tensor.backward):
    """Yields each loss."""
    for count, ids in enumerate(tokens, 1):
        loss = loss_of(ids) if loss_of else model(input_ids=ids, labels=ids).loss
        backward(loss / ACCUMULATED)
        yield loss.detach()
        if count % ACCUMULATED == 0:
            optimizer.step()
            optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5, foreach=False)


def next_token_loss(logits, ids):
    return torch.nn.functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), ids[:, 1:].flatten())


def save(model, folder):
    """Each rank has a folder of its own, and `save_pretrained` would write only on the first."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_model(model, os.path.join(folder, "model.safetensors"), {"format": "pt"})
