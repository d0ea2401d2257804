"""Whole Hugging Face models with random weights. Each contender has a process, so that all compile at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import thunder
import torch
import transformers
from thunder.dynamo import thunderfx

from benchmarks import measure
from thunder_lossfuse import explain, loss_only, lossfuse_ex

Batch = dict[str, torch.Tensor]


def bert(layers: int) -> torch.nn.Module:
    return transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=layers))


def qwen(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(**sizes, num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False)
    return transformers.Qwen2ForCausalLM(config)


@dataclass(frozen=True)
class Model:
    name: str
    architecture: Callable[[], torch.nn.Module]
    shape: tuple[int, int]
    ignored: float = 0.0
    shift: int = 1  # a position predicts the label this far ahead

    def build(self) -> Any:
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.architecture().bfloat16().train()

    def batch(self, model: Any, shorter_by: int = 0) -> Batch:
        tokens = torch.randint(model.config.vocab_size, (self.shape[0], self.shape[1] - shorter_by), device="cuda")
        is_ignored = torch.rand(tokens.shape, device="cuda") < self.ignored
        return {"input_ids": tokens, "labels": tokens.masked_fill(is_ignored, -100)}

    def margin(self, loss: Callable[[Batch], torch.Tensor], model: Any, batch: Batch) -> float:
        """How far the loss falls below log V when each label is the model's own first choice.

        On random labels any logits give about log V, so that loss would agree with eager's even if it were wrong.
        """
        with torch.no_grad():
            choices = model.eval()(input_ids=batch["input_ids"]).logits.argmax(-1).roll(self.shift, 1)
        model.train()
        easy = batch | {"labels": choices.masked_fill(batch["labels"] < 0, -100)}
        return math.log(model.config.vocab_size) - loss(easy).item()


MODELS = [
    Model("BERT-base", partial(bert, 12), (32, 512), ignored=0.85, shift=0),
    Model("Qwen2.5-0.5B, 8 layers", partial(qwen, 8), (4, 2048)),
]
FOR_LENGTHS = Model("Qwen2.5-0.5B, 2 layers", partial(qwen, 2), (2, 1024))

COMPILERS = {
    "eager": lambda loss: loss,
    "torch.compile": partial(torch.compile, dynamic=False),
    "thunderfx": thunderfx,
    "thunderfx, lossfuse_ex": partial(thunderfx, executors=[lossfuse_ex, *thunder.get_default_executors()]),
}
CONTENDERS = (*COMPILERS, "loss_only")
LENGTH_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "padded to a multiple of 256": {},
    "symbolic sizes": {"dynamic": True, "cache": "symbolic values", "executors": [lossfuse_ex, "sdpa"]},
}


def _step(loss: Callable[[Batch], torch.Tensor], model: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, ...]:
    result = loss(batch)
    gradients = torch.autograd.grad(result, list(model.parameters()))
    torch.cuda.synchronize()
    return result.detach(), *gradients


def serve_steps(spec: Model, contender: str, parent: Connection) -> None:
    """Sends its first step's results, and then a measurement for each request."""
    model = spec.build()
    called = loss_only(model) if contender == "loss_only" else model
    loss = COMPILERS.get(contender, COMPILERS["eager"])(lambda batch: called(**batch).loss)
    step = partial(_step, loss, model, batch := spec.batch(model))
    compile_s = measure.seconds(step)
    _, *gradients = step()
    norm = torch.nn.utils.get_total_norm([each.float() for each in gradients]).item()
    del gradients
    margin = spec.margin(loss, model, batch)
    torch.cuda.empty_cache()
    is_fused = "loss" in contender and "linear," in explain(loss if called is model else called)
    parent.send({"compile_s": compile_s, "margin": margin, "gradient_norm": norm, "is_fused": is_fused})
    while parent.recv():
        step()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        wall = min(measure.seconds(step) for _ in range(3))
        peak = (torch.cuda.max_memory_allocated() - before) / 2**20
        figures = {"wall_ms": 1000 * wall, "peak_mib": peak, "gpu_ms": measure.gpu_milliseconds(step, repeats=1)}
        torch.cuda.empty_cache()
        parent.send(figures)


def serve_lengths(way: str, parent: Connection) -> None:
    """Sends the seconds of a step at three new lengths, and on request those of a length that it has seen."""
    model = FOR_LENGTHS.build()
    wrapper = loss_only(model, **LENGTH_OPTIONS[way])

    def step(shorter_by: int) -> Callable[[], object]:
        batch = FOR_LENGTHS.batch(model, shorter_by)
        if way.startswith("padded"):
            padding = {"input_ids": 0, "labels": -100}
            batch = {name: torch.nn.functional.pad(batch[name], (0, shorter_by), value=padding[name]) for name in batch}
        return partial(_step, lambda batch: wrapper(**batch).loss, model, batch)

    seconds = [measure.seconds(step(shorter_by)) for shorter_by in (0, 24, 61)]
    torch.cuda.empty_cache()
    parent.send({"new_length_s": seconds, "is_fused": "linear," in explain(wrapper)})
    while parent.recv():
        parent.send({"wall_ms": 1000 * min(measure.seconds(step(61)) for _ in range(3))})
