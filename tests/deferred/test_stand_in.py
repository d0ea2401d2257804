"""Whatever a program does to the stand-in, it gets eager's answer."""

import copy
import gc
import io
import pickle
import re
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.parallel.distributed import _DDPSink
from torch.utils.checkpoint import checkpoint

from tests.support import readers
from tests.support.deferred import Halved, Layer, check, deferred_layer, is_fused, on_head
from tests.support.heads import flat_loss, head_inputs
from tests.support.helpers import as_list
from tests.support.readers import at
from thunder_lossfuse import explain

pytestmark = [pytest.mark.usefixtures("eager_device"), pytest.mark.filterwarnings("ignore:thunder_lossfuse")]


class Picked(torch.autograd.Function):
    """Saves the logits, as a third party's loss kernel does."""

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.logsumexp(-1)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0].softmax(-1).mul_(gradient[..., None])


def _set(z, y):
    view = z.view(-1, 43)
    z[..., 0] = 5.0
    return F.cross_entropy(view, y.view(-1))


def _written_through_a_view(z, y):
    doubled = z * 2
    z[0].zero_()
    return flat_loss(z, y) + flat_loss(doubled, y)


def _written_after_the_loss(z, y):
    return flat_loss(z, y) + z.div_(2).square().mean()


def _written_unseen(z, y):
    doubled = z * 2
    z.data.add_(torch.arange(43))
    return z + doubled


def _assigned(z, y):
    earlier = z.view(-1, 43)
    z.data = z.data.clamp(-0.1, 0.1)
    return flat_loss(z, y) + flat_loss(earlier, y)


def _lent(z, y):
    other = torch.zeros(1, dtype=z.dtype)
    other.data = z.detach()
    other.data.mul_(2)
    return flat_loss(z, y) + other.sum()


def _reshaped_in_place(z, y):
    z = z * 2
    return flat_loss(z.transpose_(0, 1).unsqueeze_(0), y.T)


def _hooked(z, y):
    z.register_hook(lambda gradient: gradient.clamp(max=0.01))
    return flat_loss(z, y)


def _hooked_after_the_loss(z, y):
    scaled = z / 2
    loss = readers.z_loss(scaled, y)[0]
    scaled.register_hook(lambda gradient: gradient.roll(1, -1))
    return loss


def _with_gradient_penalty(z, y):
    loss = flat_loss(z, y)
    return loss + torch.autograd.grad(loss, z, create_graph=True)[0].square().sum()


def _as_a_leaf(z, y):
    leaf = z.detach().requires_grad_()
    return torch.autograd.grad(flat_loss(leaf, y), leaf)[0] * z


def _into(z, y):
    with torch.no_grad():
        return torch.mul(z, 2, out=torch.empty_like(z)), torch.add(z, z, out=z)


def _ramp(z):
    return torch.linspace(0, 10, z.numel(), dtype=z.dtype).view(z.shape)


def mul(input, other):
    if torch.overrides.has_torch_function_unary(input):
        return torch.overrides.handle_torch_function(mul, (input,), input, other)
    return input * input * other


class Counted(torch.Tensor):
    pass


