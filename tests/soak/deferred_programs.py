"""Draws whole training programs around a head, as source text, so that a failure prints a program that can be read."""

import random
import textwrap
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.support import readers
from tests.support.deferred import Halved

CLASSES, WIDTH = 23, 8

# Each makes a tensor from `{z}`, and keeps the classes last.
STEPS = [
    *("{z}[..., :-3]", "{z}[..., 2:]", "{z}[..., :-1, :]", "{z}[1:]", "{z}.narrow(-2, 1, 1)", "{z}.chunk(2)[0]"),
    *(
        "{z}.flatten(0, -2)",
        "{z}.transpose(0, -2)",
        "{z}.reshape(-1, 1, {z}.shape[-1])",
        "{z}[None]",
        "{z}.unbind()[0]",
    ),
    *("{z}[labels({z}, 0) > 5]", "{z}.contiguous()", "{z}.clone()", "{z}.detach()", "{z}.data", "{z}.flip(0)"),
    *("wide({z})", "wide({z})", "{z}.double()", "{z}.float()", "{z} / 0.7", "{z} * -1.5", "3 * ({z} / 3).tanh()"),
    *("{z} / temperature", "{z} / (1 + noise({z})[..., :1])", "{z} + shift[: {z}.shape[-1]]", "{z} + noise({z})"),
    *("{z}.log_softmax(-1)", "{z} - {z}.logsumexp(-1, keepdim=True)", "{z} - watched({z}.logsumexp(-1, keepdim=True))"),
    *("{z} - shift[: {z}.shape[-1]].detach()", "{z} * shift[: {z}.shape[-1]]", "4 * (({z} + 1) / 3).sigmoid()"),
    *("{z}.masked_fill(shift[: {z}.shape[-1]] > 0.5, -3.0)", "with_margin({z})", "{z}.flatten(0, -2).T"),
    *("{z}.scatter(-1, several_labels(labels({z}, 1), {z}.shape[-1]), -2.0)", "{z}[..., :12].unflatten(-1, (2, 6))"),
    *("torch.stack([{z}, {z} - temperature])", "torch.cat([{z}[1:], {z}.detach()])"),
    *("Halved.apply({z}, {how})", "{z}[..., -1:, :4].detach().clone()"),
]
WRITES = [
    *("{z}.div_(2)", "{z} *= 1.5", "{z}.tanh_()", "{z}[..., 0] = 0.5", "{z}[0].zero_()", "{z}.add_(noise({z}))"),
    *("{z}.div_(temperature)", "see(assigned({z}))", "{z} -= shift[: {z}.shape[-1]]"),
    *(
        "{z}.scatter_(-1, labels({z}, 2).clamp(min=0)[..., None], -1.0)",
        "{z}.masked_fill_(shift[: {z}.shape[-1]] > 0, 0)",
    ),
]
HOOKS = [
    f"if not {{z}}.is_leaf: {each}"  # torch 2.11 crashes at a hook on a view that was made under no_grad
    for each in (
        *("{z}.register_hook(see)", "{z}.register_hook(lambda g: g * 2)", "retain({z})"),
        *("{z}.register_hook(lambda g: None)", "{z}.register_hook(lambda g: g / -4)", "{z}.register_hook(torch.sin)"),
        "{z}.grad_fn.register_prehook(lambda g: see(g[0]))",
    )
]
READERS = [
    *("cross_entropy({z}, {seed}, {options})",) * 5,
    *("F.nll_loss({z}.log_softmax(-1).flatten(0, -2), labels({z}, {seed}).flatten())", "{z}.logsumexp(-1).square()"),
    *("at({z}.log_softmax(-1), labels({z}, {seed}))", "at({z}.softmax(-1), labels({z}, {seed}))", "entropy({z})"),
    *("at({z}, labels({z}, {seed})) - {z}.logsumexp(-1)", "{z}.log_softmax(-1).mean(-1)", "{z}.mean()"),
    *("{z}.log_softmax(-1).gather(-1, several_labels(labels({z}, {seed}), {z}.shape[-1]))", "{z}.sin().mean()"),
    *("F.cross_entropy({z}.flatten(0, -2), noise({z}).softmax(-1).flatten(0, -2))", "rows_in_a_loop({z}, {seed})"),
    *("F.kl_div({z}.log_softmax(-1), noise({z}).softmax(-1), reduction='batchmean')", "overwritten_target({z})"),
    "{z}.softmax(-1).square().sum(-1)",
    "cross_entropy({z}, {seed}, reduction='sum') / (labels({z}, {seed}) >= 0).sum()",
]
# Rounding may decide which class these pick, so half precision leaves them out.
CHOICES = ["{z}.argmax(-1)", "{z}.max(-1).values", "{z}.log_softmax(-1).topk(2).values", "{z}.softmax(-1).argmax(-1)"]
DIVERGENCES = ["token_kl({z}, {t})", "token_kl({t}, {z})", "mixed_probabilities({z}, None, {t})", "({z} - {t}).mean()"]
OPTIONS = ["reduction='sum'", "label_smoothing=0.1", "ignore_index=1", "weighted=True", "classes_second=True"]
HOWS = ["lambda x: x", "lambda x: x.view_as(x)", "torch.detach", "torch.clone", "lambda x: x.double().to(x.dtype)"]
# eager's backward pass reads what its linear layer has saved, so these spare that, or eager refuses them.
CHANGES = [
    *("teacher.weight.data.lerp_(student.weight.data, 0.3)", "teacher.weight.data[:, 2] = 0"),
    *("with torch.no_grad(): teacher.weight.mul_(0.5)", "teacher.load_state_dict(student.state_dict())"),
    *("for each in biases: each.data.add_(shift.data)", "student.weight.data = student.weight.data * 0.9"),
    *("with torch.no_grad(): student.weight.mul_(0.9)", "hidden += 1", "with torch.no_grad(): temperature.mul_(1.1)"),
]
UPDATES = ["optimizer.step()", "student.weight.data.mul_(0.8)", "hidden.data.zero_()", "student.zero_grad()"]
SETUPS = [
    "student.register_forward_pre_hook(lambda _, args: Halved.apply(args[0], {how}))",
    "student.register_forward_hook(lambda _, args, z: 5 * (z / 5).tanh())",
    "student.register_forward_hook(lambda _, args, z: args[0].register_hook(see) and None)",
    "student.register_full_backward_hook(lambda _, inputs, outputs: see(*inputs, *outputs))",
    "student.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * 2,))",
    "student.weight.register_post_accumulate_grad_hook(lambda weight: teacher.weight.data.mul_(0.9) is None or None)",
    *("student.requires_grad_(False)", "student.requires_grad_(False)", "body.requires_grad_(False)"),
]
CHECKPOINTS = [
    *("use_reentrant=False", "use_reentrant=False", "use_reentrant=True"),
    *(f"use_reentrant=False, context_fn=selective({saved})" for saved in ("'mm', 'addmm'", "'sum', '_to_copy', 'div'")),
]
BACKWARDS = [
    *("total(losses).backward()",) * 5,
    "total(losses).backward(retain_graph=True); total(losses[-1:]).backward()",
    "for each in losses[::-1]: total([each]).backward(retain_graph=True)",
    "see(*torch.autograd.grad(total(losses), trained(), allow_unused=True))",
    "see(*torch.autograd.grad(total(losses), [{z}, *trained()], allow_unused=True))",
    "total(losses).backward(inputs=trained()[-1:])",
    "penalty(total(losses), trained()).backward()",
    "pass",
]


