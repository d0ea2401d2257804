"""Large softmaxes whose logits are edited or read in both directions: a recommender, CLIP, and edits of qwen's head."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import thunder
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import measure, processes
from benchmarks.heads import QWEN
from benchmarks.measure import Function, Tensors
from benchmarks.processes import Job
from benchmarks.stored import Figures
from thunder_lossfuse import explain, lossfuse_ex
from thunder_lossfuse.functional import deferred_linear

OURS = ("lossfuse", "deferred_linear")
PLAIN = ", unedited"  # after one of ours, for a plain cross-entropy of the same head
_SEEN, _REFERENCE_ROWS = 50, 1024


def _recommender(linear: Function, users: Tensor, items: Tensor, log_q: Tensor, labels: Tensor, seen: Tensor) -> Tensor:
    return F.cross_entropy((linear(users, items) - log_q).scatter(-1, seen, -math.inf), labels)


def _recommender_inputs(tokens: int, width: int, classes: int) -> Tensors:
    """The items' popularity follows Zipf's law. No row has seen its label."""
    q = 1 / torch.arange(1, classes + 1)
    drawn = q.multinomial(tokens * (_SEEN + 1), replacement=True).view(tokens, -1)
    labels, seen = drawn[:, 0].clone(), drawn[:, 1:]
    seen = seen.where(seen != labels[:, None], (seen + 1) % classes)
    return *_trained(torch.randn(tokens, width), 0.1 * torch.randn(classes, width)), (q / q.sum()).log(), labels, seen


def _clip(linear: Function, images: Tensor, texts: Tensor, log_scale: Tensor, labels: Tensor) -> Tensor:
    """As in transformers, where the scale multiplies the logits."""
    logits = linear(images, texts) * log_scale.exp()
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def _open_clip(linear: Function, images: Tensor, texts: Tensor, log_scale: Tensor, labels: Tensor) -> Tensor:
    logits = linear(log_scale.exp() * images, texts)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def _clip_inputs(tokens: int, width: int, _: int) -> Tensors:
    images = torch.randn(tokens, width)
    features = (F.normalize(own, dim=1) for own in (images, 0.3 * images + torch.randn(tokens, width)))
    return *_trained(*features), torch.tensor(math.log(1 / 0.07), requires_grad=True), torch.arange(tokens)


def _clip_rows(rows: slice, images: Tensor, texts: Tensor, log_scale: Tensor, labels: Tensor) -> Tensor:
    logits = (F.linear(own[rows], other) * log_scale.exp() for own, other in ((images, texts), (texts, images)))
    return sum(F.cross_entropy(own, labels[rows]).float() for own in logits) / 2


def _edited(edit: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Function:
    def program(
        linear: Function, hidden: Tensor, weight: Tensor, vector: Tensor, mask: Tensor, labels: Tensor
    ) -> Tensor:
        return F.cross_entropy(edit(linear(hidden, weight).float(), vector, mask), labels)

    return program


def _qwen_inputs(tokens: int, width: int, classes: int) -> Tensors:
    """The last thousand classes are masked."""
    head = _trained(torch.randn(tokens, width), 0.02 * torch.randn(classes, width))
    mask = torch.arange(classes) >= classes - 1000
    return *head, torch.randn(classes) - 12, mask, torch.randint(classes - 1000, (tokens,))


def _trained(*tensors: Tensor) -> list[Tensor]:
    return [own.bfloat16().requires_grad_() for own in tensors]


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, int, int]  # N, H and V
    description: str
    program: Function  # takes a linear layer as a function, and the inputs
    make_inputs: Callable[..., Tensors]
    of_rows: Function | None = None  # the mean loss of some rows, if that is not the program's of their inputs

    def inputs(self, tokens: int | None = None) -> Tensors:
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.make_inputs(tokens or self.shape[0], *self.shape[1:])

    def in_parts(self, inputs: Tensors, dtype: torch.dtype) -> Tensors:
        """Eager's loss and gradients with GEMMs in `dtype`. It takes few rows at a time, and adds them up in fp32."""
        tokens = self.shape[0]
        leaves = [own.detach().float().requires_grad_() if own.requires_grad else own for own in inputs]
        total = torch.zeros((), device="cuda")
        for rows in (slice(start, start + _REFERENCE_ROWS) for start in range(0, tokens, _REFERENCE_ROWS)):
            given = leaves[0].to(dtype), leaves[1].to(dtype), *leaves[2:]
            if self.of_rows:
                loss = self.of_rows(rows, *given)
            else:
                loss = self.program(F.linear, *(own[rows] if len(own) == tokens else own for own in given))
            (loss := loss * _REFERENCE_ROWS / tokens).backward()
            total += loss.detach()
        pairs = [(own.grad, given.dtype) for own, given in zip(leaves, inputs, strict=True) if own.requires_grad]
        return total, *(grad if dtype is torch.float32 else grad.to(own) for grad, own in pairs)