WHOLE = {
    "the logits themselves": (lambda z, y: z.sort().values, "sort reads them"),
    "an unknown function": (lambda z, y: flat_loss(z.relu(), y), "relu reads them"),
    "a factor for each logit": (lambda z, y: flat_loss(z * _ramp(z), y), "mul reads them"),
    "every other class": (lambda z, y: flat_loss(z[..., ::2], y.clamp(max=9)), "a slice has a step"),
    "a mask over the classes": (lambda z, y: z[_ramp(z) > 5], "getitem reads them"),
    "the smallest logits": (lambda z, y: z.topk(3, largest=False).values, "topk reads them"),
    "an addend": (lambda z, y: flat_loss(z + torch.arange(20.0 * 43).view(z.shape) % 3, y), "is added to the logits"),
    "another softmax": (lambda z, y: z.softmax(0).sum(1), "sum reads them"),
    "a factor from the logits": (lambda z, y: (z.log_softmax(-1) * z[..., :1]).sum(-1), "mul reads them"),
    "permuted rows": (lambda z, y: z[0][torch.arange(5).flip(0), y[0].clamp(min=0)], "getitem reads them"),
    "negative weights": (lambda z, y: (z.log_softmax(-1) * _ramp(z).sub(5)).sum(-1), "neither probabilities nor"),
    "costs": (lambda z, y: (z.softmax(-1) * _ramp(z).exp()).sum(-1), "neither probabilities nor"),
    "another library's mul": (lambda z, y: flat_loss(mul(z, 2), y), "reads them"),
    "legacy arguments": (
        lambda z, y: F.kl_div(z.log_softmax(-1), _ramp(z), size_average=False, reduction="batchmean"),
        "kl_div reads them",
    ),
    "a cat": (lambda z, y: flat_loss(torch.cat([z, z * 2]), y.repeat(2, 1)), "scales or caps are joined"),
    "a long chain": (lambda z, y: flat_loss(_chain(z), y), "mul reads them"),
    "another subclass": (lambda z, y: (z + torch.ones(1).as_subclass(Counted)).as_subclass(torch.Tensor), "subclass"),
    "sub_": (lambda z, y: flat_loss(z.sub_(_ramp(z)), y), "sub reads them"),
    "an assignment": (_set, "through another view"),
    "a write through a view": (_written_through_a_view, "zero reads them"),
    "a write after the loss": (_written_after_the_loss, "square reads them"),
    "a write through data": (_written_unseen, "detach stands between"),
    "an assignment to data": (_assigned, "clamp reads them"),
    "an assignment to another's data": (_lent, "an assignment to data reads them"),
    "a new shape in place": (_reshaped_in_place, "transpose reads them"),
    "out": (_into, "mul reads them"),
    "a custom function": (lambda z, y: Picked.apply(z[:, 1:] / 2), "div reads them"),
    "one that returns its input": (lambda z, y: flat_loss(Halved.apply(z, lambda x: x), y), "stands between"),
    "one that clones": (lambda z, y: flat_loss(Halved.apply(z, torch.clone), y), "a custom autograd function"),
    "a checkpoint": (lambda z, y: checkpoint(flat_loss, z, y, use_reentrant=False), "read in a checkpoint"),
    "a hook": (_hooked, "a hook reads their gradient"),
    "a hook after the loss": (_hooked_after_the_loss, "a hook reads their gradient"),
    "a gradient penalty": (_with_gradient_penalty, "asks for their gradient"),
    "a new leaf": (_as_a_leaf, "requires_grad_"),
    "vmap": (lambda z, y: torch.vmap(lambda row: row.logsumexp(-1))(z), "reads them"),
}


def _chain(z):
    for _ in range(300):
        z = z * 1.001
    return z


@pytest.mark.parametrize("name", WHOLE)
def test_what_makes_them_whole(name):
    program, reason = WHOLE[name]
    check(on_head(program), *head_inputs((4, 5)), whole=reason)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("has_the_head", [False, True])
@pytest.mark.parametrize("program", [flat_loss, readers.z_loss])
def test_checkpoints(program, has_the_head, reentrant):
    def gradients(head):
        def loss(first):
            return as_list(program(head(first, weight) if has_the_head else first, labels))[0]

        hidden.grad = weight.grad = None
        inputs = (hidden if has_the_head else head(hidden, weight) for _ in range(2))
        for each in [checkpoint(loss, each, use_reentrant=reentrant) for each in inputs]:
            each.backward()
        return hidden.grad, weight.grad

    (hidden, weight, _, labels), head = head_inputs((4, 5)), deferred_layer()
    torch.testing.assert_close(gradients(head), gradients(Layer()))
    assert is_fused(head) == has_the_head


@pytest.mark.parametrize("how", ["retain_grad", "grad", "inputs", "inputs of a second pass"])
@pytest.mark.parametrize("program", [flat_loss, readers.z_loss])
def test_the_gradient_of_the_logits_after_their_loss(program, how):
    def gradient(head):
        loss = as_list(program((logits := head(*operands)).double(), labels))[0]
        if how == "grad":
            return torch.autograd.grad(loss, [logits, *operands])
        logits.retain_grad() if how == "retain_grad" else None
        loss.backward(retain_graph=True) if "second" in how else None
        loss.backward(inputs=[logits] if "inputs" in how else None)
        return logits.grad

    *operands, labels = head_inputs((4, 5))
    torch.testing.assert_close(gradient(deferred_layer()), gradient(Layer()))


