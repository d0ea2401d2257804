"""A fine-tuning loop with a new length at each step. Each contender has a process, since Liger patches transformers."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from benchmarks import engines, measure, models
from thunder_lossfuse import defer_logits, explain
from thunder_lossfuse._deferred import products

BESIDE_LIGER = "Liger's layers, defer_logits"
CONTENDERS = ("eager", "torch.compile", "Liger", "defer_logits", BESIDE_LIGER, "no copy", "no head")
STEPS_A_TURN, _TURNS = 6, 5
Figures = dict[str, Any]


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
        return [each for each in CONTENDERS if "Liger" not in each or self.liger]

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
    if "Liger" in contender:
        import liger_kernel.transformers

        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{loop.liger}")(
            fused_linear_cross_entropy=contender == "Liger"
        )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = loop.architecture(loop.layers).bfloat16().train()
    changes = {
        "torch.compile": partial(torch.compile, dynamic=True),
        "defer_logits": defer_logits,
        BESIDE_LIGER: defer_logits,
        "no copy": _without_copy,
        "no head": _without_head,
    }
    return changes[contender](model) if contender in changes else model


def _train(training: engines.Training, batches: list[models.Batch]) -> float:
    for batch in batches:
        loss = training.model(**batch).loss
        training.step(loss)
    return loss.item()


def serve(loop: Loop, contender: str, engine: str, parent: Connection) -> None:
    """On the first request it takes its first step, and on each later one a turn. Between them it holds its weights."""

    def rest() -> None:
        optimizer.state.clear()
        torch.cuda.empty_cache()

    import triton

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for 100 ms at each new length
    parent.recv()
    model, compiled = _built(loop, contender), []
    batches, first = loop.batches(model.config.vocab_size), [next(loop.batches(model.config.vocab_size))]
    optimizer = torch.optim.AdamW(list(model.parameters()), 1e-4, fused=True)
    train = partial(_train, engines.ENGINES[engine](model, optimizer))
    torch.cuda.synchronize()
    seconds = measure.seconds(partial(train, first))
    rest()
    triton.knobs.compilation.listener = lambda **_: compiled.append(True)
    parent.send({"first_step_s": seconds, "report": str(explain(model)) if "defer_logits" in contender else ""})
    while parent.recv():
        longest, *others = [next(batches) for _ in range(1 + STEPS_A_TURN)]
        train([longest])  # fills the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        train([longest])
        start, loss = time.perf_counter(), train(others)
        figures = {"wall_ms": 1000 * (time.perf_counter() - start) / STEPS_A_TURN, "loss": loss}
        figures |= {"peak_gib": torch.cuda.max_memory_allocated() / 2**30, "later_compilations": len(compiled)}
        rest()
        parent.send(figures)


def asked(connection: Connection) -> Figures:
    connection.send(True)
    return connection.recv()


def in_turns(benchmark: Any, connections: dict[str, Connection], figures: dict[str, Figures]) -> None:
    """Adds to the `figures` of each contender's first step, and checks that all have learned alike."""

    def take_turns() -> None:
        for name in draw.sample(list(connections), len(connections)):
            turns[name].append(asked(connections[name]))

    turns, draw = {name: list[Figures]() for name in connections}, random.Random(0)
    benchmark.pedantic(take_turns, rounds=_TURNS)
    for name, connection in connections.items():
        connection.send(False)
        figures[name] |= turns[name][-1] | {"wall_ms": statistics.median(each["wall_ms"] for each in turns[name])}
    report = "".join([each.pop("report") for each in figures.values()])
    benchmark.extra_info["contenders"] = figures
    assert "linear" in report and "whole" not in report
    assert all(figures[name]["loss"] < turns[name][0]["loss"] - 0.25 for name in figures if "eager" in name)
