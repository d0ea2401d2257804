"""Views, writes and gradients of split logits that stay a DTensor, against the DTensor that eager has."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import loss_parallel

from tests.stacks.test_split_logits import SplitLayer, deferred, quietly
from tests.support import ranks
from tests.support.deferred import Halved, is_fused
from tests.support.heads import head_inputs
from tests.support.helpers import extended

WRITES = [
    "z.mul_(2)",
    "z.add_(1)",
    "z -= 1",
    "F.relu(z, inplace=True)",
    "torch.clamp_(input=z, max=1.0)",
    "with torch.no_grad(): z.mul_(1.5)",
    "with torch.no_grad(): z.to_local().add_(torch.distributed.get_rank() + 1)",
    "with torch.no_grad(): z.to_local()[..., : torch.distributed.get_rank()] = -9.0",
    "z.requires_grad or torch._foreach_mul_([z], 2)",
    "z.requires_grad or torch.sin(z, out=z)",
]
# torch 2.11 may crash in `register_hook` of a view whose base has been written, unless its `grad_fn` is read first.
HOOKS = [
    f"z.grad_fn and z.register_hook(lambda g: {result})"
    for result in ("g / 2", "g.sin()", "g * len(g.placements)", "with_shard(g, g.to_local() * 3)")
]
DERIVED = ["z[0]", "z[:1]", "z.view(-1, z.shape[-1])", "z.unsqueeze(0)", "z.transpose(0, -1).transpose(0, -1)"]
DERIVED += ["z.unbind(0)[-1]", "z.split(1)[0]", "z.view_as(z)", "z.expand(1, *z.shape)", "z.detach()", "z.data"]
DERIVED += ["z.unflatten(-1, (6, -1)).flatten(-2)", "z.clone()", "z * 2", "z + z", "z.double().float()", "z.float()"]
DERIVED += ["z.sin()", "z.clone().redistribute(placements=[Replicate()]).clone()", "Halved.apply(z, torch.clone)"]
RESULTS = ["z.full_tensor().logsumexp(-1)", "z.full_tensor() * 1", "z.sum(-1).full_tensor()"]
OTHER_READS = ["z.to_local().detach().clone()", "z.transpose(0, -1).contiguous().to_local().detach().clone()"]


def with_shard(like, shard):
    return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def _run(head, source, mode=torch.enable_grad, classes=43):
    """Returns what the program puts into `seen`, and the gradients of its sum."""
    torch.manual_seed(0)
    (hidden, weight, _, labels), seen = head_inputs((4, 5), classes=classes), []
    names = {"torch": torch, "F": F, "Replicate": Replicate, "Halved": Halved, "with_shard": with_shard}
    with mode():
        z, y = head(hidden, weight), ranks.replicated(labels, head.mesh)
        exec(source, names | {"z": z, "y": y, "zs": [z], "seen": seen})
        total = sum(each.sum() for each in seen)
        gradients = torch.autograd.grad(total, [hidden, weight]) if total.requires_grad else ()
    return *(each.detach() for each in seen), *gradients


def _assert_as_eager(mesh, source, expected=None, **options):
    expected = expected or _run(SplitLayer(mesh, gathers=False), source, **options)
    found = _run(head := deferred(mesh, gathers=False), source, **options)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=lambda text: f"{source}\n{text}")
    return head


def each_write_reaches_the_logits_and_their_aliases(mesh):
    for mode in (torch.enable_grad, torch.no_grad):
        for write in WRITES:
            for alias in ("z[1]", "z.to_local().detach()"):
                read = "seen += [z.full_tensor().logsumexp(-1), getattr(alias, 'to_local', alias.detach)().detach()]"
                _assert_as_eager(mesh, f"alias = {alias}\n{write}\n{read}", mode=mode)


def a_gradient_is_split_as_the_logits_are(mesh):
    loss = "loss = F.cross_entropy(z.flatten(0, 1), y.flatten()).full_tensor()"
    with loss_parallel():
        for asks in (
            f"{loss}\n(found,) = torch.autograd.grad(loss, z, retain_graph=True)",
            f"{loss}\nloss.backward(inputs=[z], retain_graph=True)\nfound = z.grad",
            f"z.retain_grad()\n{loss}\nloss.backward(retain_graph=True)\nfound = z.grad",
            f"z = z.detach().requires_grad_()\n{loss}\nloss.backward()\nz.grad.mul_(3)\n{loss}\nloss.backward()\n"
            "loss, found = loss.detach(), z.grad",
        ):
            _assert_as_eager(mesh, f"{asks}\nseen += [loss, found.to_local()]")
        for at, hook in enumerate(HOOKS):
            assert is_fused(_assert_as_eager(mesh, f"{hook}\n{loss}\nseen.append(loss)")) == (at % 2 == 0)
        _assert_as_eager(mesh, f"z.add_(1)\nz = z.double()\n{loss}\nseen.append(loss)")  # it needs sharded classes


def a_write_to_what_autograd_has_saved_raises(mesh):
    for head in (SplitLayer(mesh, gathers=False), deferred(mesh, gathers=False)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            _run(head, "seen.append(z.sin().full_tensor())\nz[0].add_(1)")


def _program(seed):
    draw, lines, count = random.Random(seed), [], 1
    for _ in range(draw.randint(2, 7)):
        kind = draw.random()
        lines.append(f"z = zs[{draw.randrange(count)}]")
        if kind < 0.4:
            lines.append(f"zs.append({draw.choice(DERIVED)})")
            count += 1
        else:
            lines.append(
                draw.choice(WRITES + HOOKS) if kind < 0.75 else f"seen.append({draw.choice(RESULTS + OTHER_READS)})"
            )
    return "\n".join(lines + [f"z = zs[{at}]\nseen.append({draw.choice(RESULTS)})" for at in range(count)])


def random_programs(count, mesh):
    compared = 0
    for seed in range(count):
        options = {"mode": [torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode][seed % 4]}
        try:
            expected = _run(SplitLayer(mesh, gathers=False), _program(seed), classes=42, **options)
        except (RuntimeError, AssertionError, IndexError, NotImplementedError, TypeError):  # eager forbids it
            continue
        _assert_as_eager(mesh, _program(seed), expected, classes=42, **options)
        compared += 1
    assert compared > count / 2


SCENARIOS = [each_write_reaches_the_logits_and_their_aliases, a_gradient_is_split_as_the_logits_are]
SCENARIOS += [a_write_to_what_autograd_has_saved_raises]


@pytest.mark.parametrize(("count", "programs"), [(2, 100), extended(3, 200), extended(2, 3000)])
def test_on_the_cpu(count, programs):
    ranks.run([partial(quietly, each) for each in (*SCENARIOS, partial(random_programs, programs))], count)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu():
    ranks.run([partial(quietly, each) for each in (*SCENARIOS, partial(random_programs, 50))], 2, "cuda")
