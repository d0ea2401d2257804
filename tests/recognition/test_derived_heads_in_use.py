"""What derived heads cost, what may happen around them, and the reasons where none is derived."""

import gc
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import deferred
from tests.support.edited import PROGRAMS, capped, class_mask, inputs, of_logits, of_matrix, seen
from tests.support.heads import flat_loss, gemm_count, peak_bytes, step, tune
from tests.support.helpers import assert_matches_eager, compiled_with_lossfuse, extended
from tests.support.readers import entropy, temperatures
from thunder_lossfuse import explain
from thunder_lossfuse._deferred.head import DeferredHead

pytestmark = pytest.mark.filterwarnings("ignore:thunder_lossfuse")
ONE_OF_EACH = ["log-Q after a temperature", "seen items", "ArcFace", "CLIP with scaled logits", "MusicGen"]


@pytest.fixture(params=["thunder", "deferred"])
def on_front_end(request):
    """Returns a program's function of its inputs, and what `explain` takes."""

    def build(program, **options):
        if request.param == "thunder":
            return (compiled := compiled_with_lossfuse(lambda *args: program(F.linear, *args), **options)), compiled
        return partial(program, head := deferred.deferred_layer()), head

    return build


@pytest.mark.parametrize(
    "name",
    [
        "seen items",
        *map(extended, ["ArcFace", "a vector after a cap", "a diagonal filled", "MusicGen", "a sigmoid cap"]),
    ],
)
def test_the_peak_is_far_below_the_logits(on_front_end, name, monkeypatch):
    tune(monkeypatch, chunk_rows=32)
    fn, _ = on_front_end(PROGRAMS[name])
    args = inputs(rows=(256, 4), classes=1026)
    fn(*args).backward()
    assert peak_bytes(lambda: fn(*args).backward()) < 1024 * 1026 * 4 / 4


@pytest.mark.parametrize(("name", "gemms"), [("seen items", 3), ("MusicGen", 3), ("ArcFace", 4)])
def test_the_gemms(on_front_end, name, gemms):
    """A deferred margin takes a sweep for the label's logit."""
    fn, _ = on_front_end(PROGRAMS[name])
    args = inputs(rows=(6, 4))
    fn(*args).backward()
    assert 1.5 < gemm_count(lambda: fn(*args).backward(), 24, args[1]) <= gemms


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_under_autocast(default_device, on_front_end, name):
    fn, explained = on_front_end(PROGRAMS[name])
    args = inputs(rows=(8, 12), width=32)
    args = *args[:2], *(own.detach() for own in args[2:])
    exact = step(partial(PROGRAMS[name], F.linear), *args)
    with torch.autocast(default_device, torch.bfloat16):
        ours = step(fn, *args)
    for actual, expected in zip(ours, exact, strict=True):
        assert (actual - expected).norm() <= 0.02 * expected.norm()
    assert "logits spared" in explain(explained) and "bfloat16" in explain(explained)


@pytest.mark.parametrize("trained", [(), (0,), (1,), (4,)], ids=["nothing", "hidden", "weight", "vector"])
@pytest.mark.parametrize("name", ["log-Q after a temperature", "CosFace by scatter_add", "chunks of a sequence"])
def test_only_some_operands_train(eager_device, name, trained):
    args = [own.detach().requires_grad_(place in trained) for place, own in enumerate(inputs())]
    deferred.check(PROGRAMS[name], *args)


def _hooked(hook):
    def layer(linear, *operands):
        logits = linear(*operands)
        logits.register_hook(hook)
        return logits

    return lambda program: lambda linear, *args: program(partial(layer, linear), *args)


def _twice(program):
    def run(linear, *args):
        loss = program(linear, *args)
        return loss + torch.autograd.grad(loss, args[0], retain_graph=True)[0].square().sum()

    return run


