"""A cross-entropy whose classes are split between ranks."""

import contextlib
import copy
import itertools
import math
import re
from functools import partial
from unittest import mock

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

from tests.support import ranks
from tests.support.heads import head_inputs, head_loss, in_functional, step
from tests.support.helpers import assert_as_accurate, compiled_with_lossfuse, extended, leaf
from thunder_lossfuse import _kernels, explain, functional

CLASSES = 43
SHARDS = {2: [(22, 21), (0, 43)], 3: [(15, 15, 13), (1, 0, 42)]}
OPTIONS = [
    {},
    {"reduction": "none", "label_smoothing": 0.2},
    {"reduction": "sum", "ignore_index": 30},
    {"label_smoothing": 0.1, "weighted": True},
]
close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5, equal_nan=True)


def _own(tensor, sizes, mesh, dim=0):
    return tensor.detach().split(sizes, dim)[mesh.get_rank()].requires_grad_(tensor.requires_grad)


def _cases(mesh, rows):
    """The shards' sizes, labels, class weights, options and an upstream gradient."""
    for sizes, options in itertools.product(SHARDS[mesh.size()], map(dict, OPTIONS)):
        labels = torch.randint(CLASSES, rows).masked_fill(torch.rand(rows) < 0.3, options.get("ignore_index", -100))
        weight = torch.rand(CLASSES) + 0.5 if options.pop("weighted", False) else None
        yield sizes, labels, weight, options, torch.randn(rows if options.get("reduction") == "none" else ())


def from_logits(mesh):
    for sizes, labels, weight, options, upstream in _cases(mesh, (3, 4)):
        logits = leaf(3, CLASSES, 4)
        loss, gradient = step(partial(F.cross_entropy, **options), logits, labels, weight, upstream=upstream)
        ours = partial(functional.cross_entropy, process_group=mesh.get_group(), **options)
        actual = step(ours, _own(logits, sizes, mesh, 1), labels, weight, upstream=upstream)
        close(actual, (loss, _own(gradient, sizes, mesh, 1)))


def extreme_logits(mesh):
    sizes, logits, labels = SHARDS[mesh.size()][0], torch.randn(6, CLASSES), torch.tensor([42, 0, 0, 0, 0, -100])
    logits[:2, :30] = -math.inf  # all of the first shard
    logits[2, 30:] += 1e4
    logits[3], logits[4, -1], logits[5] = 1e8, math.nan, math.nan
    for smoothing in (0.0, 0.1):
        options = {"reduction": "none", "label_smoothing": smoothing}
        loss, gradient = step(partial(F.cross_entropy, **options), logits.requires_grad_(), labels)
        gradient[5] = 0  # an ignored row is not read
        ours = partial(functional.cross_entropy, process_group=mesh.get_group(), **options)
        close(step(ours, _own(logits, sizes, mesh, 1), labels), (loss, _own(gradient, sizes, mesh, 1)))


def without_the_kernels(mesh):
    with mock.patch.object(_kernels, "why_unavailable", lambda device: "they are turned off"):
        from_logits(mesh)
        extreme_logits(mesh)


def from_hidden_states(mesh):
    cases = zip(_cases(mesh, (4, 6)), itertools.cycle([None, 4000, 30_000]))
    for (sizes, labels, class_weights, options, upstream), budget in cases:
        hidden, *head, _ = head_inputs((4, 6))
        loss, *gradients = step(
            partial(head_loss, **options), hidden, *head, labels, class_weights, upstream=upstream.view(-1).squeeze()
        )
        ours = partial(in_functional, process_group=mesh.get_group(), memory_budget=budget, **options)
        actual = step(
            ours, hidden, *(_own(each, sizes, mesh) for each in head), labels, class_weights, upstream=upstream
        )
        close(actual, (loss.view(upstream.shape), gradients[0], *(_own(each, sizes, mesh) for each in gradients[1:])))


def log_probs_in_bf16(mesh):
    def plain(hidden, weight, labels):
        logits = F.linear(hidden, weight)
        capped = 5 * torch.tanh(logits.to(torch.promote_types(logits.dtype, torch.float32)) / 5)
        return -F.cross_entropy(capped / 0.7, labels, reduction="none")

    hidden, weight, _, labels = head_inputs((200,), 32, 5001, torch.bfloat16)
    sizes, upstream = [len(each) for each in weight.chunk(mesh.size())], torch.randn(200)
    ours = partial(functional.linear_log_probs, temperature=0.7, softcap=5.0, process_group=mesh.get_group())
    actual = step(ours, hidden, _own(weight, sizes, mesh), labels, upstream=upstream)
    eager = step(plain, hidden, weight, labels, upstream=upstream)
    exact = step(plain, hidden.double(), weight.double(), labels, upstream=upstream.double())
    references = [(*each[:2], _own(each[2], sizes, mesh)) for each in (eager, exact)]
    for results in zip(actual, *references, strict=True):
        assert_as_accurate(*results, resolution=0.0, norm=2)


