"""Options are fixed at compile time, so a cached trace must not serve a call whose options differ."""

from typing import Any

from thunder import clang
from thunder.core.proxies import NumberProxy, StringProxy, pyval
from thunder.core.trace import get_tracectx

from thunder_lossfuse import _internals


def pinned(value: Any) -> Any:
    """The plain value of an option. Under `cache="symbolic values"` Thunder checks only its type."""
    if isinstance(value, (tuple, list)):
        return tuple(map(pinned, value))
    if not isinstance(value, (NumberProxy, StringProxy)):
        return value
    if value.history is not None:  # an input, or the size of one
        check = clang.check_string_value if isinstance(value, StringProxy) else clang.check_number_type_and_value
        _internals.add_guard(check, value, pyval(value))
    else:
        for scope in get_tracectx().scopes:
            for bsym in scope:
                if any(output.name == value.name for output in bsym.flat_proxy_outs):
                    pinned([arg for arg in bsym.flat_proxy_args if arg.name != value.name])
    return pyval(value)
