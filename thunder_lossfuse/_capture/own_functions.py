"""Has Thunder trace each function of `functional` as torch's function under `lossfuse_ex`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from thunder_lossfuse import functional
from thunder_lossfuse._capture import translations
from thunder_lossfuse._capture.dispatch import always_capture

# Each with torch's function, and the translation of its arguments if they differ.
_FUNCTIONS: list[tuple[Any, Any, Callable[..., dict[str, Any]] | None]] = [
    (functional.cross_entropy, F.cross_entropy, None),
    (functional.linear_cross_entropy, F.cross_entropy, translations.as_cross_entropy),
    (functional.log_probs, F.cross_entropy, translations.log_probs_as_cross_entropy),
    (functional.linear_kl_div, F.kl_div, translations.as_kl_div),
    (functional.softmax, F.softmax, None),
    (functional.log_softmax, F.log_softmax, None),
    (functional.kl_div, F.kl_div, None),
]


def install() -> None:
    for function, twin, translate in _FUNCTIONS:
        # Dynamo's node calls the function behind the wrapper that looks for shards.
        for callee in dict.fromkeys((inspect.unwrap(function), function)):
            always_capture(callee, twin, translate)
