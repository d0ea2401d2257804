"""Programs that edit, transpose or join logits before their softmax, or that score with them.

Each takes a linear layer as a function, its operands, labels in range, and a vector with a value for each class.
"""

import math

import torch
import torch.nn.functional as F

from tests.support.heads import flat_loss, head_inputs
from tests.support.readers import at, entropy, several_labels, temperatures, wide

INF = math.inf
CLASSES = 42  # which is 3 heads of 14


def inputs(rows=(4, 5), classes=CLASSES, dtype=torch.float32, width=8):
    """Hidden states, weight, bias, labels and the vector. No label is a class that the programs mask."""
    hidden, weight, bias, labels = head_inputs(rows, width, classes, dtype, ignored=0.0)
    vector = (torch.randn(classes, dtype=torch.promote_types(dtype, torch.float32)) - 12).requires_grad_()
    return hidden, weight, bias, labels - labels % 2 + 1 - 2 * (labels == classes - 1) * (classes % 2), vector


def of_logits(program, has_bias=True):
    """Takes a program of the logits in fp32, the labels and the vector."""
    return lambda linear, hidden, weight, bias, y, v: program(
        wide(linear(hidden, weight, bias if has_bias else None)), y, v
    )


def of_matrix(program, has_bias=True):
    """Likewise, with flat rows."""
    flat = of_logits(program, has_bias)
    return lambda linear, hidden, weight, bias, y, v: flat(linear, hidden.flatten(0, -2), weight, bias, y.flatten(), v)


def numbers(count, like):
    return torch.arange(count, device=like.device)


def class_mask(z):
    return numbers(z.shape[-1], z).remainder(4) == 0