def _distributed(mesh, *pairs):
    return [distribute_tensor(each.detach(), mesh, [place]).requires_grad_(each.requires_grad) for each, place in pairs]


def dtensors_send_only_statistics_and_the_hidden_gradient(mesh):
    hidden, weight, bias, labels = head_inputs((24,), 32, 301)
    head = _distributed(mesh, (weight, Shard(0)), (bias, Shard(0)))
    logits = F.linear(hidden, weight, bias)
    run = partial(step, partial(in_functional, label_smoothing=0.1), hidden, *head, labels)
    actual = run()
    close([*map(ranks.whole, actual)], [*step(partial(head_loss, label_smoothing=0.1), hidden, weight, bias, labels)])
    assert [each.placements for each in actual[2:]] == [(Shard(0),)] * 2
    assert [name for name, size in ranks.collectives(run) if size > 44 * len(labels)] == ["all_reduce"]

    run = partial(step, functional.cross_entropy, *_distributed(mesh, (logits, Shard(1)), (labels, Replicate())))
    close([*map(ranks.whole, run())], [*step(F.cross_entropy, logits, labels)])
    assert max(size for _, size in ranks.collectives(run)) == 36 * len(labels)


def bad_arguments(mesh):
    group, (hidden, weight, bias, labels) = mesh.get_group(), head_inputs()
    shard, logits = _own(weight, SHARDS[mesh.size()][0], mesh), torch.randn(24, 7)
    (spread,) = _distributed(mesh, (weight, Shard(0)))
    loss = partial(functional.cross_entropy, process_group=group)
    linear = partial(functional.linear_cross_entropy, process_group=group)
    for error, message, call in (
        (IndexError, "out of bounds", lambda: linear(hidden, shard, labels.clamp(min=CLASSES))),
        (ValueError, "the same labels", lambda: loss(logits, torch.full((24,), mesh.get_rank()))),
        (ValueError, "int64 labels", lambda: loss(logits, logits.softmax(1))),
        (ValueError, "for each of all", lambda: loss(logits, labels.clamp(max=6), torch.ones(7))),
        (ValueError, "cannot be", lambda: loss(logits, labels, reduction="batchmean")),
        (ValueError, "do not fit", lambda: linear(hidden, shard, labels, linear_bias=bias)),
        (ValueError, "its own process group", lambda: linear(hidden, spread, labels)),
        (TypeError, "or neither", lambda: in_functional(hidden, spread, bias, labels)),
        (NotImplementedError, "use thunderfx", lambda: thunder.jit(lambda x, y: loss(x, y))(logits, labels)),
    ):
        with pytest.raises(error, match=message):
            call()


def _assert_explains(compiled, pattern):
    assert re.search(pattern, explain(compiled)), explain(compiled)


def under_thunder_jit(mesh):
    hidden, weight, bias, labels = head_inputs((4, 6))
    expected, flat = step(partial(head_loss, label_smoothing=0.1), hidden, weight, bias, labels), labels.view(-1)
    operands = _distributed(mesh, (hidden, Replicate()), (weight, Shard(0)), (bias, Shard(0)))
    for fn, args in (
        (
            lambda h, w, b, y: F.cross_entropy(F.linear(h, w, b).reshape((24, CLASSES)), y, label_smoothing=0.1),
            (*operands, flat),
        ),
        (partial(in_functional, label_smoothing=0.1), (hidden, *operands[1:], labels)),
    ):
        compiled = compiled_with_lossfuse(fn)
        loss = compiled(*args)
        for _ in range(2):
            gradients = torch.autograd.grad(loss, args[:3], retain_graph=True)
            close([*map(ranks.whole, (loss, *gradients))], [*expected])
        _assert_explains(compiled, "linear, sharded classes +" + ("Triton" if labels.is_cuda else "torch"))

    logits = leaf(6, CLASSES)
    compiled, upstream = compiled_with_lossfuse(lambda x: F.log_softmax(x, -1)), torch.randn(6, CLASSES)
    operand, spread_upstream = _distributed(mesh, (logits, Shard(0)), (upstream, Shard(0)))
    actual = step(compiled, operand, upstream=spread_upstream)
    close([*map(ranks.whole, actual)], [*step(lambda x: F.log_softmax(x, -1), logits, upstream=upstream)])
    _assert_explains(compiled, "fallback: an operand is a DTensor")


