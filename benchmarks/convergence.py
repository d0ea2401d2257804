"""Pretrains a small GPT on real text and fine-tunes it on another, in eager and with the tail in 8 bits."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from multiprocessing.connection import Connection

import tokenizers
import torch
import transformers
from torch import Tensor

from benchmarks import processes, texts
from benchmarks.stored import Figures
from thunder_lossfuse import defer_logits, explain, restore_logits
from thunder_lossfuse._planner.hardware import HARDWARE

WORKLOADS = {f"seed-{seed}": seed for seed in range(3)}
CONTENDERS = ("eager", "lossfuse, fp8")
# Each stage's steps, the steps between two held-out losses, and its highest learning rate.
STAGES = {"pretraining": (2000, 100, 2e-3), "fine-tuning": (100, 10, 3e-4)}
_CLASSES, _WIDTH, _LAYERS, _ROWS, _LENGTH, _HELD_OUT_ROWS = 16384, 256, 4, 16, 256, 32


def _sequences() -> list[Tensor]:
    """Of each stage's text, shuffled. The first ones are held out."""
    corpora, tokenizer = (texts.standard_library(), [texts.reference_manual()]), tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(corpora[0], _CLASSES, show_progress=False)
    found = []
    for corpus in corpora:
        tokens = torch.tensor([*chain.from_iterable(each.ids for each in tokenizer.encode_batch(corpus))])
        rows = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
        found.append(rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))])
    return found


def _train(seed: int, contender: str, parent: Connection) -> None:
    """The head is too small for 8 bits to be the quicker, so the planner's limits are lifted."""
    device = torch.device("cuda", 0)
    limits = {"fewest_deferred_logits": 0, "least_fp8_work": 0, "narrowest_fp8": 0, "largest_fp8_peak": 10}
    HARDWARE[device] = HARDWARE[device]._replace(**limits)
    torch.manual_seed(seed)
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 3 * _WIDTH, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=_CLASSES, num_hidden_layers=_LAYERS, use_cache=False, **sizes)
    model, curves = transformers.LlamaForCausalLM(config).to(device), {}
    loss_of = torch.autocast("cuda", torch.bfloat16)(lambda tokens: model(tokens, labels=tokens).loss)
    for (stage, (steps, interval, rate)), sequences in zip(STAGES.items(), parent.recv(), strict=True):
        held_out, training = torch.tensor(sequences, device=device).tensor_split([_HELD_OUT_ROWS])
        optimizer, curves[stage] = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True), []
        for step in range(steps):
            if contender != "eager" and step % interval == 0:
                defer_logits(model, grad_precision="fp8")
            warm_up, decay = min(1, 20 * (step + 1) / steps), (1 + math.cos(math.pi * step / steps)) / 2
            optimizer.param_groups[0]["lr"] = rate * warm_up * decay
            loss_of(training[torch.randint(len(training), (_ROWS,), device=device)]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if (step + 1) % interval == 0:  # eager computes everybody's held-out loss
                assert contender == "eager" or "tail is in fp8" in explain(model), explain(model)
                restore_logits(model)
                with torch.no_grad():
                    curves[stage].append(loss_of(held_out).item())
    parent.send(curves)


def measured(names: Sequence[str]) -> Iterator[tuple[str, Figures | None]]:
    jobs = {(name, contender): (_train, WORKLOADS[name], contender) for name in names for contender in CONTENDERS}
    with processes.started(jobs) as connections:
        sequences = [own.numpy() for own in _sequences()]
        for connection in connections.values():
            connection.send(sequences)
        for name in names:
            curves = {contender: processes.answer(connections[name, contender]) for contender in CONTENDERS}
            yield name, curves if all(curves.values()) else None
