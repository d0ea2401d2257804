"""The table by itself: it walks eager calls here, and what it says is evaluated in plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tests.support.readers import WITH_A_TEACHER, WITH_LABELS, logit_inputs
from thunder_lossfuse._core.statistics import scaled
from thunder_lossfuse._recognition.layers import heads_of
from thunder_lossfuse._recognition.logits import Logits, logits_of
from thunder_lossfuse._recognition.records import Known
from thunder_lossfuse._recognition.rows import backwards
from thunder_lossfuse._recognition.signatures import FUNCTIONS
from thunder_lossfuse._recognition.table import recognize
from thunder_lossfuse._recognition.values import Reader


class Walk(TorchFunctionMode):
    """A front end for eager calls. The readers' results are replaced with what the table says that they are."""

    def __init__(self):
        super().__init__()
        self.found, self.readers = {}, []

    def known(self, tensor):
        return self.found.setdefault(id(tensor), Known(tensor))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in FUNCTIONS:
            parts = result if func.__name__ in ("unbind", "split") else [result]
            for place, each in enumerate(parts):
                if isinstance(each, torch.Tensor):
                    self.learn(func.__name__, each, args, kwargs or {}, place)
            return result

        def apply(name, *given):
            own = result.squeeze(-1) if name == "logsumexp" and result.ndim == given[0].ndim else result
            return self.learn(f"lossfuse_{name}", own, given, {})

        made = FUNCTIONS[func].parse(args, kwargs or {}).fused(apply, result.dtype)
        return made if id(made) in self.found else self.learn("unsqueeze", made, (self.last, -1), {})

    def learn(self, name, result, args, kwargs, place=0):
        if any(result is each for each in args):
            return result
        found = recognize(name, result, *tree_map_only(torch.Tensor, self.known, (args, kwargs)), place)
        known = self.found[id(result)] = found if isinstance(found, Known) else found.of(result)
        self.last = result
        if known.fact(Reader):
            self.readers.append(known.fact(Reader))
        return result


def restated(logits):
    """From the root, without any of the tensors that a readout skips."""
    root = scaled(logits.root.tensor[..., slice(*logits.classes or (None,))], logits.scaling)
    if logits.row_scale:
        factors = logits.row_scale.values(root, root.dtype)
        root = root * backwards(logits.maps_around_row_scale[0], factors)[..., None]
    return torch.stack([logits.to_operand_rows(column) for column in root.unbind(-1)], -1)


def evaluated(reader):
    request = reader.bind()

    def of(value):
        z, log_q = restated(value.p), value.q and restated(value.q).log_softmax(-1)
        log_p, label = z.log_softmax(-1), None if request.label is None else request.label[..., None]
        if value.parts:
            log_a, log_b = (each.log_weights(z, z.dtype)[..., None] for each in value.parts)
            log_q = torch.logaddexp(log_p + log_a, log_q + log_b)
        return {
            "logsumexp": lambda: z.logsumexp(-1),
            "argmax": lambda: z.argmax(-1),
            "logit": lambda: z.gather(-1, label)[..., 0],
            "log_prob": lambda: log_p.gather(-1, label)[..., 0],
            "log_prob_sum": lambda: log_p.sum(-1),
            "cross_entropy": lambda: -(log_p.exp() * log_q).sum(-1),
        }.get(value.name, lambda: (log_p.exp() * (log_p - log_q)).sum(-1))()

    return request.finish(*map(of, reader.values)).reshape(reader.result.shape)


PROGRAMS = WITH_LABELS | WITH_A_TEACHER


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_reader_is_a_formula_of_the_given_logits(name):
    z, y, t = logit_inputs(dtype=torch.float64)
    with Walk() as walk:
        PROGRAMS[name](z, y, *[t] * (name in WITH_A_TEACHER))
    assert walk.readers
    for reader in walk.readers:
        assert {id(each.root.tensor) for each in reader.logits} <= {id(z), id(t)}
        torch.testing.assert_close(evaluated(reader), reader.result.tensor)


def after(program, *tensors):
    with Walk() as walk:
        result = program(*tensors)
    return walk.known(result)


@pytest.mark.parametrize(
    "steps",
    [
        lambda z: z.transpose(0, 1).contiguous().view(-1, 7),
        lambda z: z[1:, :-2].double() / 3,
        lambda z: z[..., -1, :] * -2,
        lambda z: z[-2].swapaxes(0, 0)[1:9],
        lambda z: 5 * torch.tanh(z.movedim(1, 0) / 5) / 0.7,
    ],
)
def test_pending_steps_lead_back_to_the_layer(steps):
    hidden, weight, bias = torch.randn(3, 4, 5), torch.randn(5, 7), torch.randn(1, 7)
    known = after(lambda h, w, b: steps(h @ w + b), hidden, weight.requires_grad_(), bias)
    logits = logits_of(known)
    torch.testing.assert_close(F.linear(*heads_of(logits.root.linear)[0][:3]), logits.root.tensor)
    torch.testing.assert_close(restated(logits), known.tensor, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda z: z.relu() / 2, "relu stands between"),
        (lambda z: z + z.flip(0), "is added to the logits"),
        (lambda z: z[..., :4][..., 1:], "cuts the classes twice"),
        (lambda z: z[::2], "has a step"),
        (lambda z: z.view(4, 2, 3), "mixes the classes"),
        (lambda z: z * 1e30, "no ordinary constant"),
        (lambda z: z.div(2, rounding_mode="floor"), "div stands between"),
        (lambda z: z[None, 1], "getitem stands between"),
        (lambda z: z.view(torch.int32), "view stands between"),
    ],
)
def test_a_refusal_has_its_reason(program, reason):
    known = after(lambda h, w: program(F.linear(h, w)), torch.randn(4, 3), torch.randn(6, 3))
    logits = Logits(known, (known.ndim - 1,)).unwound(lambda step, earlier: True)
    assert logits.root.linear is None and reason in logits.obstacle


def _terms_made_under_no_grad(z):
    log_p = z.log_softmax(-1)
    with torch.no_grad():
        terms = log_p * 2
    return (terms * z[:, :1]).sum(-1)


@pytest.mark.parametrize(
    "program",
    [
        lambda z: (z.softmax(-1) * ((z.log_softmax(-1) - (z * 2).log_softmax(-1)) * 2)).sum(-1),
        lambda z: torch.sub(z.log_softmax(-1), z.log_softmax(-1), alpha=2).sum(-1),
        lambda z: z.log_softmax(-1).masked_fill(z[:, :1] > 0, 1.0).sum(-1),
        lambda z: (z - (z * 2).logsumexp(-1, keepdim=True)).sum(-1),
        lambda z: (z - z.detach().logsumexp(-1, keepdim=True)).sum(-1),
        lambda z: z.log_softmax(-1).sum(0),
        lambda z: z.log_softmax(0).sum(-1),
        _terms_made_under_no_grad,
    ],
)
def test_what_only_resembles_a_reader_is_none(program):
    assert after(program, torch.randn(4, 6, requires_grad=True)).fact(Reader) is None
