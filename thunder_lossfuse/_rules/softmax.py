"""`softmax`, `log_softmax` and `logsumexp`."""

from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import choice
from thunder_lossfuse._backends.primitives import Backward
from thunder_lossfuse._core.options import SoftmaxOptions
from thunder_lossfuse._rules.operators import operator
from thunder_lossfuse._tasks import Form, Softmax


def _trace(form: Form, scores: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return choice.trace(Softmax(scores, options.dims, options.dtype, form, options.scaling), options.stands_alone)


@operator
def softmax(scores: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _trace("softmax", scores, options)


@operator
def log_softmax(scores: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _trace("log_softmax", scores, options)


@operator
def logsumexp(scores: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _trace("logsumexp", scores, options)
