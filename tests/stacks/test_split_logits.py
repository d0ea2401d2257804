"""`defer_logits` on a head whose weight is a DTensor that is split over the classes."""

import warnings
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

from tests.support import edited, ranks, readers
from tests.support.deferred import Halved, Layer, is_fused
from tests.support.heads import flat_loss, head_inputs, step
from tests.support.helpers import assert_matches_eager, extended, leaf
from thunder_lossfuse import defer_logits, explain, functional
from thunder_lossfuse._head import ranks as collectives


class SplitLayer(nn.Module):
    def __init__(self, mesh, gathers=True):
        super().__init__()
        self.mesh, self.gathers = mesh, gathers

    def forward(self, hidden, weight, bias=None):
        logits = F.linear(ranks.replicated(hidden, self.mesh), *(ranks.split(own, self.mesh) for own in (weight, bias)))
        return logits.full_tensor() if self.gathers else logits


def deferred(mesh, gathers=True, **options):
    return defer_logits(layer := SplitLayer(mesh, gathers), head=layer, **options)


def check(head, program, *args, whole=None, reference=None, steps=2):
    for _ in range(steps):
        assert_matches_eager(partial(program, head), partial(reference or program, Layer()), *args, scale=1.0, norm=2)
        assert whole in explain(head) if whole else is_fused(head), explain(head)


def _on(program):
    return lambda head, y, *operands: program(head(*operands[:3]), y, *([head(*operands[3:])] if operands[3:] else []))


def each_reader(mesh):
    for at, program in enumerate((readers.WITH_LABELS | readers.ONLY_FROM_HIDDEN).values()):
        check(deferred(mesh, memory_budget=[None, 4000][at % 2]), _on(program), *readers.inputs()[:4])


def edited_logits(mesh):
    """A split head has the rank, but no derived head."""
    y, *operands = readers.inputs()[:4]
    check(deferred(mesh), _on(lambda z, y: edited.ranks(z, y, None)), y.clamp(min=0), *operands)
    for edit in (lambda z: z / 2 - torch.arange(43), lambda z: edited.assigned(z, (..., 0), -5.0)):
        program = _on(lambda z, y: flat_loss(edit(z), y))  # noqa: B023
        check(deferred(mesh), program, y, *operands, whole="of a split head are edited", steps=1)


def each_divergence(mesh):
    for name, program in readers.WITH_A_TEACHER.items():
        reason = "split otherwise" if name == "both vocabularies cut" else None
        check(deferred(mesh), _on(program), *readers.inputs(), whole=reason)


def beside_operands_with_all_classes(mesh):
    """A teacher, an adapter, a bias, class weights and a learned temperature."""
    plain = defer_logits(layer := Layer(), head=layer)

    def program(head, y, h, w, b, teacher_hidden, teacher_weight, low, up, tau, weights):
        whole = plain if isinstance(head, SplitLayer) else head
        z, t = head(h, w) + b, whole(teacher_hidden, teacher_weight)
        adapted = head(h, w.detach()) + whole(low, up) * 0.5 + head(low, up)
        losses = readers.token_kl(z, t), flat_loss(z, y, weights, label_smoothing=0.1), readers.entropy(z / tau)
        return *losses, flat_loss(adapted, y), F.kl_div(z.log_softmax(-1), _ramp(z), reduction="sum")

    others = leaf(4, 5, 2), leaf(43, 2), torch.tensor(0.7, requires_grad=True), torch.rand(43)
    check(deferred(mesh), program, *readers.inputs()[:6], *others)
    assert is_fused(plain)


def _ramp(z):
    """Probabilities, of which the first rank's shard has none."""
    ramp = (torch.arange(43, dtype=z.dtype) - 25).clamp(min=0).expand(z.shape)
    return ramp / ramp.sum(-1, keepdim=True)


def no_logit_crosses_ranks(mesh):
    hidden, weight, _, labels = head_inputs((100,), 8, 1001, ignored=0)
    shard, head = ranks.split(weight.detach(), mesh).requires_grad_(), defer_logits(layer := Layer(), head=layer)

    def loss(hidden, weight, labels):
        return readers.z_loss(head(ranks.replicated(hidden, mesh), weight).full_tensor(), labels)[0]

    traffic = ranks.collectives(partial(step, loss, hidden, shard, labels))
    assert is_fused(head) and max(size for _, size in traffic) <= 16 * 4 * len(labels)


def kept_split_under_loss_parallel(mesh):
    def program(head, y, *operands):
        logits = head(*operands)
        flat = logits.float().flatten(0, 1)
        if isinstance(head, SplitLayer):
            assert isinstance(flat, DTensor) and (logits.placements, flat.placements) == ((Shard(2),), (Shard(1),))
            y = ranks.replicated(y, mesh)
        results = F.cross_entropy(flat, y.flatten()), functional.cross_entropy(flat, y.flatten(), reduction="none")
        results += flat.argmax(-1), readers.entropy(logits), *logits.max(-1), *logits.topk(2)
        assert all(each.placements == (Replicate(),) for each in results if isinstance(head, SplitLayer))
        return tuple(map(ranks.whole, results))

    with loss_parallel():
        check(deferred(mesh, gathers=False), program, *readers.inputs()[:4])


