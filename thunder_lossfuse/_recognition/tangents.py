"""Gives a temperature that is learned its gradient, through one more statistic for each value that depends on it."""

from collections.abc import Callable
from dataclasses import replace

from thunder_lossfuse._core.tasks import CLASS_VALUED, Tensor
from thunder_lossfuse._core.tensors import detached, reshape, torch_dtype, where
from thunder_lossfuse._recognition import rows
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import Known, Reader, Request


def with_tangents(reader: Reader, is_trained: Callable[[Known], bool] = lambda _: True) -> Reader:
    """Each value then gains its tangent times a zero, whose gradient is that of the factor."""
    learned = [
        (place, side, logits)
        for place, value in enumerate(reader.values)
        for side, logits in enumerate(value.logits)
        if value.name not in CLASS_VALUED and logits.row_scale
        if logits.trains_row_scale and is_trained(logits.row_scale.factor)
    ]
    if reader.result.is_detached or not learned:
        return reader

    def request() -> Request:
        plain, count = reader.request(), len(reader.values)

        def finish(*found: Tensor) -> Tensor:
            values = list(found[:count])
            for (place, _, logits), tangent in zip(learned, found[count:], strict=True):
                values[place] = values[place] + where(tangent - tangent == 0, tangent, 0.0) * _zero(logits, tangent)
            return plain.finish(*values)

        return plain._replace(finish=finish)

    tangents = (replace(reader.values[place], tangent=side) for place, side, _ in learned)
    return replace(reader, values=(*reader.values, *tangents), request=request)


def _zero(logits: Logits, like: Tensor) -> Tensor:
    assert logits.row_scale
    factor = rows.forwards(logits.maps_around_row_scale[1], logits.row_scale.values(like, torch_dtype(like)))
    zero = factor - detached(factor)
    return zero if zero.ndim == like.ndim else reshape(zero, (*zero.shape, 1))