@pytest.mark.parametrize("program", [flat_loss, readers.log_probs])
def test_second_derivatives_and_batches_of_gradients(program):
    def derivatives(head):
        loss = program(head(*operands), labels).sum()
        batch = torch.autograd.grad(loss, operands, torch.arange(3.0), retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(loss, operands, create_graph=True)
        return batch, first, torch.autograd.grad(sum(each.square().sum() for each in first), operands)

    *operands, labels = head_inputs((4, 5))
    torch.testing.assert_close(derivatives(deferred_layer()), derivatives(Layer()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("program", [flat_loss, lambda z, y: z.max(-1).values.square().sum()])
def test_a_second_derivative_after_a_write_to_the_logits(program):
    def derivatives(head):
        loss = program(logits := head(*operands), labels)
        first = torch.autograd.grad(loss + logits.mul_(3).logsumexp(-1).sum(), operands, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), operands)

    *operands, labels = head_inputs((4, 5), dtype=torch.float64)
    torch.testing.assert_close(derivatives(deferred_layer()), derivatives(Layer()))


@pytest.mark.parametrize("gains_it_by", ["a write", "DDP's function"])
@pytest.mark.parametrize(
    "reader", [lambda z, y: readers.at(z.log_softmax(-1, torch.float64), y), lambda z, y: z.topk(2).values]
)
def test_logits_that_gain_a_gradient_late(gains_it_by, reader):
    def program(head, hidden, weight, temperature, labels):
        with torch.set_grad_enabled(gains_it_by != "a write"):
            logits = head(hidden, weight)
        if gains_it_by == "a write":
            logits.div_(temperature)
        else:
            (logits,) = _DDPSink.apply(lambda: ddp, logits)
        return reader(logits, labels).to(hidden.dtype)

    ddp = SimpleNamespace(_ddp_sink_clone=True, static_graph=False, reducer=None)
    hidden, weight, _, labels = head_inputs((4, 5))
    check(program, hidden, weight, torch.tensor(0.8, requires_grad=True), labels)


def test_no_gradient_passes_where_eager_has_none():
    def program(head, hidden, weight, bias, labels):
        logits = head(hidden, weight, bias)
        with torch.no_grad():
            early, view, scaled = head(hidden, weight, bias), logits.view(4, 5, 43), logits * 2
        found = [flat_loss(each, labels) for each in (early, scaled, logits.detach())]
        assert not any(each.requires_grad for each in (*found, early, scaled))
        return flat_loss(logits, labels) * sum(found) + view.logsumexp(-1).sum() + flat_loss(view * 2, labels)

    check(program, *head_inputs((4, 5)))


@pytest.mark.parametrize("made", [False, True])
@pytest.mark.parametrize("read", [False, True])
def test_inference_mode(made, read):
    (*operands, labels), head = head_inputs((4, 5)), deferred_layer()

    def results(head):
        with torch.inference_mode(made):
            logits = head(*(each.detach() for each in operands))
        with torch.inference_mode(read):
            shifted = logits[:, :-1].double()
            return flat_loss(shifted, labels[:, 1:]), readers.entropy(logits), logits[0].reshape(-1) + 1, shifted.exp()

    torch.testing.assert_close(results(head), results(Layer()))
    assert "cross_entropy" in explain(head) and "entropy  " in explain(head)


def test_questions_about_the_tensor_compute_nothing():
    def answers(head):
        z = head(*operands)[1:].transpose(0, 1)
        sizes = z.shape, z.size(1), len(z), z.dim(), z.numel(), z.stride(), z.storage_offset(), z.is_contiguous()
        kinds = z.dtype, z.device, z.type(), z.requires_grad, z.is_leaf, z.grad_fn.name(), torch.is_floating_point(z)
        return sizes, kinds, torch.zeros_like(z).stride(), z.new_ones(2).tolist(), torch.ones(1).to(z).tolist()

    (*operands, _), head = head_inputs((4, 5)), deferred_layer()
    assert answers(head) == answers(Layer())
    assert "Nothing has read" in explain(head)


def _saved(z):
    torch.save({"logits": z}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["logits"]


@pytest.mark.parametrize(
    "read",
    [
        _saved,
        lambda z: pickle.loads(pickle.dumps(z)),
        copy.deepcopy,
        copy.copy,
        lambda z: torch.tensor(z.tolist()),
        lambda z: torch.as_tensor(z.cpu().numpy()),
        lambda z: torch.as_tensor(z.cpu().__array__()),
        torch.from_dlpack,
        lambda z: z.new_empty(0).set_(z.untyped_storage()).view(z.shape),
        lambda z: torch.tensor(float(f"{z[0, 0, 0]:.9f}")),
        lambda z: torch.tensor(z[1, 2, 3].item()),
        lambda z: torch.tensor([z[1, 2, 3], z[0, 0, 0]]),
    ],
)
def test_ways_out_of_torch(read):
    operands = [each.detach() for each in head_inputs((4, 5))[:3]]
    result = read(deferred_layer()(*operands))
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, read(F.linear(*operands)), rtol=0, atol=0)


def test_printing_and_addresses():
    operands = [each.detach() for each in head_inputs((4, 5))[:3]]
    z = deferred_layer()(*operands)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.Tensor.data_ptr(z)  # as a C++ extension would
    with pytest.raises(RuntimeError, match="Cannot access data pointer"), torch._C._DisableTorchDispatch():
        z.sin()  # as one that only reads
    assert str(z) == str(F.linear(*operands))
    assert z[1].data_ptr() == z.data_ptr() + 5 * 43 * 4 == torch.Tensor.data_ptr(z) + 5 * 43 * 4


def test_constants_may_change_after_their_use():
    def program(head, hidden, weight, bias, labels):
        z, labels, mask = head(hidden, weight, bias), labels.clone(), (labels >= 0)[..., None].to(hidden.dtype)
        with torch.no_grad():
            terms = z.log_softmax(-1) * mask
            mask.zero_()
            return terms.sum(-1)

    check(program, *head_inputs((4, 5)))


def test_a_teacher_that_met_the_logits_under_no_grad_gets_no_gradient():
    (*operands, _), teacher = head_inputs((4, 5)), torch.rand(4, 5, 43, requires_grad=True)
    log_q = (head := deferred_layer())(*operands).log_softmax(-1)
    with torch.no_grad():
        terms = teacher * log_q
    assert not terms.sum(-1).requires_grad and is_fused(head)


def test_a_logsumexp_that_was_changed_is_not_taken_for_one():
    def program(z, y):
        return at(z - z.logsumexp(-1, keepdim=True).detach().mul_(2), y)

    check(on_head(program), *head_inputs((4, 5)), whole="sub reads them")


def test_a_teacher_that_trains():
    def program(head, *operands):
        return readers.token_kl(head(*operands[:3]), head(*operands[3:]))

    check(program, *(each.requires_grad_() for each in readers.inputs()[1:]), whole="Detach the teacher")


def test_one_warning_names_the_line():
    (*operands, labels), head = head_inputs((4, 5)), deferred_layer()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.no_grad():
            head(*operands).topk(2)
        for reads in (True, False, True):
            flat_loss(logits := head(*operands), labels).backward()
            _ = reads and (logits.std(), logits.median())
    (warning,) = caught
    (line,) = re.findall(r"made whole at .*(test_stand_in.py:\d+): std reads them", str(warning.message))
    assert re.search(rf"cross_entropy +heads.py:\d+ +1 +linear, view.*\nlogits +{line} +1 .*std reads", explain(head))


@pytest.mark.parametrize("name", ["z-loss and accuracy", "z less its logsumexp", "smoothing by hand"])
def test_nothing_waits_for_the_garbage_collector(name):
    (hidden, weight, bias, labels), head = head_inputs((4, 5)), deferred_layer()
    gc.disable()
    try:
        states = hidden * 2
        memory, logits = weakref.ref(states.untyped_storage()), head(states, weight, bias)
        loss = as_list(readers.WITH_LABELS[name](logits, labels))[0].sum()
        loss.backward()
        del states, logits
        assert memory() is None and loss.grad_fn
    finally:
        gc.enable()


def test_detached_logits_keep_no_history_alive():
    (hidden, weight, bias, _), head = head_inputs((4, 5)), deferred_layer()
    saved = hidden.exp()
    memory, logits = weakref.ref(saved.untyped_storage()), head(saved + 1, weight, bias).detach()
    del saved
    assert memory() is None
    torch.testing.assert_close(logits, F.linear(hidden.exp() + 1, weight, bias))


_STEPS = [
    lambda z: z / 2,
    lambda z: z.tanh(),
    lambda z: z.clone(),
    lambda z: z.detach(),
    lambda z: z.transpose(0, 1),
    lambda z: z.flip(0),
    lambda z: z[..., 1:, :] if z.shape[-2] > 1 else z,
    lambda z: z.contiguous(),
    lambda z: z.log_softmax(-1),
    lambda z: z.softmax(-1),
    lambda z: -z,
    lambda z: z + torch.linspace(0, 1, 43),
    lambda z: z - z.logsumexp(-1, keepdim=True),
    lambda z: z.mul_(2),
]
_READS = [
    lambda z: flat_loss(z, torch.arange(z[..., 0].numel()) % 43),
    lambda z: z.logsumexp(-1).square().sum(),
    lambda z: at(z, torch.ones(z.shape[:-1], dtype=torch.int64)).sum(),
    lambda z: readers.entropy(z).mean(),
    lambda z: z.sum(-1).mean(),
    lambda z: z.max(-1).values.sum(),
    lambda z: z.square().mean(),
]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(_STEPS + _READS), st.booleans()), max_size=8))
def test_any_sequence_of_steps_writes_and_reads(operations):
    def results(head):
        tensors, total = [head(*operands)], operands[0].sum()
        for place, operation, has_gradient in operations:
            with torch.set_grad_enabled(has_gradient or place % 2 == 0):
                result = operation(tensors[-1 - place % len(tensors)])
            total = total + result if operation in _READS else total
            tensors += [] if operation in _READS else [result]
        return total, torch.autograd.grad(total, operands, materialize_grads=True), [each.detach() for each in tensors]

    torch.manual_seed(0)
    operands = head_inputs((3, 4), dtype=torch.float64)[:3]
    try:
        expected = results(Layer())
    except RuntimeError:  # a write that autograd refuses
        return
    torch.testing.assert_close(results(deferred_layer()), expected)