def _of_qwen(description: str, edit: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Workload:
    return Workload(QWEN, description, _edited(edit), _qwen_inputs)


_CLIP = 65536, 768, 65536
WORKLOADS = {
    "recommender": Workload(
        (16384, 128, 10**6), f"`(z - log_q).scatter(-1, seen, -inf)`, {_SEEN} seen", _recommender, _recommender_inputs
    ),
    "clip": Workload(_CLIP, "Both directions of `z * scale`", _clip, _clip_inputs, _clip_rows),
    "open-clip": Workload(_CLIP, "The same with scaled features", _open_clip, _clip_inputs, _clip_rows),
    "log-q": _of_qwen("`z / 0.7 - log_q`", lambda z, vector, _: z / 0.7 - vector),
    "class-mask": _of_qwen("`z.masked_fill(mask, -inf)`", lambda z, _, mask: z.masked_fill(mask, -math.inf)),
    "sigmoid": _of_qwen("`23 * sigmoid((z + 5) / 7.5)`", lambda z, *_: 23 * torch.sigmoid((z + 5) / 7.5)),
    "after-cap": _of_qwen("`30 * tanh(z / 30) - log_q`", lambda z, vector, _: 30 * torch.tanh(z / 30) - vector),
}


def _ours(program: Function, suffix: str = "") -> dict[str, Function]:
    executors = [lossfuse_ex, *thunder.get_default_executors()]
    jitted = thunder.jit(lambda *inputs: program(F.linear, *inputs), executors=executors)
    return {name + suffix: own for name, own in zip(OURS, (jitted, partial(program, deferred_linear)), strict=True)}


def _step(function: Function, inputs: Tensors) -> measure.Step:
    return measure.Step(function, inputs, [None])


def _largest_compiled(workload: Workload, compiled: Function) -> tuple[measure.Step, int]:
    """Halves the batch until it fits."""
    tokens = workload.shape[0]
    while True:
        try:
            (step := _step(compiled, workload.inputs(tokens)))()
            return step, tokens
        except torch.OutOfMemoryError:
            tokens //= 2


def measured(names: Sequence[str]) -> Iterator[tuple[str, Figures | None]]:
    return processes.one_at_a_time(_job, names)


def _job(name: str) -> Job:
    workload = WORKLOADS[name]
    inputs, contenders = workload.inputs(), _ours(workload.program)
    contenders |= _ours(_edited(lambda z, *_: z), PLAIN) if workload.shape == QWEN else {}
    contenders["torch.compile"] = torch.compile(partial(workload.program, F.linear), dynamic=False)
    measure.compiled(contenders, partial(_step, inputs=inputs))
    yield
    exact = workload.in_parts(inputs, torch.float32)
    # A loss in bf16 is one rounding from exact, which the parts' losses average out.
    bounds = [2 * error + 1e-6 for error in measure.relative_errors(workload.in_parts(inputs, torch.bfloat16), exact)]
    bounds = [bound if own.ndim else max(bound, 2**-8) for bound, own in zip(bounds, exact, strict=True)]
    steps = {contender: _step(function, inputs) for contender, function in contenders.items()}
    figures: Figures = {contender: {"tokens": workload.shape[0]} for contender in steps}
    for contender in OURS:
        figures[contender]["errors"] = errors = measure.relative_errors(steps[contender](), exact)
        report = explain(contenders[contender] if contender == "lossfuse" else deferred_linear)
        assert "linear" in report and "whole" not in report and "separate" not in report, report
        assert all(map(float.__le__, errors, bounds)), (name, contender, errors, bounds)
    del exact
    steps["torch.compile"], tokens = _largest_compiled(workload, contenders["torch.compile"])
    figures["torch.compile"]["tokens"] = tokens
    for contender, time in measure.wall_in_turns(steps).items():
        figures[contender] |= {"wall_ms": time, "peak_mib": measure.peak_mebibytes(steps[contender])}
    return figures