def seen(y, z):
    """Three classes a row. The last repeats the first, and none is the label."""
    return (y[..., None] + 1 + 2 * numbers(3, y).remainder(2)).remainder(z.shape[-1] // 2 * 2)


def capped(z):
    return 3 * torch.tanh(z / 3)


def sigmoid_capped(z):
    return 23 * torch.sigmoid((z + 5) / 7.5)


def assigned(z, key, value):
    z[key] = value
    return z


def in_place(z, y, v):
    z /= 0.5
    z -= v
    z.masked_fill_(class_mask(z), -INF)
    z.scatter_(-1, seen(y, z), -INF)
    return flat_loss(z, y)


def with_a_head_of_its_dtype(linear, hidden, weight, bias, y, v):
    return flat_loss(linear(hidden, weight, bias) / 0.5 - v.to(hidden.dtype), y)


def masked_teacher(linear, hidden, weight, bias, y, v):
    z, t = wide(linear(hidden, weight, bias)), wide(linear(hidden.detach() * 2, weight.detach(), None))
    return F.kl_div((z - v).log_softmax(-1), (t - v.detach()).softmax(-1), reduction="sum")


BY_CLASS = {
    "log-Q": of_logits(lambda z, y, v: flat_loss(z - v.detach(), y), has_bias=False),
    "log-Q after a temperature": of_logits(lambda z, y, v: flat_loss(z[:, :-1] / 0.3 - v, y[:, 1:])),
    "in the head's dtype": with_a_head_of_its_dtype,
    "after a learned temperature": of_logits(lambda z, y, v: flat_loss(z * (v[0] / -9) - v, y)),
    "after a temperature for each token": of_logits(lambda z, y, v: flat_loss(z / temperatures(y) + v, y), False),
    "a second bias": of_logits(lambda z, y, v: at(v[None, None] + z, y) - z.add(v, alpha=0.5).logsumexp(-1)),
    "a factor for each class": of_logits(lambda z, y, v: flat_loss(z * (v / -12), y) + entropy(z / (v / 6)).mean()),
    "a class mask": of_logits(lambda z, y, v: flat_loss(z.masked_fill(class_mask(z), -INF), y, reduction="none")),
    "a class mask by where": of_logits(lambda z, y, v: entropy(torch.where(~class_mask(z), z / 2, -1e9))),
    "the lowest number": of_logits(
        lambda z, y, v: entropy((z.detach() / 2).masked_fill(class_mask(z), torch.finfo(torch.float32).min))
    ),
    "a masked label": of_logits(lambda z, y, v: flat_loss(z.masked_fill(~class_mask(z), -5.0), y)),
    "one class assigned": of_logits(lambda z, y, v: flat_loss(assigned(z, (..., 0), -1e4), y)),
    "some classes assigned": of_matrix(lambda z, y, v: flat_loss(assigned(z, (slice(None), [0, -2]), -INF), y)),
    "a vector before a cap": of_logits(lambda z, y, v: flat_loss(capped(z + v + 12), y, label_smoothing=0.1)),
    "a vector after a cap": of_logits(lambda z, y, v: flat_loss((capped(z) - v) / 2, y)),
    "a fixed vector after a cap": of_logits(
        lambda z, y, v: flat_loss((sigmoid_capped(z) - v.detach()) / 2, y, reduction="none")
    ),
    "a mask after a cap": of_logits(lambda z, y, v: flat_loss(capped(z).masked_fill(class_mask(z), -INF), y)),
    "a teacher's vector": masked_teacher,
    "all in place": of_logits(in_place),
}


def arc_face(z, y, v):
    cosine = z / 16
    angle = cosine.gather(1, y[:, None]).clamp(-0.99, 0.99).acos()
    return F.cross_entropy(8 * cosine.scatter(1, y[:, None], (angle + 0.5).cos()), y)


def cos_face(z, y, v):
    rows = numbers(len(y), y)
    z[rows, y] = z[rows, y] - 0.35
    return F.cross_entropy(z * 2, y)


def sim_clr(linear, hidden, weight, bias, y, v, hide):
    views = F.normalize(hidden.flatten(0, -2), dim=-1)
    z = hide(linear(views, views, None) / 0.07)
    return F.cross_entropy(wide(z), (numbers(len(z), z) + len(z) // 2).remainder(len(z)))


def by_mask(z):
    return z.masked_fill(torch.eye(len(z), dtype=torch.bool, device=z.device), -INF)


ENTRIES = {
    "seen items": of_logits(lambda z, y, v: flat_loss((z - v.detach()).scatter(-1, seen(y, z), -INF), y), False),
    "seen items for each token": of_logits(lambda z, y, v: at(z.scatter(-1, seen(y, z), -INF).log_softmax(-1), y)),
    "seen items, then vectors": of_logits(
        lambda z, y, v: flat_loss(
            (z.scatter(-1, seen(y, z), 1.0) / 2 + v.detach() + 12).masked_fill(class_mask(z), -20.0), y
        )
    ),
    "a seen label": of_logits(lambda z, y, v: flat_loss(z.scatter(-1, several_labels(y, z.shape[-1]), 0.5), y)),
    "a seen label for each token": of_logits(
        lambda z, y, v: flat_loss(capped(z.scatter(-1, several_labels(y, z.shape[-1]), 0.5)), y, reduction="none")
    ),
    "seen items after a cap": of_logits(lambda z, y, v: flat_loss(capped(z).scatter(-1, seen(y, z), -INF), y)),
    "seen items, then a cut": of_logits(lambda z, y, v: entropy(z.scatter(-1, seen(y, z), -9.0)[..., 3:-3])),
    "ArcFace": of_matrix(arc_face, has_bias=False),
    "CosFace": of_matrix(cos_face),
    "CosFace by scatter_add": of_matrix(
        lambda z, y, v: F.cross_entropy((z / 2).scatter_add(1, y[:, None], v[y, None] / 30), y)
    ),
    "a diagonal by a mask": lambda *args: sim_clr(*args, hide=by_mask),
    "a diagonal filled": lambda *args: sim_clr(*args, hide=lambda z: z.fill_diagonal_(-INF)),
}


def clip(linear, hidden, weight, bias, y, v, scales_logits):
    images = F.normalize(hidden.flatten(0, -2), dim=-1)
    texts, scale = F.normalize(weight.repeat(3, 1)[: len(images)], dim=-1), (v[0] / -5).exp()
    z = linear(images, texts, None) * scale if scales_logits else linear(scale * images, texts, None)
    labels = numbers(len(z), z)
    return (F.cross_entropy(z, labels) + F.cross_entropy(z.T, labels)) / 2


BOTH_DIRECTIONS = {
    "CLIP with scaled features": lambda *args: clip(*args, scales_logits=False),
    "CLIP with scaled logits": lambda *args: clip(*args, scales_logits=True),
    "columns of capped logits": of_matrix(lambda z, y, v: entropy(capped(z).t()) + z.logsumexp(-1).mean(), False),
}


def heads_of(linear, hidden, weight, bias):
    return [linear(hidden, *own) for own in zip(weight.chunk(3), bias.chunk(3), strict=True)]


def medusa(linear, hidden, weight, bias, y, v):
    z = torch.stack(heads_of(linear, hidden, weight, bias))
    y = y.remainder(z.shape[-1])
    losses = [flat_loss(wide(z[at, :, : -1 - at].contiguous()), y[:, 1 + at :]) * 0.8**at for at in range(3)]
    return sum(losses), z[0].topk(2).values


def codebooks(y, z):
    return (y[..., None] + numbers(3, y)).remainder(z.shape[-1]).masked_fill(y[..., None].remainder(3) == 0, -100)


def music_gen(linear, hidden, weight, bias, y, v):
    z = wide(torch.stack(heads_of(linear, hidden, weight, bias), dim=1))[:, :, -4:]
    labels = codebooks(y[:, -4:], z)
    return sum(flat_loss(z[:, at].contiguous(), labels[..., at]) for at in range(3)) / 3


def all_codebooks(linear, hidden, weight, bias, y, v):
    z = torch.stack([capped(wide(own)) for own in heads_of(linear, hidden, weight, bias)], dim=2)
    each = F.cross_entropy(z.movedim(-1, 1), codebooks(y, z), reduction="none")
    return each, flat_loss(z, codebooks(y, z), v[: z.shape[-1]].detach().abs(), label_smoothing=0.1)


def chunks(linear, hidden, weight, bias, y, v):
    z = wide(torch.cat([linear(own, weight, bias) for own in hidden.tensor_split(2, dim=1)], dim=1))
    return flat_loss(z[:, :-1], y[:, 1:]), entropy(z / temperatures(y))


def wide_head(z, y, v):
    z = z.view(*y.shape, 3, -1)
    return (
        flat_loss(z, codebooks(y, z)),
        flat_loss(z[:, :, 1], y.remainder(z.shape[-1]), reduction="none"),
        z.argmax(-1),
    )


JOINED = {
    "Medusa": medusa,
    "MusicGen": music_gen,
    "all codebooks at once": all_codebooks,
    "chunks of a sequence": chunks,
    "a wide head": of_logits(wide_head),
    "a wide head with a vector": of_logits(lambda z, y, v: entropy((z - v).view(-1, z.shape[-1] // 2))),
}
SIGMOIDS = {
    "a sigmoid cap": of_logits(lambda z, y, v: flat_loss(sigmoid_capped(z), y), has_bias=False),
    "logits under a sigmoid": of_logits(lambda z, y, v: (at(s := -4 * z.sigmoid(), y), s.logsumexp(-1), s.mean(-1))),
    "a vector after a sigmoid": of_logits(lambda z, y, v: (sigmoid_capped(z) - v).logsumexp(-1)),
}


def harness(z, y, v):
    """As lm-evaluation-harness scores a continuation."""
    found = []
    for row, (log_p, labels) in enumerate(zip(z.log_softmax(-1), y)):  # noqa: B905
        log_p, labels = log_p[row:].unsqueeze(0), labels[row:].unsqueeze(0)
        found += [log_p.gather(2, labels.unsqueeze(-1)).sum(), log_p.argmax(dim=-1)]
    return tuple(found)


def single_rows(z, y, v):
    log_p = z[1, -1].log_softmax(-1)
    return (
        log_p[y[0]],
        log_p.gather(0, y[1, :1]),
        log_p.argmax(),
        entropy(z[0, 0]),
        z[None][:, 2].softmax(-1).argmax(-1),
    )


def ranks(z, y, v):
    own = z.gather(-1, y[..., None])
    return (z > own).sum(-1), (own <= z).float().sum(-1, keepdim=True), flat_loss(z, y)


def rank_among_unseen(z, y, v):
    z = z.scatter(-1, seen(y, z), -INF)
    return (z > z[numbers(len(y), y), y][:, None]).sum(-1)


SCORING = {
    "an evaluation harness": of_logits(harness),
    "single rows": of_logits(single_rows),
    "a single row's loss": of_logits(lambda z, y, v: F.cross_entropy(z[0, 1], y[0, 1])),
    "the sum of squares": of_logits(lambda z, y, v: z.softmax(-1).square().sum(-1)),
    "squares under a cap": of_logits(lambda z, y, v: (sigmoid_capped(z).softmax(-1) ** 2).sum(-1)),
    "ranks": of_logits(ranks),
    "the rank among unseen items": of_matrix(rank_among_unseen),
}
PROGRAMS = BY_CLASS | ENTRIES | BOTH_DIRECTIONS | JOINED | SIGMOIDS | SCORING
