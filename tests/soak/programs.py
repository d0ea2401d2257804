"""Random programs in plain PyTorch, each with a way to draw new inputs of the same shapes and layouts."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.deferred import deferred_layer
from tests.support.heads import flat_loss
from tests.support.helpers import DTYPES
from thunder_lossfuse import functional

LARGEST_SCALED = 100  # a program that scales logits or subtracts a logsumexp rounds at their size


@dataclass
class Program:
    plain: Callable
    inputs: Callable
    operators: list  # of which one must be in the trace
    in_functional: Callable | None = None
    rounds_logits: bool = False
    has_gemm: bool = False

    def largest_logit(self, *args):
        floats = [each for each in args if each is None or each.is_floating_point()]
        if self.has_gemm:
            floats = [F.linear(*floats[start : start + 3]) for start in range(0, len(floats) - 2, 3)]
        sizes = [each.detach().double().abs() for each in floats if each is not None]
        return max(each.where(each < 1e3, 0).max().item() for each in sizes)  # the others are masks


def _dtype(draws):
    return draws.pick("dtype", *DTYPES, torch.bfloat16, torch.bfloat16, torch.float32)


def _scaling(draws):
    return draws.pick("scale", 1.0, 1.0, 1.0, 0.5, 1 / 0.7), draws.pick("cap", None, None, None, 30.0)


def _scaled(logits, scale, cap):
    logits = logits if scale == 1 else logits * scale
    return logits if cap is None else cap * torch.tanh(logits / cap)


def _prefix(draws, in_eager):
    """What a program does to its scores before a loss, and whether that rounds them."""
    scale, cap = (1, None) if in_eager else _scaling(draws)
    is_scaled = scale != 1 or cap is not None
    upcasts = is_scaled or (not in_eager and draws.flag("upcasts"))
    return lambda logits: _scaled(readers.wide(logits) if upcasts else logits, scale, cap), is_scaled


def _scores(draws, name, shape, dim, dtype, is_scaled, trains=True, masks=True):
    place, largest = draws.layout(name), LARGEST_SCALED if is_scaled else math.inf
    return lambda: place(draws.logits(name, shape, dim, dtype, largest, masks)).requires_grad_(trains)


def _class_options(draws, classes):
    """The options, and a function that draws class weights or None."""
    has_weights, place = draws.flag("class weights", 0.3), draws.layout("class weights", ("offset", "stepped"))
    options = {
        "reduction": draws.pick("reduction", "mean", "sum", "none"),
        "label_smoothing": draws.pick("smoothing", 0.0, 0.0, 0.1, 1.0),
    }
    return options, lambda dtype: place((torch.rand(classes) + 0.1).to(dtype)) if has_weights else None


def cross_entropy(draws, in_eager):
    form = draws.pick("form", "labels", "labels", "probabilities", *(() if in_eager else ("shifted", "nll_loss")))
    row_dims = 2 if form == "shifted" else draws.choice((0, 1, 1, 1, 2, 3))
    rows, classes = draws.rows_and_classes(row_dims, 2 if form == "shifted" else 1)
    dim, dtype = row_dims if form == "shifted" else min(1, row_dims), _dtype(draws)
    shape, (prefix, is_scaled) = (*rows[:dim], classes, *rows[dim:]), _prefix(draws, in_eager)
    options, class_weights = _class_options(draws, classes)
    logits, place = _scores(draws, "logits", shape, dim, dtype, is_scaled), draws.layout("target")
    if form != "probabilities":
        options["ignore_index"] = draws.pick("ignore_index", -100, -100, -1, 0)

    def loss(module, x, y, weight):
        if form == "shifted":
            x, y = x[:, :-1].reshape(-1, classes), y[:, 1:].reshape(-1)
        x = prefix(x)
        if form == "nll_loss":
            rest = {name: value for name, value in options.items() if name != "label_smoothing"}
            return F.nll_loss(x.log_softmax(dim), y, weight, **rest)
        return module.cross_entropy(x, y, weight, **options)

    def inputs():
        wide = prefix(torch.zeros((), dtype=dtype)).dtype
        if form == "probabilities":
            return logits(), place((3 * torch.randn(shape)).softmax(dim).to(wide)), class_weights(wide)
        return logits(), place(draws.labels(rows, classes, options["ignore_index"])), class_weights(wide)

    operator = "soft_cross_entropy" if form == "probabilities" else "cross_entropy"
    return Program(partial(loss, F), inputs, [operator], partial(loss, functional), is_scaled)


def _any_dimension(draws):
    rows, classes = draws.rows_and_classes(draws.choice((0, 1, 1, 2, 3)))
    dim = draws.pick("dim", len(rows), len(rows), draws.randint(0, len(rows)))
    return (*rows[:dim], classes, *rows[dim:]), dim


def softmax(draws, in_eager):
    name = draws.pick("function", "softmax", "log_softmax", *(() if in_eager else ("logsumexp",)))
    (shape, dim), (prefix, is_scaled) = _any_dimension(draws), _prefix(draws, in_eager)
    is_scaled |= name == "logsumexp"
    logits = _scores(draws, "logits", shape, dim, _dtype(draws), is_scaled, draws.flag("trains", 0.9))

    def normalized(module, x):
        return getattr(module, name)(prefix(x), dim)

    return Program(partial(normalized, torch), lambda: (logits(),), [name], partial(normalized, functional), is_scaled)


def kl_div(draws, in_eager):
    (shape, dim), (prefix, is_scaled), dtype = _any_dimension(draws), _prefix(draws, in_eager), _dtype(draws)
    log_target, reduction = draws.flag("log_target"), draws.pick("reduction", "none", "sum", "mean", "batchmean")
    are_logits = [not in_eager and draws.flag(f"{name} is logits", 0.7) for name in ("input", "target")]
    trains_target = draws.flag("trains the target", 0.4)

    def normalized(place, logits):
        return logits.log_softmax(dim) if place == 0 or log_target else logits.softmax(dim)

    def operand(place):
        name, trains = ("input", "target")[place], place == 0 or trains_target
        if are_logits[place]:
            # Probabilities that underflow give eager's gradient of the target a NaN that float64's has not.
            moderate = trains_target and place == 1 and not log_target
            if not moderate:
                return _scores(draws, name, shape, dim, dtype, is_scaled, trains, masks=False)
        store = draws.layout(name)

        def values():
            logits = torch.randn(shape)
            return logits if are_logits[place] else normalized(place, logits)

        return lambda: store(values().to(dtype)).requires_grad_(trains)

    def loss(module, *operands):
        given = [normalized(at, prefix(each)) if are_logits[at] else each for at, each in enumerate(operands)]
        return module.kl_div(*given, reduction=reduction, log_target=log_target)

    makers = operand(0), operand(1)
    inputs = lambda: tuple(make() for make in makers)  # noqa: E731
    return Program(partial(loss, F), inputs, ["kl_div", "readout"], partial(loss, functional), is_scaled)


def _head(draws, name, rows, classes, dtype, trained, widths=(1, 7, 16, 40, 64)):
    """A function that draws hidden states, a weight and perhaps a bias."""
    width, has_bias = draws.pick(f"{name}'s width", *widths), draws.flag(f"{name}'s bias")
    places = [draws.layout(f"{name}'s {part}") for part in ("hidden states", "weight", "bias")]

    def operands():
        shapes = (*rows, width), (classes, width), (classes,)
        if math.prod(rows) >= 256 and draws.flag(f"{name} rounds"):
            hidden, weight, bias = map(torch.randn, shapes)
            weight *= 2 / width**0.5
        else:  # Exact logits: over few tokens, eager's rounding of them is too much a matter of luck to be a bound.
            spread = draws.pick(f"{name}'s spread", 2.0**-6, 0.5, 0.5, 4.0)
            hidden, weight, bias = (torch.randint(-1, 2, shape).float() for shape in shapes)
            weight, bias = spread * weight, spread * (bias + draws.choice((0, 0, 32)))
        made = zip(places, (hidden, weight, bias), trained, strict=True)
        made = [place(each.to(dtype)).requires_grad_(trains) for place, each, trains in made]
        return *made[:2], made[2] if has_bias else None

    return operands


def _trained_parts(draws):
    return draws.pick("trained", *[(True, True, True)] * 4, (True, False, False), (False, True, True), (False,) * 3)


def linear_cross_entropy(draws, in_eager):
    (rows, classes), dtype = draws.rows_and_classes(draws.choice((1, 2)), least=2), _dtype(draws)
    (scale, cap), (options, class_weights) = _scaling(draws), _class_options(draws, classes)
    head, place = _head(draws, "head", rows, classes, dtype, _trained_parts(draws)), draws.layout("target")

    def plain(hidden, weight, bias, y, class_weight):
        logits = _scaled(readers.wide(F.linear(hidden, weight, bias)), scale, cap)
        loss = F.cross_entropy(logits.reshape(-1, classes), y.reshape(-1), class_weight, **options)
        return loss.reshape(rows) if loss.ndim else loss

    def in_functional(hidden, weight, bias, y, class_weight):
        more = {"scale": scale, "softcap": cap, "memory_budget": draws.log["budget"], **options}
        return functional.linear_cross_entropy(hidden, weight, y, linear_bias=bias, weight=class_weight, **more)

    def inputs():
        return *head(), place(draws.labels(rows, classes)), class_weights(torch.promote_types(dtype, torch.float32))

    return Program(plain, inputs, ["linear_cross_entropy"], in_functional, rounds_logits=True, has_gemm=True)


def _readers(draws):
    """One of the programs in `tests.support.readers`. They take an even batch of sequences, with a label in each."""
    has_teacher = draws.flag("teacher", 0.35)
    programs = readers.WITH_A_TEACHER if has_teacher else readers.WITH_LABELS
    name = draws.pick("program", *programs)
    (batch, length), classes = draws.rows_and_classes(2, least=2)
    rows, place = (
        (batch - batch % 2, length),
        draws.layout("target", ("offset",) if name == "an index" else ("offset", "padded", "stepped")),
    )
    labels = lambda: place(draws.labels(rows, classes, shares=(0.0, 0.3)).index_fill(1, torch.tensor(1), 0))  # noqa: E731
    return programs[name], has_teacher, rows, classes, labels


def readout(draws, in_eager):
    program, has_teacher, rows, classes, labels = _readers(draws)
    dtype, names = _dtype(draws), ("student", "teacher")[: 1 + has_teacher]
    logits = [_scores(draws, name, (*rows, classes), 2, dtype, True, name == "student", masks=False) for name in names]

    def plain(z, y, *teacher):
        return readers.from_logits(program)(z.contiguous() if program is readers.indexed else z, y, *teacher)

    inputs = lambda: (logits[0](), labels(), *(make() for make in logits[1:]))  # noqa: E731
    return Program(plain, inputs, ["readout", "kl_div", "soft_cross_entropy"], rounds_logits=True)


def linear_readout(draws, in_eager):
    program, has_teacher, rows, classes, labels = _readers(draws)
    dtype = _dtype(draws)
    heads = [_head(draws, "student", rows, classes, dtype, _trained_parts(draws))]
    heads += [_head(draws, "teacher", rows, classes, dtype, (False,) * 3)] if has_teacher else []
    inputs = lambda: (labels(), *(operand for head in heads for operand in head()))  # noqa: E731
    return Program(readers.from_hidden(program), inputs, ["linear_readout"], rounds_logits=True, has_gemm=True)


# Ties leave the top classes open, so those are not drawn.
POST_TRAINING = {name: each for name, each in readers.ONLY_FROM_HIDDEN.items() if name != "top-k"} | readers.MIXTURES
POST_TRAINING |= {name: each for name, each in readers.WITH_LABELS.items() if re.search("loop|parts|padded|temp", name)}
POST_TRAINING |= {"cross-entropy": flat_loss, "log-probabilities": readers.log_probs}
POST_TRAINING |= {"a mask": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0])}


def post_training(draws, in_eager):
    """Its `in_functional` runs under `defer_logits`."""
    name, dtype = draws.pick("program", *POST_TRAINING), _dtype(draws)
    (batch, length), classes = draws.rows_and_classes(2, least=2)
    rows = min(batch - batch % 2, 8), min(length, 10) if "parts" in name else length
    draws.log["rows, classes"] = rows, classes
    heads = [_head(draws, "student", rows, classes, dtype, _trained_parts(draws))]
    has_adapter, is_learned = draws.flag("adapter"), "temp" not in name and draws.flag("learned temperature", 0.3)
    heads += [_head(draws, "adapter", rows, classes, dtype, (True,) * 3, widths=(1,))] if has_adapter else []
    heads += [_head(draws, "teacher", rows, classes, dtype, (False,) * 3)] if name in readers.MIXTURES else []

    def run(layer, labels, *operands):
        logits, teacher = layer(*operands[:3]), operands[3 + 3 * has_adapter :][:3] if name in readers.MIXTURES else ()
        logits = readers.wide(logits + layer(*operands[3:5]) * 0.5 if has_adapter else logits)
        others = [readers.wide(layer(*teacher))] if teacher else []
        return POST_TRAINING[name](logits / operands[-1] if is_learned else logits, labels, *others)

    def inputs():
        labels = draws.labels(rows, classes, shares=(0.0, 0.3)).index_fill(1, torch.tensor(1), 0)
        temperature = (torch.rand(rows[0], 1, 1) + 0.5).to(torch.promote_types(dtype, torch.float32))
        return labels, *(each for head in heads for each in head()), *[temperature.requires_grad_()] * is_learned

    operators = ["linear_readout", "linear_cross_entropy", *["readout"] * (name == "ORPO" and classes <= 64)]
    return Program(partial(run, F.linear), inputs, operators, partial(run, deferred_layer()), True, has_gemm=True)


FROM_LOGITS = (cross_entropy, cross_entropy, cross_entropy, softmax, kl_div)
# By back end. `functional` runs in eager, and nvFuser fuses no linear layer.
FAMILIES = {
    "auto": (*FROM_LOGITS, readout, linear_cross_entropy, linear_cross_entropy, linear_readout),
    "triton": (*FROM_LOGITS, readout, linear_cross_entropy, linear_readout),
    "nvfuser": (*FROM_LOGITS, readout),
    "functional": (*FROM_LOGITS, linear_cross_entropy, linear_cross_entropy),
}
