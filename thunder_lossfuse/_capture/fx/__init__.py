"""Keeps losses inside Thunder under `thunderfx`."""

from thunder_lossfuse import _internals
from thunder_lossfuse._capture.fx.attention import with_attention_in_eager
from thunder_lossfuse._capture.fx.checkpoints import call_in_checkpoint
from thunder_lossfuse._capture.fx.dtensors import aware_of_dtensors
from thunder_lossfuse._capture.fx.splitter import aware_of_losses
from thunder_lossfuse._capture.fx.uncompiled import with_eager_in_reserve


def install() -> None:
    _internals.wrap_splitter(aware_of_dtensors)
    _internals.wrap_splitter(with_attention_in_eager)
    _internals.wrap_splitter(with_eager_in_reserve)
    _internals.wrap_splitter_check(aware_of_losses)
    _internals.torch_to_thunder[call_in_checkpoint] = call_in_checkpoint
