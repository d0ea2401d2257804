"""Draws programs that make views, write in place, and end in a loss."""

import linecache

import torch
import torch.nn.functional as F

VIEWS = (
    *("{}.view(-1)", "{}.reshape(2, -1)", "{}.flatten()", "{}.ravel()", "{}.contiguous()", "{}.float()", "{}.detach()"),
    *("{}.t()", "{}.T", "{}.transpose(0, -1)", "{}.swapaxes(0, -1)", "{}.unsqueeze(0)", "{}.squeeze()"),
    *("{}[0]", "{}[1:]", "{}[..., ::2]", "{}[:, 1]", "{}[index]", "{}.narrow(0, 1, 2)", "{}.select(-1, 2)"),
    *("{}.chunk(2)[1]", "{}.split(2, -1)[0]", "{}.unbind()[1]", "{}.diagonal()", "F.dropout({}, training=False)"),
)
RESULTS = ("{} * 1", "{} * {}.sum()", "{} + {}.mean()", "{}.sin()", "{}.clone()", "{}.double()", "{} @ w", "{} * 0 + 2")
WRITES = (
    *("{} *= 3", "{} += {}.mean()", "{} /= {}.square().sum() + 1", "{} -= {}.sin()", "{}.mul_({}.cos())", "{}.sin_()"),
    *("{}[0] = {}.sum()", "{}[..., 1] *= 2", "{}[index] = 0.5", "{}[1:] += {}[:-1].clone()", "{}.zero_()"),
    *("{}.copy_({})", "{}.copy_({}.sum())", "{}.masked_fill_({} > 0, -1.0)", "{}.clamp_(-0.5, 0.5)"),
    *("{}.index_add_(0, index, {}[:2] * 2)", "F.relu({}, inplace=True)", "F.hardtanh({}, -1.0, 1.0, True)"),
    *("F.silu({}, inplace=True)", "with torch.no_grad(): {}.mul_(0.5)", "with torch.no_grad(): {}[0] = 1"),
)


def _arguments():
    """Leaves, and the program's arguments: a leaf, a result of earlier work, a buffer, and indices."""
    torch.manual_seed(0)
    w, x = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    return (w, x), (w, x * 1, torch.randn(4, 4), torch.tensor([2, 0]), torch.tensor([3, 0, -100, 1]))


def _function(lines):
    source = "def program(w, x, buffer, index, labels):\n" + "".join(f"    {line}\n" for line in lines)
    file = f"program_{abs(hash(source))}.py"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names := {"torch": torch, "F": F, "__name__": "program"})
    return source, names["program"]


def draw_program(random, breaks=False, length=8):
    """Its source, and the function. Each line is kept only if eager can train with it."""
    lines, names = ["logits = F.linear(x + 1, w)"], ["logits", "x", "buffer"]

    def ending(names):
        kept = ", ".join(random.sample(names, 2))
        return [f"return F.cross_entropy(logits * 1, labels) + {names[-1]}.cos().sum(), {kept}"]

    while len(lines) < length:
        template = random.choice(random.choice((VIEWS, VIEWS, RESULTS, WRITES, WRITES)))
        line = template.format(random.choice(names[-3:] + names), random.choice(names))
        name = [] if template in WRITES else [f"t{len(lines)}"]
        drawn = [f"{name[0]} = {line}" if name else line]
        if breaks and random.random() < 0.2:
            drawn.append(random.choice(("torch._dynamo.graph_break()", "logits = logits + torch.sinc(w)")))
        try:
            with torch.device("cpu"):  # on a GPU, an index out of bounds would end the process
                outcome(_function([*lines, *drawn, f"return {', '.join(names + name)}"])[1])
        except (RuntimeError, IndexError):
            continue
        lines, names = lines + drawn, names + name
    return _function(lines + ending(names))


def outcome(program):
    """The results, the arguments afterwards, and the gradients of all of them."""
    leaves, arguments = _arguments()
    seen = [*program(*arguments), *arguments[1:3]]
    total = sum((each * torch.linspace(1, 2, each.numel()).view(each.shape)).sum() for each in seen)
    return [each.detach() for each in seen], torch.autograd.grad(total, leaves, materialize_grads=True)