class _Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.head, self.loss = nn.Linear(8, 16), nn.Linear(16, CLASSES), loss

    def forward(self, inputs, labels):
        return self.loss(self.head(self.body(inputs).tanh()).float().flatten(0, 1), labels.flatten())


def a_colwise_parallel_head(mesh):
    sharded, gathered = ColwiseParallel(use_local_output=False), ColwiseParallel(output_layouts=Replicate())
    inputs, labels = torch.randn(2, 6, 8), torch.randint(CLASSES, (2, 6))
    for style, loss, row in (
        (sharded, F.cross_entropy, "cross_entropy .* sharded classes"),
        (
            sharded,
            lambda *args: F.cross_entropy(*args, reduction="none").sum(),
            "torch .*an operand is a DTensor.*runs uncompiled",
        ),
        (sharded, functional.cross_entropy, None),
        (gathered, F.cross_entropy, "cross_entropy .* the logits are made outside this graph"),
    ):
        torch.compiler.reset()
        alone = copy.deepcopy(model := _Model(loss))
        parallelize_module(model.head, mesh, style)
        compiled = compiled_with_lossfuse(model, "thunderfx")
        with loss_parallel() if style is sharded else contextlib.nullcontext():
            compiled(inputs, labels).backward()
        alone(inputs, labels).backward()
        close([ranks.whole(each.grad) for each in model.parameters()], [each.grad for each in alone.parameters()])
        if row:
            _assert_explains(compiled, row)


def a_colwise_parallel_head_under_autocast(mesh):
    inputs, labels = torch.randn(2, 6, 8), torch.randint(CLASSES, (2, 6))
    alone = copy.deepcopy(model := _Model(F.cross_entropy))
    parallelize_module(model.head, mesh, ColwiseParallel(use_local_output=False))
    compiled = compiled_with_lossfuse(model, "thunderfx")
    with loss_parallel(), torch.autocast(labels.device.type, torch.bfloat16):
        losses = compiled(inputs, labels), alone(inputs, labels)
        with torch.no_grad():
            close(ranks.whole(compiled(inputs, labels)), losses[1], rtol=1e-3)
    gradients = [
        torch.autograd.grad(loss, each.head.weight)[0] for loss, each in zip(losses, (model, alone), strict=True)
    ]
    assert (ranks.whole(gradients[0]) - gradients[1]).norm() < 0.02 * gradients[1].norm()
    _assert_explains(compiled, "cross_entropy .* 2 +sharded classes")


def a_process_group_under_thunderfx(mesh):
    def fn(hidden, weight, labels, group):
        return functional.linear_log_probs(hidden.tanh(), weight, labels, process_group=group).sum()

    (hidden, weight, _, labels), sizes = head_inputs(), SHARDS[mesh.size()][0]
    *expected, gradient = step(fn, hidden, weight, labels, None)
    actual = step(compiled_with_lossfuse(fn, "thunderfx"), hidden, _own(weight, sizes, mesh), labels, mesh.get_group())
    close(actual, (*expected, _own(gradient, sizes, mesh)))


ARITHMETIC = [from_logits, extreme_logits, from_hidden_states, log_probs_in_bf16]
WITH_DTENSORS = [dtensors_send_only_statistics_and_the_hidden_gradient, under_thunder_jit]
UNDER_THUNDERFX = [a_colwise_parallel_head, a_colwise_parallel_head_under_autocast, a_process_group_under_thunderfx]
ON_THE_CPU = [*ARITHMETIC, *WITH_DTENSORS, without_the_kernels, bad_arguments]


@pytest.mark.parametrize(
    ("scenario", "count"), [case for each in ON_THE_CPU for case in (extended(each, 2), (each, 3))]
)
def test_on_the_cpu(scenario, count):
    ranks.run([scenario], count)


@pytest.mark.parametrize("count", [2, extended(3)])
def test_under_thunderfx(count):
    ranks.run(UNDER_THUNDERFX, count)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scenarios", [ARITHMETIC, WITH_DTENSORS, UNDER_THUNDERFX], ids=["arithmetic", "dtensors", "thunderfx"]
)
def test_on_one_gpu(scenarios):
    ranks.run(scenarios, 2, "cuda")
