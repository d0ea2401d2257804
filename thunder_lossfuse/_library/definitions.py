"""The steps of the losses that torch does not have, in tensor methods, for real and traced tensors alike."""

from thunder_lossfuse._core.tensors import cast, torch_dtype
from thunder_lossfuse._tasks import Tensor, compute_dtype


def widened(scores: Tensor, scale: float, softcap: float | None = None) -> Tensor:
    """The logits, in at least fp32."""
    dtype = torch_dtype(scores)
    logits = cast(scores, compute_dtype(dtype)) if dtype.is_floating_point else scores
    logits = logits if scale == 1 else logits * scale
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def classes_second(logits: Tensor) -> Tensor:
    return logits.permute(0, -1, *range(1, logits.ndim - 1)) if logits.ndim > 2 else logits


def like_logits(class_weights: Tensor | None, logits: Tensor) -> Tensor | None:
    is_float = class_weights is not None and torch_dtype(class_weights).is_floating_point
    return cast(class_weights, logits.dtype) if is_float else class_weights


def over_tokens(terms: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    """From a divergence's terms to each token's sum, or to those of the tokens that are not masked."""
    losses = terms.sum(-1) if mask is None else terms.sum(-1).masked_fill(mask == 0, 0.0)
    if reduction == "mean":
        return losses.mean() if mask is None else losses.sum() / (mask != 0).sum()
    return losses.sum() if reduction == "sum" else losses
