"""Hooks and custom autograd functions around a deferred head see, and do, what they do in eager."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as modules

from tests.support import readers
from tests.support.deferred import Halved, Layer, NanoGpt, check, deferred_layer, gradients, is_fused, tokens, twins
from tests.support.heads import flat_loss, head_inputs
from thunder_lossfuse import defer_logits, explain
from thunder_lossfuse._platform import torch_internals

pytestmark = [pytest.mark.usefixtures("eager_device"), pytest.mark.filterwarnings("ignore:thunder_lossfuse")]

RETURNED = {
    "its input": lambda x: x,
    "a view": lambda x: x.view_as(x),
    "a detach": torch.detach,
    "a clone": torch.clone,
    "a cast": lambda x: x.double().float(),
}


@pytest.mark.parametrize("place", ["a later hook", "the head's forward"])
@pytest.mark.parametrize("returned", RETURNED)
def test_a_custom_function_before_the_product(returned, place):
    class Head(nn.Linear):
        def forward(self, hidden):
            return super().forward(Halved.apply(hidden, RETURNED[returned]) if "forward" in place else hidden)

    head = Head(2, 3, bias=False)
    head.weight.data = torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    defer_logits(head, head=head)
    if "hook" in place:
        head.register_forward_pre_hook(lambda _, args: Halved.apply(args[0], RETURNED[returned]))
    hidden = torch.tensor([[1, -1], [0.5, 2]], requires_grad=True)
    F.cross_entropy(head(hidden), torch.tensor([1, 0])).backward()
    torch.testing.assert_close(hidden.grad, torch.tensor([[0.2275, -0.1663], [-0.0871, 0.2306]]), rtol=0, atol=1e-4)
    assert is_fused(head)


def test_a_hook_gets_the_heads_own_input():
    head, hidden, seen = nn.Linear(4, 7), torch.randn(5, 4), []
    defer_logits(head, head=head).register_forward_hook(lambda _, args, logits: seen.extend(args))
    head(hidden)
    assert seen[0] is hidden


BACKWARD_HOOKS = {
    "full": lambda model, hook: model.lm_head.register_full_backward_hook(hook),
    "pre": lambda model, hook: model.lm_head.register_full_backward_pre_hook(hook),
    "legacy": lambda model, hook: model.lm_head.register_backward_hook(hook),
    "the model's": lambda model, hook: model.register_full_backward_hook(hook),
    "global": lambda _, hook: modules.register_module_full_backward_hook(hook),
    "global pre": lambda _, hook: modules.register_module_full_backward_pre_hook(hook),
}


@pytest.mark.parametrize("kind", BACKWARD_HOOKS)
@pytest.mark.filterwarnings("ignore")
def test_a_backward_hook_of_a_module(kind, monkeypatch):
    def results(model):
        seen = []
        with BACKWARD_HOOKS[kind](model, lambda _, *given: seen.append(given)):
            logits, loss = model(*batch)
            (loss + logits.logsumexp(-1).mean()).backward()
        return seen, gradients(model)

    monkeypatch.setattr(modules, "_global_is_full_backward_hook", None)
    batch, models = (tokens(), tokens()), twins(NanoGpt(bias=True))
    ours, eager = map(results, models)
    torch.testing.assert_close(ours, eager)
    assert eager[0] and ("a backward hook of the head" in explain(models[0])) == (kind != "the model's")


def _retained(tensor, loss):
    tensor.retain_grad()
    loss.backward()
    return tensor.grad


def _hooked(register):
    def gradient(tensor, loss):
        seen = []
        register(tensor, seen.append)
        loss.backward()
        return seen[0] if isinstance(seen[0], torch.Tensor) else seen[0][0]

    return gradient


WAYS_TO_A_GRADIENT = {
    "retain_grad": _retained,
    "a hook": _hooked(lambda tensor, hook: tensor.register_hook(hook)),
    "a hook before its node": _hooked(lambda tensor, hook: tensor.grad_fn.register_prehook(hook)),
    "a hook after its node": _hooked(lambda tensor, hook: tensor.grad_fn.register_hook(lambda _, given: hook(given))),
    "autograd.grad": lambda tensor, loss: torch.autograd.grad(loss, tensor)[0],
    "an edge": lambda tensor, loss: torch.autograd.grad(loss, [torch.autograd.graph.get_gradient_edge(tensor)])[0],
}


@pytest.mark.parametrize("way", WAYS_TO_A_GRADIENT)
@pytest.mark.parametrize("watched", ["the logits", "their logsumexp", "that, unsqueezed"])
def test_a_gradient_that_a_fused_reader_would_skip(watched, way):
    def gradient(head):
        logits = head(*operands)
        unsqueezed = (total := logits.logsumexp(-1)).unsqueeze(-1)
        loss = readers.at(logits - unsqueezed, labels).square().sum() + total.sum()
        tensor = {"the logits": logits, "their logsumexp": total, "that, unsqueezed": unsqueezed}[watched]
        return WAYS_TO_A_GRADIENT[way](tensor, loss)

    *operands, labels = head_inputs((4, 5))
    torch.testing.assert_close(gradient(deferred_layer()), gradient(Layer()), rtol=1e-4, atol=1e-4)


def test_a_look_at_the_history_leaves_the_head_fused():
    def program(head, hidden, weight, bias, labels):
        logits = head(hidden, weight, bias)
        assert logits.grad_fn
        return flat_loss(logits, labels)

    check(program, *head_inputs((4, 5)))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_head_that_raises_leaves_no_mode_behind(error):
    def fail(*_):
        raise error

    before, (model, _) = torch_internals.function_modes(), twins(NanoGpt())
    with model.lm_head.register_forward_pre_hook(fail), pytest.raises(error):
        model(tokens())
    assert error is KeyboardInterrupt or torch_internals.function_modes() == before  # torch runs no hook after that one
    model(tokens(), tokens())
    assert is_fused(model) and torch_internals.function_modes() == before


def test_one_model_is_evaluated_while_another_thread_trains_a_second(eager_device):
    def train():
        with torch.device(eager_device):
            while not is_done.is_set():
                trained(*batch)[1].backward()
                optimizer.step()

    (evaluated, eager), (trained, _), batch = twins(NanoGpt()), twins(NanoGpt()), (tokens(), tokens())
    optimizer, is_done = torch.optim.SGD(trained.parameters(), 0.01), threading.Event()
    (thread := threading.Thread(target=train)).start()
    try:
        with torch.no_grad():
            losses = torch.stack([evaluated(*batch)[1] for _ in range(400)])
        assert thread.is_alive()
    finally:
        is_done.set()
        thread.join()
    torch.testing.assert_close(losses, eager(*batch)[1].expand(400))


@pytest.mark.parametrize("program", [readers.z_loss, readers.clipped_policy])
def test_compiled_autograd(program):
    def result(model):
        loss = program(model(ids)[0], labels)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            (loss[0] if isinstance(loss, tuple) else loss).backward()
        return gradients(model)

    ids, labels = tokens(), tokens()
    torch.testing.assert_close(*map(result, twins(NanoGpt())))
