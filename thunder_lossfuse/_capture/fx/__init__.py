"""Keeps losses inside Thunder under `thunderfx`."""

from collections.abc import Callable
from typing import Any

import torch.fx

from thunder_lossfuse import _internals
from thunder_lossfuse._capture.fx.attention import with_attention_in_eager
from thunder_lossfuse._capture.fx.checkpoints import call_in_checkpoint
from thunder_lossfuse._capture.fx.dtensors import aware_of_dtensors
from thunder_lossfuse._capture.fx.splitter import aware_of_losses
from thunder_lossfuse._capture.fx.uncompiled import with_eager_in_reserve
from thunder_lossfuse._environment import names_among
from thunder_lossfuse._registry import registry


def install() -> None:
    _internals.wrap_splitter(_ours_if_listed)
    _internals.wrap_splitter_check(aware_of_losses)
    _internals.torch_to_thunder[call_in_checkpoint] = call_in_checkpoint


def _ours_if_listed(stock_split: Callable[..., Any]) -> Callable[..., Any]:
    ours = with_eager_in_reserve(with_attention_in_eager(aware_of_dtensors(stock_split)))

    def split(graph_module: torch.fx.GraphModule, jit: Any, options: dict[str, Any], **rest: Any) -> Any:
        is_listed = registry.name in names_among(options.get("executors") or ())
        return (ours if is_listed else stock_split)(graph_module, jit, options, **rest)

    return split
