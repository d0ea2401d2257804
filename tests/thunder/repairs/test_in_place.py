"""Programs that write in place."""

import copy
import random

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.heads import FUSED, flat_loss, head_inputs
from tests.support.helpers import assert_matches_eager, check, compiled_with_lossfuse, executors, extended, leaf
from tests.support.writes import draw_program, outcome
from thunder_lossfuse import explain


def test_a_tensor_divided_by_its_sum(default_device, via):
    def fn(x):
        p = x * 1
        p /= p.sum()
        return p[0]

    x = torch.tensor([1.0, 3.0], requires_grad=True)
    assert torch.autograd.grad(compiled_with_lossfuse(fn, via)(x), x)[0].tolist() == [0.1875, -0.0625]


def _small_head():
    h, w = torch.tensor([[1, -1], [0.5, 2]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    return h.requires_grad_(), w.requires_grad_(), torch.tensor([1, 0])


def test_a_loss_scaled_after_a_graph_break(chunk_device):
    def fn(h, w, y):
        loss = F.cross_entropy(F.linear(h, w), y)
        torch._dynamo.graph_break()
        loss *= 4
        return loss

    h, w, y = _small_head()
    (gradient,) = torch.autograd.grad(check(fn, h, w, y, uses=FUSED, via="thunderfx")(h, w, y), h)
    torch.testing.assert_close(gradient, torch.tensor([[1.8199, -1.3305], [-0.6964, 1.8446]]), rtol=0, atol=1e-4)


def test_a_term_added_after_a_split(default_device):
    def fn(h, w, y):
        loss = F.cross_entropy(F.linear(h, w), y)
        loss += (torch.bincount(y, minlength=2) * h.square()).sum()
        return loss

    check(fn, *_small_head(), uses=FUSED, via="thunderfx")


@pytest.mark.usefixtures("quick_inductor")
@pytest.mark.parametrize("seeds", [range(8), extended(range(8, 200))], ids=["few", "many"])
def test_random_programs(default_device, via, seeds):
    compared = 0
    for seed in seeds:
        source, program = draw_program(random.Random(seed), breaks=via == "thunderfx")
        torch.compiler.reset()
        actual, expected = outcome(compiled_with_lossfuse(program, via)), outcome(program)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=lambda text: source + text)  # noqa: B023
        compared += any(each.any() for each in expected[1])
    assert compared > len(seeds) * 0.9


def _hidden_states_change(h, w, b, y):
    states = h * 1
    z = F.linear(states, w.detach(), b)
    states.mul_(2)
    return flat_loss(z, y), states


def _weight_changes(h, w, b, y):
    weight = w.detach() * 1
    z = F.linear(h.detach(), weight, b)
    weight.mul_(2)
    return flat_loss(z, y), weight


def _labels_change(h, w, b, y):
    loss = flat_loss(F.linear(h, w, b), y.clone())
    y.zero_()
    return loss


def _temperature(h, w, b, y):
    z = F.linear(h, w)
    z += b
    z.view(-1, z.shape[-1]).div_(0.5)
    return flat_loss(z, y)


def _in_a_checkpoint(h, w, b, y):
    def layer(h):
        p = h.exp() + 1
        p /= p.sum(-1, keepdim=True)
        p[..., 0] *= 3
        return p

    return flat_loss(F.linear(checkpoint(layer, h, use_reentrant=False), w, b), y)


@pytest.mark.parametrize("fn", [_hidden_states_change, _weight_changes, _labels_change, _temperature, _in_a_checkpoint])
def test_a_head_is_fused_beside_writes(chunk_device, via, fn):
    check(fn, *head_inputs((2, 6)), uses=FUSED, via=via, scale=10)


def test_augmented_assignments_that_thunder_lacks(default_device, via):
    def fn(mask, counts):
        row, first = mask[0], counts[0]
        row &= mask[1]
        row |= counts[1] > 5
        row ^= counts[0] > 1
        first //= 2
        first %= 3
        return mask.sum(), counts.sum()

    arguments = torch.tensor([[True, True, False], [False, True, True]]), torch.tensor([[9, 1, 7], [2, 4, 6]])
    ours, eager = copy.deepcopy(arguments), copy.deepcopy(arguments)
    torch.testing.assert_close((compiled_with_lossfuse(fn, via)(*ours), ours), (fn(*eager), eager))


def test_an_input_in_another_layout_is_compiled_again(default_device):
    def fn(x):
        y = x * 1
        y.reshape(-1).mul_(2)  # a copy unless `y` is contiguous
        return y

    compiled = compiled_with_lossfuse(fn)
    for x in (leaf(3, 3), leaf(3, 3).detach().T.requires_grad_(), leaf(3, 3)):
        assert_matches_eager(compiled, fn, x)
    assert thunder.cache_misses(compiled) == 2


def _channels_last(x):
    return x.permute(0, 3, 1, 2)


# In eager, `contiguous` copies most of these results.
LAYOUTS = {
    "a convolution": lambda x: F.conv2d(x, x.new_ones(3, 4, 1, 1)),
    "channels last": lambda x: F.conv2d(_channels_last(x), x.new_ones(3, 4, 1, 1)),
    "pooling": lambda x: F.avg_pool2d(_channels_last(x), 2),
    "cat": lambda x: torch.cat([_channels_last(x)] * 2),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3),
    "einsum": lambda x: torch.einsum("abij,abjk->akbi", x, x),
    "an inverse": lambda x: torch.linalg.inv(x.detach().triu(1) + x.new_ones(4, 4).tril().triu()) + x.sum(),
    "an index": lambda x: _channels_last(x)[torch.arange(2)],
    "a softmax": lambda x: _channels_last(x).softmax(-1),
    "a norm": lambda x: F.layer_norm(_channels_last(x), (4,)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_reaches_a_result_only_if_eager_does_not_copy_it(default_device, layout):
    def fn(x):
        result = LAYOUTS[layout](x) * 1
        result.contiguous().mul_(2)
        return result.sin()

    assert_matches_eager(compiled_with_lossfuse(fn), fn, leaf(2, 4, 4, 4), scale=1000)


SHARED_INPUTS = {
    "the same": lambda x: (x, x),
    "a reshape": lambda x: (x, x.view(-1)),
    "halves": lambda x: (x[:2], x[2:]),
    "strangers": lambda x: (x, x + 1),
    "overlapping": lambda x: (x[:3], x[1:]),
}


def _with_shared_inputs(fn, how):
    torch.manual_seed(0)
    x = leaf(4, 2)
    result = fn(*SHARED_INPUTS[how](y := x * 1)) + y.square().sum()
    return result, torch.autograd.grad(result, x)


def _writes_the_first(a, b):
    """Of `b` itself, `sin` would save values that the write changes."""
    before = b.clone().sin().sum()
    a *= 3
    return before + b.cos().sum()


def test_inputs_that_share_memory(default_device):
    compiled = compiled_with_lossfuse(_writes_the_first)
    for how in ("strangers", "the same", "a reshape", "halves", "strangers"):
        torch.testing.assert_close(_with_shared_inputs(compiled, how), _with_shared_inputs(_writes_the_first, how))


def _assigns_an_item(a, b):
    a[1] = 3
    return b.cos().sum()


def _adds_to_an_item(a, b):
    a[1] += 3
    return b.cos().sum()


def _calls_a_method(a, b):
    a.mul_(3)
    return b.cos().sum()


@pytest.mark.parametrize(
    ("fn", "line"), [(_writes_the_first, 3), (_assigns_an_item, 1), (_adds_to_an_item, 1), (_calls_a_method, 1)]
)
def test_inputs_that_overlap_raise_or_run_in_eager(default_device, fn, line):
    where = f"test_in_place.py:{fn.__code__.co_firstlineno + line}"
    with pytest.raises(NotImplementedError, match=f"{where} cannot be compiled: its target overlaps"):
        _with_shared_inputs(compiled_with_lossfuse(fn), "overlapping")
    with pytest.warns(UserWarning, match=f"thunder_lossfuse: .* runs in eager, as .*{where} "):
        actual = _with_shared_inputs(compiled_with_lossfuse(fn, "thunderfx"), "overlapping")
    torch.testing.assert_close(actual, _with_shared_inputs(fn, "overlapping"))


def _through_bits(x, y):
    logits = x + 1
    logits.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return F.cross_entropy(logits, y)


def test_a_write_through_a_view_that_cannot_be_followed(default_device):
    args = torch.randn(4, 5), torch.randint(5, (4,))
    with pytest.raises(NotImplementedError, match=f"test_in_place.py:{_through_bits.__code__.co_firstlineno + 2} "):
        compiled_with_lossfuse(_through_bits)(*args)
    compiled = compiled_with_lossfuse(_through_bits, "thunderfx")
    with pytest.warns(UserWarning, match="runs in eager"):
        torch.testing.assert_close(compiled(*args), _through_bits(*args))
    assert "runs uncompiled, as the write in place" in explain(compiled)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.mul_(2)
        return x + 1

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


class Normalized(torch.autograd.Function):
    """Written as a fused loss would be, to save memory. Its backward is not its forward's derivative."""

    @staticmethod
    def forward(ctx, x):
        p = x.exp()
        row = p[0]
        p /= p.sum()
        p.t()[1] = 0
        ctx.save_for_backward(row)
        return p + 1

    @staticmethod
    def backward(ctx, upstream):
        gradient = upstream.clone()
        gradient.t().mul_(3)
        gradient[1] -= ctx.saved_tensors[0]
        return gradient


@pytest.mark.parametrize("training", [False, True])
def test_writes_inside_a_custom_function(default_device, via, training):
    def fn(x):
        return (Normalized.apply(x * 2) * x).sum()

    assert_matches_eager(compiled_with_lossfuse(fn, via), fn, torch.randn(2, 3, requires_grad=training), scale=10)


def test_what_eager_refuses_and_a_custom_function_that_writes():
    line = Doubled.forward.__code__.co_firstlineno + 2
    with pytest.raises(RuntimeError, match=f"test_in_place.py:{line} .* custom autograd function changes a tensor"):
        compiled_with_lossfuse(lambda x: Doubled.apply(x * 1))(leaf(2))
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        compiled_with_lossfuse(lambda x: x.sum().mul_(x))(leaf(2))
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        compiled_with_lossfuse(lambda x: x.mul_(2))(leaf(2))


def test_a_parameter_that_is_updated_under_no_grad(default_device, via):
    def fn(w, x):
        with torch.no_grad():
            w.clamp_(-1, 1)
        return (w * w * x).sum()

    assert_matches_eager(compiled_with_lossfuse(fn, via), fn, leaf(8), leaf(8))


def test_symbolic_sizes(default_device):
    def fn(x):
        y = x.exp() + 1
        y /= y.sum()
        y[0] = y.sum()
        y.t().mul_(2)
        return y.sin()

    compiled = thunder.jit(fn, executors=executors()[:1], cache="symbolic values")
    for rows in (3, 5):
        assert_matches_eager(compiled, fn, torch.randn(rows, 4, requires_grad=True), scale=1)
    assert thunder.cache_misses(compiled) == 1


def test_results_that_share_memory_still_do(default_device, via):
    def fn(x, buffer):
        y = x * 2
        return y, y.t()[1:], buffer[1:], (y + 1).view(-1)

    def then_written(fn):
        def program(x, buffer):
            whole, part, of_buffer, alone = fn(x, buffer)
            part *= 3
            of_buffer += x[1:]
            alone[0] = 0
            return whole, buffer, alone

        return program

    assert_matches_eager(then_written(compiled_with_lossfuse(fn, via)), then_written(fn), leaf(3, 2), torch.randn(3, 2))


def test_running_statistics_may_change_before_the_backward_pass(device):
    x, y = leaf(2, 4, 5), torch.randint(5, (4,))
    ours, eager = torch.nn.BatchNorm1d(5), torch.nn.BatchNorm1d(5)
    gradients = [
        torch.autograd.grad(F.cross_entropy(norm(x[0]) + norm(x[1]), y), x)
        for norm in (compiled_with_lossfuse(ours), eager)
    ]
    assert not ours.running_var.requires_grad
    torch.testing.assert_close((gradients[0], ours.running_var), (gradients[1], eager.running_var))