class Program(random.Random):
    """`source` is the program. Eager may refuse it, as for a write to a tensor that autograd has saved."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice([torch.float64, torch.float32, torch.float32])
        self.has_autocast = self.dtype is torch.float32 and self.random() < 0.4
        self.has_bias, self.budget = self.random() < 0.5, self.choice([None, None, 3000])
        self._names, self._count = [], 0
        setups = [self._filled(each) for each in self.sample(SETUPS, self.choice([0, 0, 0, 1, 1, 2]))]
        # In eager, a checkpoint's second run would register a hook again, or see the teacher's change.
        self._may_checkpoint = not any("accumulate" in each or "hook(see)" in each for each in setups)
        steps = [self._step()]
        for _ in range(self.choice([0, 1, 1, 2, 3])):  # a step may repeat, or surprise the head with other readers
            steps.append(steps[-1] if self.random() < 0.5 else self._step())
        late = [f"see({self._reader(each)}, {each})" for each in self.sample(self._names, min(2, len(self._names)))]
        self.source = "\n".join([*setups, *steps, "with torch.no_grad():", *_indented(late or ["pass"])])

    def _filled(self, text, **names):
        options = self.sample(OPTIONS, self.choice([0, 0, 1, 2, 3]))
        options += ["reduction='none'"] * ("reduction='sum'" not in options and self.random() < 0.3)
        return text.format(how=self.choice(HOWS), seed=self.randrange(3), options=", ".join(options), **names)

    def _new(self, names):
        self._count += 1
        names.append(f"z{self._count}")
        return names[-1]

    def _reader(self, name):
        return self._filled(self.choice(READERS + ([] if self.has_autocast else CHOICES)), z=name)

    def _step(self):
        lines, names, may_change = [f"losses, is_even = [], {self.random() < 0.6}"], [], True
        for _ in range(self.choice([1, 1, 1, 2, 4])):
            lines.append(f"hidden = body(batch({self.choice([(3, 4), (3, 4), (2, 2), (6,)])}))")
            if self._may_checkpoint and self.random() < 0.25:
                # Its second run would see a change, in eager too.
                lines, may_change = [*lines, *self._checkpoint(names)], False
            else:
                lines += self._block(names, may_change)
        self._names += names
        # eager's second derivative of a logsumexp passes through its result, where a fused one has no such step.
        backwards = [each for each in BACKWARDS if "penalty" not in each or "watched" not in "".join(lines)]
        lines.append(self.choice(backwards).format(z=self.choice(names) if names else "hidden"))
        return "\n".join([*lines, "see_gradients()", *self.sample(UPDATES, self.randrange(3))])

    def _checkpoint(self, names):
        own = []
        block, returns_logits = self._block(own, may_change=False, may_watch=False), self.random() < 0.2
        # torch repeats a write to a result that a selective checkpoint has kept.
        kinds = [each for each in CHECKPOINTS if not ("selective" in each and _writes(own, block))]
        result = f"checkpoint(part, hidden, {self.choice(kinds)})"
        lines = ["def part(hidden):", *_indented(["losses = []", *block])]
        if returns_logits:
            name = self._new(names)
            return [*lines, f"    return {own[-1]}", f"{name} = {result}", f"losses.append({self._reader(name)})"]
        return [*lines, "    return total(losses)", f"losses.append({result})"]

    def _block(self, names, may_change, may_watch=True):
        """One call of the head, and what follows it."""
        own, lines = [], []

        def may_write():
            """eager drops a view's hooks at a write, and does not notice one to what it has saved through `data`."""
            has_hook = any("hook" in each or "retain" in each for each in lines)
            return not (has_hook or any(each.endswith((".data", "inference_mode():")) for each in lines))

        def hook(name):
            """After a write, a view's `grad_fn` is another node than a new tensor's, and eager's logits may be one."""
            return self.choice(HOOKS[:-1] if _writes(own, lines) else HOOKS).format(z=name)

        mode = self.choice(["torch.no_grad()", "torch.inference_mode()", *[None] * 12])
        lines += self._within(mode, f"{self._new(own)} = student(hidden)")
        lines += [f"{own[0]}.data = {own[0]}.data.clamp(-1, 1)"] * (self.random() < 0.04)
        for _ in range(self.choice([0, 1, 1, 2, 3, 5])):
            name, kind = self.choice([own[-1], *own]), self.random()
            if kind < 0.55:
                steps = [each for each in STEPS if may_watch or "watched" not in each]
                line = f"{self._new(own)} = {self._filled(self.choice(steps), z=name)}"
            elif kind < 0.65 and may_write():
                line = self.choice([each for each in WRITES if may_watch or "see" not in each]).format(z=name)
            elif kind < 0.72 and may_watch:
                line = hook(name)
            elif kind < 0.82 and may_change:
                line = self.choice(CHANGES)
            else:
                line = f"losses.append({self._reader(name)})"
            lines += self._within("torch.no_grad()" if self.random() < 0.08 else None, line)
        if self.random() < 0.3:
            teacher = f"{self._new(names)} = teacher(hidden.detach())"
            lines += [*self._within(self.choice(["torch.no_grad()", None]), teacher)]
            lines += [self.choice(CHANGES)] * (may_change and self.random() < 0.3)
            lines.append(f"losses.append({self.choice(DIVERGENCES).format(z=own[0], t=names[-1])})")
        lines.append(f"losses.append({self._reader(own[-1])})")
        lines += [self.choice(CHANGES)] * (may_change and self.random() < 0.2)
        lines += [self.choice(WRITES).format(z=self.choice(own))] * (may_watch and may_write() and self.random() < 0.1)
        lines += [hook(self.choice(own))] * (may_watch and self.random() < 0.05)
        names += own
        return ["with autocast():", *_indented(lines)] if self.has_autocast and self.random() < 0.8 else lines

    @staticmethod
    def _within(context, line):
        return [f"with {context}:", *_indented([line])] if context else [line]

    def run(self, prepare=lambda head: head, dtype=None, **replaced):
        """Returns all that the program has seen, and its two heads."""
        names = _names(self, prepare, dtype or self.dtype)
        names |= replaced
        exec(self.source, names)
        return names["seen"], (names["student"], names["teacher"])


