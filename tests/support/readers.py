"""Programs that read logits only through statistics of their rows. `z` are the logits, and `t` are a teacher's."""

import torch
import torch.nn.functional as F

from tests.support.heads import flat_loss, head_inputs


def wide(logits):
    return logits.float() if logits.element_size() < 8 else logits


def at(values, labels):
    return values.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def masked_mean(values, labels):
    return (values * (labels >= 0)).sum() / (labels >= 0).sum()


def entropy(z):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)


def token_kl(z, t, temperature=2.0):
    log_q, log_p = (F.log_softmax(each / temperature, -1) for each in (z, t))
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


def log_probs(z, y):
    return at(F.log_softmax(z / 0.7, -1), y)


def z_loss(z, y):
    return flat_loss(z, y) + 0.01 * z.logsumexp(-1).square().mean(), (z.argmax(-1) == y).float().mean()


def preference(z, y):
    chosen, rejected = (at(z[:, :-1].log_softmax(-1), y[:, 1:]) * (y[:, 1:] >= 0)).sum(-1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def clipped_policy(z, y):
    ratio = (at(z, y) - z.logsumexp(-1) + 4).exp()
    return masked_mean(-ratio.clamp(0.2, 1.5) - 0.01 * entropy(z), y)


def logged_entropy(z, y):
    with torch.no_grad():
        logged = entropy(z).mean()
    return flat_loss(z, y), logged


def mixup(z, y, **options):
    return 0.3 * flat_loss(z, y, **options) + 0.7 * flat_loss(z, y.flip(0), **options)


def indexed(z, y):
    flat = z.view(-1, z.shape[-1]).log_softmax(-1)
    return flat[torch.arange(flat.shape[0], device=z.device), y.view(-1).clamp(min=-1)]


def distillation_and_labels(z, y, t):
    return 0.5 * flat_loss(z, y) + 0.5 * 4 * masked_mean(token_kl(z, t), y)


def reverse_kl(z, y, t):
    log_q = z.log_softmax(-1)
    return masked_mean((log_q.exp() * (log_q - t.log_softmax(-1))).sum(-1), y)


def shifted_distillation(z, y, t):
    terms = F.kl_div(z[:, :-1].log_softmax(-1), t[:, :-1].softmax(-1), reduction="none")
    return terms.masked_fill(y[:, 1:, None] < 0, 0.0).sum() / 7


def temperatures(y, rows=2):
    """One for each token, or for each sequence."""
    return (0.5 + y.remainder(5) / 4)[:, : None if rows == 2 else 1, None]


def several_labels(y, classes, count=3):
    """The last repeats the first."""
    return (y.clamp(min=0)[..., None] + torch.arange(count, device=y.device).remainder(count - 1) * 7).remainder(
        classes
    )


def in_place_temperature(z, y):
    z = z[:, :-1]
    z.div_(temperatures(y, rows=1))
    return at(z.log_softmax(-1), y[:, 1:]), entropy(z)


def loop_over_rows(z, y):
    return torch.stack([at(row.log_softmax(-1), labels) for row, labels in zip(z, y)])  # noqa: B905


def loop_with_temperatures(z, y):
    scales = temperatures(y, rows=1)
    rows = [z[row, :-1] / scales[row] for row in range(len(z))]
    return sum(flat_loss(row, y[place, 1:], reduction="sum") + entropy(row).sum() for place, row in enumerate(rows))


def entropy_in_parts(z, y):
    return torch.cat([entropy(part) for part in z.reshape(-1, z.shape[-1]).split(7)])


def odds_ratio(z, y):
    half = len(z) // 2
    chosen, rejected = (at(z.log_softmax(-1), y) * (y >= 0)).mean(-1).chunk(2)
    loss = flat_loss(z[:half, :-1], y[:half, 1:]) - 0.1 * F.logsigmoid(chosen - rejected).mean()
    return loss, z[:half].detach().mean(), z[half:].detach().mean()


def stored_top_k(z, y):
    ids = several_labels(y, z.shape[-1])
    stored = -1 - ids.remainder(3).to(z.dtype)
    return masked_mean((stored.exp() * (stored - (z / 2).log_softmax(-1).gather(-1, ids))).sum(-1), y)


def jensen_shannon(z, y, t, beta=0.3):
    """As in GKD, whose β is a tensor."""
    log_q, log_p = (F.log_softmax(each[:, :-1] / 2, -1) for each in (z, t))
    beta = torch.full((), beta, dtype=z.dtype, device=z.device)
    log_m = torch.logsumexp(torch.stack([log_q + torch.log1p(-beta), log_p + torch.log(beta)]), dim=0)
    to_teacher, to_student = (F.kl_div(log_m, each, reduction="none", log_target=True) for each in (log_p, log_q))
    return beta * to_teacher + (1 - beta) * to_student


def mixed_probabilities(z, y, t):
    q, p = z.softmax(-1), t.softmax(-1)
    log_m = (0.5 * (p + q)).log()
    return F.kl_div(log_m, p, reduction="batchmean") + (q * (q.log() - log_m)).sum(-1).mean()


def teachers_top_k(z, y, t):
    values, ids = t.log_softmax(-1).topk(2)
    return masked_mean((values.exp() * (values - z.log_softmax(-1).gather(-1, ids))).sum(-1), y)


WITH_LABELS = {
    "log_softmax and gather": log_probs,
    "gather less logsumexp": lambda z, y: at(z, y) - z.logsumexp(-1),
    "z less its logsumexp": lambda z, y: at(z - z.logsumexp(-1, keepdim=True), y),
    "take_along_dim": lambda z, y: torch.take_along_dim(-z.log_softmax(-1), y.clamp(min=0)[..., None], -1),
    "an index": indexed,
    "a probability": lambda z, y: at(z.softmax(-1), y).mean(),
    "a soft cap": lambda z, y: at(F.log_softmax(3 * torch.tanh(z / 3) / 0.7, -1), y),
    "DPO": preference,
    "PPO with an entropy bonus": clipped_policy,
    "z-loss and accuracy": z_loss,
    "logged entropy": logged_entropy,
    "entropy from logsumexp": lambda z, y: z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
    "mixup": mixup,
    "mixup with smoothing": lambda z, y: mixup(z, y, label_smoothing=0.1),
    "smoothing by hand": lambda z, y: masked_mean(-0.9 * at(p := z.log_softmax(-1), y) - 0.1 * p.mean(-1), y),
    "predictions": lambda z, y: (flat_loss(z, y, reduction="none"), z.detach().max(-1)[1]),
    "a temperature for each token": lambda z, y: at((3 * torch.tanh(z / 3) / temperatures(y)).log_softmax(-1), y),
    "a loop over rows": loop_over_rows,
    "a loop with a temperature for each row": loop_with_temperatures,
    "entropy in parts": entropy_in_parts,
    "means over a padded vocabulary": lambda z, y: (
        flat_loss(z[..., :-1], y.clamp(max=z.shape[-1] - 2), label_smoothing=0.2) + z[..., :-1].log_softmax(-1).mean()
    ),
    "a padded vocabulary": lambda z, y: z_loss(z[..., :-1], y.clamp(max=z.shape[-1] - 2)),
}
MIXTURES = {
    "Jensen-Shannon": lambda z, y, t: (jensen_shannon(z, y, t) * (y[:, 1:, None] >= 0)).sum() / 7,
    "a mixture of probabilities": mixed_probabilities,
}
WITH_A_TEACHER = {
    "each token's KL": lambda z, y, t: token_kl(z, t),
    "a mask and cross-entropy": distillation_and_labels,
    "reverse KL": reverse_kl,
    "reverse kl_div": lambda z, y, t: token_kl(t, z).mean(),
    "shifted, with masked terms": shifted_distillation,
    "probability targets": lambda z, y, t: F.cross_entropy(z.flatten(0, 1), t.flatten(0, 1).softmax(-1)),
    "soft labels": lambda z, y, t: -(F.softmax(t / 2, -1) * F.log_softmax(z / 2, -1)).sum(-1).mean(),
    **MIXTURES,
    "a shared temperature": lambda z, y, t: token_kl(z, t, temperatures(y, rows=1)),
    "both vocabularies cut": lambda z, y, t: token_kl(z[..., 1:], t[..., :-1]),
}
# These are fused only with the linear layer.
ONLY_FROM_HIDDEN = {
    "a cross-entropy at a temperature for each token": lambda z, y: flat_loss(z / temperatures(y), y),
    "a temperature in place": in_place_temperature,
    "several labels": lambda z, y: z.log_softmax(-1).gather(-1, several_labels(y, z.shape[-1])),
    "a stored top-k": stored_top_k,
    "several logits beside a loss": lambda z, y: z_loss(z, y)[0] + z.gather(-1, several_labels(y, z.shape[-1])).mean(),
    "top-k": lambda z, y: tuple((z / temperatures(y)).log_softmax(-1).topk(2)),
    "ORPO": odds_ratio,
}


def inputs(rows=(4, 5), classes=43, dtype=torch.float32):
    """Labels, the student's hidden states, weight and bias, and those of a teacher of another width."""
    *student, labels = head_inputs(rows, 16, classes, dtype)
    return labels, *student, *(each.detach() for each in head_inputs(rows, 24, classes, dtype)[:3])


def logit_inputs(*args, **kwargs):
    """The logits, the labels and a teacher's logits."""
    labels, *heads = inputs(*args, **kwargs)
    return F.linear(*heads[:3]).detach().requires_grad_(), labels, F.linear(*heads[3:])


def from_logits(program):
    return lambda z, y, *teacher: program(wide(z), y, *map(wide, teacher))


def from_hidden(program):
    """Takes `inputs`, with or without the teacher's."""

    def fn(labels, *heads):
        z, *teacher = (wide(F.linear(*heads[start : start + 3])) for start in range(0, len(heads), 3))
        return program(z, labels, *teacher)

    return fn