def _hooked(hook):
    def program(z, y):
        z.register_hook(hook)
        return flat_loss(z, y)

    return program


def _with_a_penalty(z, y, hidden):
    loss = flat_loss(z, y)
    return loss + torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()


def made_whole(mesh):
    args = readers.inputs()[:4]
    for program, reason in (
        (lambda z, y: flat_loss(z, y) + z.std(), "std reads them"),
        (_hooked(lambda grad: grad.clamp(max=0.01)), "a hook reads"),
        (_hooked(lambda grad: grad / 4), None),
    ):
        check(deferred(mesh), _on(program), *args, whole=reason, steps=3)
    # torch's own second derivative through a DTensor is wrong: in a second step here, and before 2.16 at `to_local`.
    if torch.__version__ >= "2.16":
        check(
            deferred(mesh), lambda head, y, *own: _with_a_penalty(head(*own), y, own[0]), *args, whole="second", steps=1
        )
    for program, reason in (
        (lambda z, y: ranks.whole(z.square().sum(-1)), "square reads them"),
        (lambda z, y: ranks.whole(z.clamp_(max=1.0).logsumexp(-1)), "reads them"),
        (lambda z, y: ranks.whole(Halved.apply(z, torch.sin)), "sin reads them"),
        (lambda z, y: ranks.whole(Halved.apply(z, torch.clone).logsumexp(-1)), "a custom autograd function"),
        (lambda z, y: ranks.whole(Halved.apply(z, lambda same: same).logsumexp(-1)), "a custom autograd function"),
        (lambda z, y: ranks.whole(Halved.apply(z.mul_(2), torch.sin)), "sin reads them"),
    ):
        check(deferred(mesh, gathers=False), _on(program), *args, whole=reason)

    def of_own_shards(head, y, *operands):
        logits = head(*operands)
        return DTensor.from_local(
            logits.to_local().sin(), mesh, logits.placements, shape=logits.shape, stride=logits.stride()
        ).full_tensor()

    check(deferred(mesh, False), of_own_shards, *args, whole="to_local", reference=_on(lambda z, y: z.sin()))


def pieces_that_a_loop_collects_hold_no_operands(mesh):
    (hidden, weight, *_), head = head_inputs((4, 5)), deferred(mesh)
    piece = head(hidden, weight)[:, -1].detach().clone()
    assert type(piece) is torch.Tensor and "a piece of them is copied" in explain(head)
    torch.testing.assert_close(piece, F.linear(hidden, weight)[:, -1])


def a_read_on_one_rank_alone_raises(mesh):
    (*operands, labels), head = head_inputs(), deferred(mesh)
    logits = head(*operands)
    if mesh.get_rank() == 0:
        with mock.patch.object(collectives, "PATIENCE", timedelta(seconds=0.2)):
            for read in (lambda: logits.argmax(-1), lambda: F.cross_entropy(logits, labels), lambda: print(logits)):
                with pytest.raises(RuntimeError, match=r"Not all ranks read the logits at .*py:"):
                    read()
    torch.distributed.barrier()
    torch.testing.assert_close(flat_loss(logits, labels), flat_loss(F.linear(*operands), labels))


def other_dtensors_are_left_to_eager(mesh):
    def program(head, hidden, weight, labels):
        return flat_loss(head(ranks.split(hidden, mesh), ranks.replicated(weight, mesh)).full_tensor(), labels)

    hidden, weight, _, labels = head_inputs()
    reference = lambda head, hidden, weight, labels: flat_loss(head(hidden, weight), labels)  # noqa: E731
    head = defer_logits(layer := Layer(), head=layer)
    check(head, program, hidden, weight, labels, whole="split over the classes alone", reference=reference)


def quietly(scenario, mesh):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "thunder_lossfuse")
        scenario(mesh)


SCENARIOS = [each_reader, each_divergence, beside_operands_with_all_classes, no_logit_crosses_ranks]
SCENARIOS += [kept_split_under_loss_parallel, made_whole, other_dtensors_are_left_to_eager]
SCENARIOS += [edited_logits, pieces_that_a_loop_collects_hold_no_operands, a_read_on_one_rank_alone_raises]


@pytest.mark.parametrize("count", [2, extended(3)])
def test_on_the_cpu(count):
    ranks.run([partial(quietly, each) for each in SCENARIOS], count)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks_on_one_gpu(scenario):
    ranks.run([partial(quietly, scenario)], 2, "cuda")