def _writes(names, lines):
    return any(each.format(z=name) in line for each in WRITES for name in names for line in lines)


def _indented(lines):
    return [textwrap.indent(each, "    ") for each in lines]


def _random(shape, seed):
    """The same values in each run and dtype, also in a checkpoint's second run."""
    return torch.rand(shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")


def noise(like):
    return _random(like.shape, 5).to(like.device, like.dtype)


def labels(z, seed):
    drawn = (_random(z.shape[:-1], seed) * z.shape[-1]).long().to(z.device)
    return drawn.masked_fill(drawn % 5 == 3, -100)


def cross_entropy(z, seed, weighted=False, classes_second=False, **options):
    target = labels(z, seed).clamp(min=0) if "ignore_index" in options else labels(z, seed)
    weight = torch.linspace(1, 2, z.shape[-1], dtype=z.dtype) if weighted else None
    z, target = (z.movedim(-1, 1), target) if classes_second else (z.flatten(0, -2), target.flatten())
    return F.cross_entropy(z, target, weight, **options)


def with_margin(z):
    index = labels(z, 0).clamp(min=0)[..., None]
    return z.scatter(-1, index, z.gather(-1, index) * 0.5 - 0.25)


def rows_in_a_loop(z, seed):
    return torch.stack([readers.at(row.log_softmax(-1), y) for row, y in zip(z, labels(z, seed), strict=True)])


def overwritten_target(z):
    with torch.no_grad():
        terms = z.log_softmax(-1) * (target := noise(z).softmax(-1))
    target.data.zero_()
    return terms.sum(-1)


def assigned(z):
    holder = torch.zeros(1, dtype=z.dtype)
    holder.data = z.detach()
    return holder


def selective(*saved):
    def policy(_, operation, *args, **kwargs):
        is_saved = operation.overloadpacket.__name__ in saved
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    return partial(create_selective_checkpoint_contexts, policy)


def penalty(loss, inputs):
    gradients = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
    return loss + sum(each.square().mean() for each in gradients) / 10


def _names(program, prepare, dtype):
    """What the source may use."""
    seen, retained, device = [], [], torch.get_default_device()

    def see(*tensors):
        seen.extend(None if each is None else each.detach().clone() + 0 for each in tensors)

    def retain(tensor):
        tensor.retain_grad()
        retained.append(tensor)

    def watched(tensor):
        if tensor.requires_grad:
            retain(tensor)
        return tensor

    def total(losses):
        """Each element has another upstream gradient, or all have the same, for which the next step prepares."""
        floats = [loss for loss in losses if loss.is_floating_point()]
        return sum((loss if names["is_even"] else loss * (0.5 + noise(loss))).mean() for loss in floats)

    def see_gradients():
        see(*names["losses"], *(each.grad for each in (*parameters, *retained)))

    student, teacher, body = (
        nn.Linear(WIDTH, size, program.has_bias, dtype=dtype) for size in (CLASSES, CLASSES, WIDTH)
    )
    temperature, shift = nn.Parameter(torch.tensor(0.8, dtype=dtype)), nn.Parameter(torch.zeros(CLASSES, dtype=dtype))
    parameters = [temperature, shift, *body.parameters(), *student.parameters()]
    for seed, each in enumerate([*parameters[1:], *teacher.requires_grad_(False).parameters()]):
        each.data.copy_(2 * _random(each.shape, 10 + seed) - 1)
    names = vars(readers) | globals() | locals()
    names |= {
        "checkpoint": checkpoint,
        "Halved": Halved,
        "student": prepare(student),
        "teacher": prepare(teacher),
        "biases": [each.bias for each in (student, teacher) if program.has_bias],
        "optimizer": torch.optim.SGD(parameters[1:], 0.02),
        "trained": lambda: [each for each in parameters if each.requires_grad],
        "batch": lambda rows: (2 * _random((*rows, WIDTH), len(seen)) - 1).to(device, dtype),
        "autocast": partial(torch.autocast, device.type, torch.bfloat16),
    }
    return names
