"""A fine-tuning loop with a new length at each step. Each contender has a process, since Liger patches transformers."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from benchmarks import measure, models
from thunder_lossfuse import defer_logits, explain
from thunder_lossfuse._deferred import products

CONTENDERS = ("eager", "torch.compile", "Liger", "defer_logits", "no copy", "no head")
STEPS_A_TURN = 6


def _llama(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    settings = {"vocab_size": 128256, "tie_word_embeddings": True, "use_cache": False}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **settings, num_hidden_layers=layers))


@dataclass(frozen=True)
class Loop:
    name: str
    architecture: Callable[[int], torch.nn.Module]
    layers: int
    rows: int
    lengths: tuple[int, int]
    ignored: float
    liger: str | None = None  # its name for the architecture, if it has one

    @property
    def contenders(self) -> list[str]:
        return [each for each in CONTENDERS if each != "Liger" or self.liger]

    def batches(self, classes: int) -> Iterator[models.Batch]:
        """Each turn starts with the longest. The tokens follow Zipf's law, so that there is something to learn."""
        draw, generator = random.Random(0), torch.Generator("cuda").manual_seed(0)
        while True:
            for length in (self.lengths[1], *(draw.randint(*self.lengths) for _ in range(STEPS_A_TURN))):
                uniform = partial(torch.rand, self.rows, length, device="cuda", generator=generator)
                tokens = (classes ** uniform()).long() - 1
                yield {"input_ids": tokens, "labels": tokens.masked_fill(uniform() < self.ignored, -100)}


LOOPS = [
    Loop("Qwen2.5-0.5B", models.qwen, 24, 16, (700, 1024), 0.4, "qwen2"),
    Loop("Llama-3.2-1B", _llama, 16, 8, (700, 1024), 0.4, "llama"),
    Loop("BERT-base", models.bert, 12, 32, (400, 512), 0.85),
]


def _without_head(model: Any) -> Any:
    """The bound on what any head can gain. The hidden states' mean stands for the loss."""
    model.forward = lambda input_ids, labels: SimpleNamespace(loss=model.base_model(input_ids)[0].mean())
    return model


def _without_copy(model: Any) -> Any:
    """What late reads cost. Logits that were read after the optimizer's step would be wrong here."""
    products.snapshot = lambda weight, cast: cast.detach()
    return defer_logits(model)


def _built(loop: Loop, contender: str) -> Any:
    if contender == "Liger":
        import liger_kernel.transformers

        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{loop.liger}")()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = loop.architecture(loop.layers).bfloat16().train()
    changes = {
        "torch.compile": partial(torch.compile, dynamic=True),
        "defer_logits": defer_logits,
        "no copy": _without_copy,
        "no head": _without_head,
    }
    return changes[contender](model) if contender in changes else model


def _train(model: Any, optimizer: torch.optim.Optimizer, batches: list[models.Batch]) -> float:
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def serve(loop: Loop, contender: str, parent: Connection) -> None:
    """On the first request it takes its first step, and on each later one a turn. Between them it holds its weights."""
    import triton

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for 100 ms at each new length
    parent.recv()
    model, compiled = _built(loop, contender), []
    batches = loop.batches(model.config.vocab_size)
    new_optimizer = partial(torch.optim.AdamW, list(model.parameters()), 1e-4, fused=True)
    first = [next(loop.batches(model.config.vocab_size))]
    torch.cuda.synchronize()
    seconds = measure.seconds(partial(_train, model, new_optimizer(), first))
    torch.cuda.empty_cache()
    triton.knobs.compilation.listener = lambda **_: compiled.append(True)
    parent.send({"first_step_s": seconds, "report": str(explain(model)) if contender == "defer_logits" else ""})
    while parent.recv():
        optimizer, (longest, *others) = new_optimizer(), [next(batches) for _ in range(1 + STEPS_A_TURN)]
        _train(model, optimizer, [longest])  # fills the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        _train(model, optimizer, [longest])
        start, loss = time.perf_counter(), _train(model, optimizer, others)
        figures = {"wall_ms": 1000 * (time.perf_counter() - start) / STEPS_A_TURN, "loss": loss}
        figures |= {"peak_gib": torch.cuda.max_memory_allocated() / 2**30, "later_compilations": len(compiled)}
        del optimizer
        torch.cuda.empty_cache()
        parent.send(figures)
