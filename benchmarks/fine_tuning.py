"""A fine-tuning loop with a new length at each step. Each contender has a process, since Liger patches transformers."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from benchmarks import measure, processes
from benchmarks.stored import Figures
from thunder_lossfuse import defer_logits, explain

BESIDE_LIGER = "Liger's layers, defer_logits"
CONTENDERS = ("eager", "torch.compile", "Liger", "defer_logits", BESIDE_LIGER, f"{BESIDE_LIGER}, fp8")
STEPS_A_TURN, _TURNS = 6, 5
Batch = dict[str, torch.Tensor]


def _qwen(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(**sizes, num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False)
    return transformers.Qwen2ForCausalLM(config)


def _llama(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    settings = {"vocab_size": 128256, "tie_word_embeddings": True, "use_cache": False}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **settings, num_hidden_layers=layers))


@dataclass(frozen=True)
class Loop:
    architecture: Callable[[int], torch.nn.Module]
    layers: int
    rows: int
    lengths: tuple[int, int]
    ignored: float
    liger: str  # its name for the architecture

    def batches(self, classes: int) -> Iterator[Batch]:
        """Each turn starts with the longest. The tokens follow Zipf's law, so that there is something to learn."""
        draw, generator = random.Random(0), torch.Generator("cuda").manual_seed(0)
        while True:
            for length in (self.lengths[1], *(draw.randint(*self.lengths) for _ in range(STEPS_A_TURN))):
                uniform = partial(torch.rand, self.rows, length, device="cuda", generator=generator)
                tokens = (classes ** uniform()).long() - 1
                yield {"input_ids": tokens, "labels": tokens.masked_fill(uniform() < self.ignored, -100)}


WORKLOADS = {
    "Llama-3.2-1B": Loop(_llama, 16, 8, (700, 1024), 0.4, "llama"),
    "Qwen2.5-0.5B": Loop(_qwen, 24, 16, (700, 1024), 0.4, "qwen2"),  # last, as eager needs the others' memory
}


def _built(loop: Loop, contender: str) -> Any:
    if "Liger" in contender:
        import liger_kernel.transformers

        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{loop.liger}")(
            fused_linear_cross_entropy=contender == "Liger"
        )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = loop.architecture(loop.layers).bfloat16().train()
    if "defer_logits" in contender:
        return defer_logits(model, grad_precision="fp8" if "fp8" in contender else None)
    return torch.compile(model, dynamic=True) if contender == "torch.compile" else model


def _serve(loop: Loop, contender: str, parent: Connection) -> None:
    """On the first request it takes its first step, and on each later one a turn. Between them it holds its weights."""

    def train(batches: list[Batch]) -> float:
        for batch in batches:
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def rest() -> None:
        optimizer.state.clear()
        torch.cuda.empty_cache()

    import triton

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for 100 ms at each new length
    parent.recv()
    model, compiled = _built(loop, contender), []
    batches, first = loop.batches(model.config.vocab_size), [next(loop.batches(model.config.vocab_size))]
    optimizer = torch.optim.AdamW(list(model.parameters()), 1e-4, fused=True)
    seconds = measure.seconds(partial(train, first))
    rest()
    triton.knobs.compilation.listener = lambda **_: compiled.append(True)
    parent.send({"first_step_s": seconds})
    while parent.recv():
        longest, *others = [next(batches) for _ in range(1 + STEPS_A_TURN)]
        train([longest])  # fills the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        train([longest])
        start, loss = time.perf_counter(), train(others)
        figures = {"wall_ms": 1000 * (time.perf_counter() - start) / STEPS_A_TURN, "loss": loss}
        figures |= {"peak_gib": torch.cuda.max_memory_allocated() / 2**30, "later_compilations": len(compiled)}
        report = str(explain(model)) if "defer_logits" in contender else "linear"
        figures["is_fused"] = "linear" in report and "whole" not in report and "default precision" not in report
        rest()
        parent.send(figures)


def measured(names: Sequence[str]) -> Iterator[tuple[str, Figures | None]]:
    jobs = {(name, contender): (_serve, WORKLOADS[name], contender) for name in names for contender in CONTENDERS}
    with processes.started(jobs) as connections:
        compiling = [key for key in jobs if key[1] == "torch.compile"]  # for minutes, so beside the others
        for key in compiling:
            connections[key].send(True)
        first_steps = {}
        for name in names:
            own = {contender: connections[name, contender] for contender in CONTENDERS}
            first_steps |= {
                key: processes.asked(connections[key]) for key in jobs if key[0] == name and key not in compiling
            }
            first_steps |= {key: processes.answer(connections[key]) for key in compiling if key not in first_steps}
            figures = {contender: first_steps[name, contender] for contender in CONTENDERS}
            yield name, _in_turns(own, figures) if all(figures.values()) else None


def _in_turns(connections: dict[str, Connection], figures: Figures) -> Figures | None:
    """Adds to the `figures` of each contender's first step. Returns None unless all have learned alike."""
    turns, draw = {name: list[dict[str, Any]]() for name in connections}, random.Random(0)
    for _ in range(_TURNS):
        for name in draw.sample(CONTENDERS, len(CONTENDERS)):
            turns[name].append(processes.asked(connections[name]))
    for name, own in turns.items():
        connections[name].send(False)
        figures[name] |= own[-1] | {"wall_ms": statistics.median(each["wall_ms"] for each in own)}
    loss = figures["eager"]["loss"]
    are_right = all(each["is_fused"] and abs(each["loss"] - loss) < 0.25 for each in figures.values())
    if are_right and loss < turns["eager"][0]["loss"] - 0.25 and not figures["defer_logits"]["later_compilations"]:
        return figures
    print(figures)
    return None
