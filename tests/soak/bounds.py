"""How far a result may be from float64."""

import math

import torch


def assert_accurate(actual, eager, exact, epsilon, terms, typical_terms, in_norm):
    """Within twice eager's error, one rounding of the result, and the noise of arithmetic at `epsilon`.

    That holds for each element, or else in the Euclidean norm; and for the median element, which the few large ones
    would hide. `terms` is the size of the largest that may cancel, and `typical_terms` that in most elements.
    """
    assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape)
    actual, eager, exact = actual.detach(), eager.detach(), exact.detach()
    if not actual.is_floating_point():
        assert torch.equal(actual, eager)
        return
    finite, info = exact.to(actual.dtype).isfinite(), torch.finfo(actual.dtype)
    torch.testing.assert_close(actual[~finite], exact.to(actual.dtype)[~finite], equal_nan=True)
    if not finite.any():
        return
    error, eager_error = ((each.double() - exact)[finite].abs() for each in (actual, eager))
    error, eager_error, size = error.nan_to_num(math.inf, math.inf), eager_error.nan_to_num(0, 0), exact[finite].abs()

    def assert_within(name, summary, cancelled):
        rounding = summary(info.eps * (size + info.tiny))
        bound = 2 * summary(eager_error) + rounding + 16 * epsilon * cancelled + torch.finfo(torch.float32).tiny
        excess = (summary(error) / bound).max().item()
        assert excess <= 1, f"{name} of the {actual.dtype} result of shape {tuple(actual.shape)}"

    if in_norm:
        assert_within("the norm", torch.norm, size.norm() + terms * math.sqrt(len(size)))
    else:
        assert_within("an element", lambda values: values, size.max() + terms)
    if len(size) >= 256:
        assert_within("the median", torch.median, size.median() + typical_terms)


def assert_accurate_in_fp8(actual, eager, exact, noise):
    """Within 3% in the Euclidean norm, beyond the `noise` of each element where terms cancel. Returns that share."""
    assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape)
    finite = exact.isfinite()
    torch.testing.assert_close(actual[~finite].double(), exact[~finite], equal_nan=True)
    excess = (actual.double() - exact)[finite].norm() - 16 * noise * math.sqrt(exact.numel())
    share = 0.0 if excess <= 0 else (excess / exact[finite].norm()).item()
    assert share <= 0.03, f"{share:.1%} in the gradient of shape {tuple(actual.shape)}"
    return share
