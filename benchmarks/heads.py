"""A linear layer and its loss under every contender."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from operator import itemgetter
from typing import Any

import thunder
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import measure, peers, processes
from benchmarks.measure import Function, Tensors
from benchmarks.peers import TEMPERATURE
from benchmarks.processes import Job
from benchmarks.stored import Figures
from benchmarks.workloads import random_labels
from thunder_lossfuse import LossFuseExecutor, explain, functional, patch_trl

MIB = 2**20
BUDGETS = {f"functional, {size} MiB": size * MIB for size in (512, 64)}
KEPT = "functional, kept"
_FP8_ERROR = 0.03


@dataclass(frozen=True)
class Head:
    tokens: int
    width: int
    classes: int
    description: str = ""
    ignored: float = 0.0
    reduction: str = "mean"
    trains: tuple[bool, bool] = (True, True)  # the hidden states, and the weight
    autocast: torch.dtype | None = None  # of fp32 operands; without it they are bf16
    is_peaked: bool = False
    teacher_width: int | None = None
    logged: tuple[str, ...] = ()  # by one of TRL's trainers

    def inputs(self) -> Tensors:
        torch.manual_seed(0)
        random = partial(torch.randn, dtype=torch.float32 if self.autocast else torch.bfloat16, device="cuda")
        hidden, weight = random(self.tokens, self.width), 0.02 * random(self.classes, self.width)
        labels = random_labels(hidden.shape[:1], self.classes, self.ignored)
        if self.is_peaked:  # one feature gives the classes Zipf's law, and each token draws its label
            weight *= 4
            hidden[:, 0], weight[:, 0] = 1, -1.5 * torch.arange(1, self.classes + 1, device="cuda").log()
            labels = torch.cat(
                [(part @ weight.T).float().softmax(1).multinomial(1)[:, 0] for part in hidden.split(512)]
            )
        sizes = (self.tokens, 1.0), (self.classes, 0.02)
        teacher = [scale * random(size, self.teacher_width) for size, scale in sizes if self.teacher_width]
        return hidden.requires_grad_(self.trains[0]), weight.requires_grad_(self.trains[1]), labels, *teacher

    def step(self, function: Function, inputs: Tensors, autocasts: bool = True) -> measure.Step:
        upstream = torch.tensor(65536.0 if self.autocast is torch.float16 else 1.0, device="cuda")
        if self.reduction == "none":
            upstream = torch.randn(self.tokens, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
        function = torch.autocast("cuda", self.autocast)(function) if self.autocast and autocasts else function
        return measure.Step(function, inputs, [upstream])

    def program(self) -> Function:
        """A loss for each token is spelled as torch.compile runs it fastest."""
        return _distillation if self.teacher_width else _cross_entropy if self.reduction == "mean" else _of_each_token

    def bare_gemms(self, inputs: Tensors) -> measure.Step:
        """The products that any head needs, on the rows that count.

        The vocabulary is padded and the results have their memory, so that nothing else takes time.
        """
        hidden, weight, labels, *teacher = (each.detach() for each in inputs)
        hidden, weight = (each.to(self.autocast or each.dtype) for each in (hidden, weight))
        states, weight = hidden[labels >= 0], F.pad(weight, (0, 0, 0, -self.classes % 128))
        logits, for_states, for_weight = states @ weight.T, torch.empty_like(states), torch.empty_like(weight)

        def products(states: Tensor) -> Tensor:
            if teacher:
                torch.mm(teacher[0], teacher[1].T, out=logits)
            torch.mm(states, weight.T, out=logits)
            if self.trains[0]:
                torch.mm(logits, weight, out=for_states)
            if self.trains[1]:
                torch.mm(logits.T, states, out=for_weight)
            return logits

        return measure.Step(products, (states,), [None])


QWEN = 16384, 896, 151936
WORKLOADS = {
    "llama3": Head(8192, 4096, 128256),
    "qwen": Head(*QWEN),
    "gemma-270m": Head(8192, 640, 262144),
    "nanogpt": Head(12288, 768, 50304),
    "qwen-peaked": Head(
        *QWEN, "Peaked like a trained model's softmax, from which the labels are drawn", is_peaked=True
    ),
    "sft-1b": Head(8192, 2048, 128256, "50% of the labels are ignored", ignored=0.5),
    "short": Head(1024, 2048, 128256, "30% are ignored", ignored=0.3),
    "mlm": Head(16384, 768, 30522, "85% are ignored", ignored=0.85),
    "fp16": Head(8192, 2048, 32000, "fp32 operands under fp16 autocast, with a loss scale", autocast=torch.float16),
    "logprobs": Head(*QWEN, "A loss for each token with a random upstream gradient, as in GRPO", reduction="none"),
    "logprobs-lora": Head(8192, 1536, 151936, "The same with a frozen head", reduction="none", trains=(True, False)),
    "logprobs-ref": Head(16384, 1024, 151936, "The same with no gradient", reduction="none", trains=(False, False)),
    "distill": Head(8192, 896, 151936, "`kl_div` at temperature 2 from a teacher with H = 3584", teacher_width=3584),
    "trl-sft": Head(*QWEN, "The head of TRL's SFT trainer, with what it logs", logged=("entropy", "is_top1")),
    "trl-grpo": Head(*QWEN, "That of its GRPO trainer", reduction="none", logged=("entropy",)),
}


def _cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def _of_each_token(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction="none")


def _distillation(hidden: Tensor, weight: Tensor, _: Tensor, *teacher: Tensor) -> Tensor:
    log_q = F.log_softmax(F.linear(hidden, weight).float() / TEMPERATURE, -1)
    log_p = F.log_softmax(F.linear(*teacher).float() / TEMPERATURE, -1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def _our_distillation(hidden: Tensor, weight: Tensor, _: Tensor, *teacher: Tensor) -> Tensor:
    return functional.linear_kl_div(hidden, weight, *teacher, temperature=TEMPERATURE)


def _of_trainer(head: Head) -> dict[str, Function]:
    def as_called(function: object, *inputs: Tensor) -> Tensor:
        losses = peers.trls_head(function, head.logged, *inputs)
        return losses.mean() if head.reduction == "mean" else losses

    found = {"TRL": partial(as_called, import_module("trl.kernels").ChunkedLogProbFunction)}
    for name, precision in (("patch_trl", None), ("patch_trl, fp8", "fp8")):
        assert patch_trl(grad_precision=precision)
        found[name] = partial(as_called, import_module("trl.trainer.utils")._ChunkedLogProbFunction)
    return found


def _contenders(head: Head) -> dict[str, Function]:
    def jitted(**options: str) -> Function:
        return thunder.jit(program, executors=[LossFuseExecutor(**options), *thunder.get_default_executors()])

    program = head.program()
    if head.logged:
        return {"eager": program} | _of_trainer(head)
    ours = (
        _our_distillation if head.teacher_width else partial(functional.linear_cross_entropy, reduction=head.reduction)
    )
    found = {"eager": program, "torch.compile": torch.compile(program, dynamic=False)}
    found |= {"lossfuse": jitted(), "functional": ours}
    if head.teacher_width:
        return found | peers.of_distillation()
    if head.autocast:
        return found
    if any(head.trains):
        found |= {"lossfuse, fp8": jitted(grad_precision="fp8"), "functional, fp8": partial(ours, grad_precision="fp8")}
        found |= {name: partial(ours, memory_budget=budget) for name, budget in BUDGETS.items()}
    if head.reduction == "none" and head.trains[1]:  # with as much scratch memory as torch.compile takes
        found[KEPT] = partial(ours, memory_budget=2 * head.tokens * head.classes)
        found[f"{KEPT}, fp8"] = partial(found[KEPT], grad_precision="fp8")
    return found | peers.of_cross_entropy(head.reduction, head.classes, head.width)


def fastest_liger(figures: Figures) -> dict[str, Any] | None:
    return min((own for name, own in figures.items() if "Liger" in name), key=itemgetter("wall_ms"), default=None)


def measured(names: Sequence[str]) -> Iterator[tuple[str, Figures | None]]:
    return processes.one_at_a_time(_job, names)


def _job(name: str) -> Job:
    head = WORKLOADS[name]
    inputs = head.inputs()
    contenders = measure.compiled(_contenders(head), partial(head.step, inputs=inputs))
    yield
    wide = [
        own.detach().float().requires_grad_(own.requires_grad) if own.is_floating_point() else own for own in inputs
    ]
    exact, steps, figures = head.step(head.program(), tuple(wide), autocasts=False)(), {}, {}
    for contender, function in contenders.items():
        steps[contender] = step = head.step(function, inputs)
        errors = measure.relative_errors(step(), exact)
        figures[contender] = {"errors": errors, "peak_mib": measure.peak_mebibytes(step)}
        if contender.startswith("lossfuse"):
            assert "linear" in explain(function), (name, contender)
            figures[contender]["is_in_fp8"] = "tail is in fp8" in explain(function)
        if measure.is_ours(contender):
            bounds = [2 * error + 1e-6 for error in figures["eager"]["errors"]]
            bounds[1:] = [_FP8_ERROR if "fp8" in contender else bound for bound in bounds[1:]]
            assert all(map(float.__le__, errors, bounds)), (name, contender, errors, bounds)
    del exact, wide
    for contender, time in measure.wall_in_turns(steps | {"GEMMs": head.bare_gemms(inputs)}).items():
        figures.setdefault(contender, {})["wall_ms"] = time
    return figures