AROUND = {
    "a hook that scales": _hooked(lambda grad: None if grad is None else grad * -2),
    "a hook that passes it on": _hooked(lambda grad: grad),
    "a checkpoint": lambda program: partial(checkpoint, program, use_reentrant=False),
    "two backward passes": _twice,
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_around_a_deferred_head(eager_device, name, around):
    program, head = AROUND[around](PROGRAMS[name]), deferred.deferred_layer()
    assert_matches_eager(partial(program, head), partial(program, F.linear), *inputs(), scale=1.0, norm=2)
    assert deferred.is_fused(head) or around == "a hook that scales" or ("CLIP" in name and "hook" in around)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_step_leaves_no_head_behind(name):
    def heads():
        return sum(type(own) is DeferredHead for own in gc.get_objects())

    gc.collect()
    before = heads()
    PROGRAMS[name](deferred.deferred_layer(), *inputs()).backward()
    gc.collect()
    assert heads() == before


def test_a_loss_at_a_learned_temperature_goes_on_sharing_its_gemms():
    program = of_logits(lambda z, y, v: flat_loss(z := z * v[0].exp(), y) + entropy(z).mean(), has_bias=False)
    fn, args = partial(program, deferred.deferred_layer()), inputs()
    counts = [gemm_count(lambda: fn(*args).backward(), 20, args[1]) for _ in range(4)]
    assert counts[0] == 7 and counts[-1] <= 4


def test_a_joined_head_that_is_not_read_gets_zeros(eager_device):
    head, (hidden, weight, _, labels, _) = deferred.deferred_layer(), inputs()
    unread = weight.detach().clone().requires_grad_()
    flat_loss(torch.stack([head(hidden, weight), head(hidden, unread)])[0], labels).backward()
    assert deferred.is_fused(head) and weight.grad.any() and unread.grad.equal(torch.zeros_like(unread))


def test_a_hook_behind_a_detach_does_not_run(eager_device):
    def program(z, y, v):
        (z := z - v).register_hook(lambda grad: pytest.fail("eager's backward pass does not come here"))
        return (z.detach() * v[0]).logsumexp(-1)

    deferred.check(of_logits(program), *inputs())


def test_a_vector_that_changes_before_the_loss_counts_as_it_was(eager_device):
    def program(z, y, v):
        z = z - (log_q := v.detach().clone())
        log_q.zero_()
        return flat_loss(z, y)

    deferred.check(of_logits(program), *inputs())


def test_an_index_out_of_range_raises(on_front_end):
    fn, _ = on_front_end(of_logits(lambda z, y, v: flat_loss(z.scatter(-1, y[..., None] - 50, 0.0), y)))
    with pytest.raises(RuntimeError, match="out of bounds"):
        fn(*inputs())


def test_an_adapter_before_a_vector(on_front_end):
    def program(linear, hidden, weight, bias, y, v):
        z = linear(hidden, weight.detach(), None) + linear(hidden[..., :2].sin(), weight[:, :2], None) * 2
        return flat_loss((z / 0.5 - v).masked_fill(class_mask(z), -math.inf), y)

    fn, explained = on_front_end(program)
    assert_matches_eager(fn, partial(program, F.linear), *inputs(), scale=1.0)
    assert "linear, adapter, class vector, class mask" in explain(explained)


@pytest.mark.filterwarnings("ignore:The 'symbolic values' cache")
def test_with_symbolic_sizes():
    def program(hidden, weight, bias, y, v):
        z = (F.linear(hidden, weight, bias)[:, :-1] / 0.5 - v).scatter(-1, y[:, 1:, None] - 1, -1e9)
        return flat_loss(z, y[:, 1:])

    compiled = compiled_with_lossfuse(program, cache="symbolic values")
    for rows in ((4, 5), (3, 7)):
        assert_matches_eager(compiled, program, *inputs(rows), scale=1.0)
    assert "logits spared" in explain(compiled), explain(compiled)


def _scattered(z, y):
    return z.scatter(-1, seen(y, z), -2.0)


REFUSED = {
    "replaced twice": lambda z, y, v: _scattered(_scattered(z, y), y + 1),
    "before and after a cap": lambda z, y, v: capped(_scattered(z, y)) - v.detach(),
    "after a scatter of several": lambda z, y, v: _scattered(z, y) - v,
    "after a cap or a scatter": lambda z, y, v: capped(z) * v,
    "beside a bias": lambda z, y, v: z / temperatures(y) - v,
    "after a stack or a cat": lambda z, y, v: torch.cat([z[:2], z[2:]]) - v,
    "scales or caps are joined": lambda z, y, v: torch.cat([z[:2], z[2:] * 2]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_is_right_and_gives_its_reason(on_front_end, reason):
    program = of_logits(lambda z, y, v: flat_loss(REFUSED[reason](z, y, v), y))
    fn, explained = on_front_end(program)
    assert_matches_eager(fn, partial(program, F.linear), *inputs(), scale=1.0)
    assert reason in explain(explained)


def test_a_bias_before_a_transpose_is_explained(on_front_end):
    program = of_matrix(lambda z, y, v: F.cross_entropy(z.T, y.repeat(3)[:42].remainder(20)))
    fn, explained = on_front_end(program)
    assert_matches_eager(fn, partial(program, F.linear), *inputs(), scale=1.0)
    assert "transposed after a bias" in explain(explained)


@pytest.mark.parametrize("returned", [0, 1], ids=["the layer's", "the edited"])
def test_logits_that_are_returned_are_computed_once(returned):
    program = partial(of_logits(lambda z, y, v: (flat_loss(edited := z - v, y), (z, edited)[returned])), F.linear)
    compiled, args = compiled_with_lossfuse(lambda *args: program(*args)), inputs()
    assert_matches_eager(compiled, program, *args, scale=1.0)
    assert "are returned" in explain(compiled), explain(compiled)
    assert gemm_count(lambda: compiled(*args), 20, args[1]) == 1


@pytest.mark.parametrize("edit", [lambda z, v: z, lambda z, v: z - v], ids=["plain", "edited"])
def test_a_loss_for_each_token_of_a_view_under_no_grad(edit):
    program = partial(of_logits(lambda z, y, v: flat_loss(edit(z, v), y, reduction="none")), F.linear)
    compiled, args = compiled_with_lossfuse(lambda *args: program(*args)), inputs()
    with torch.no_grad():
        torch.testing.assert_close(compiled(*args), program(*args))
    assert "logits spared" in explain(compiled), explain(compiled)
