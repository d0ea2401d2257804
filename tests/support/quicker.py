"""Takes away waits in the dependencies, which would be a quarter of the tests' time."""

import gc
import inspect
import sys
from types import SimpleNamespace

from thunder.core import interpreter


def adjust():
    gc.set_threshold(50_000, 20, 20)  # a trace makes many small objects
    sys.setswitchinterval(1e-4)  # for each exception, Thunder's interpreter spins until another thread has run
    interpreter.inspect = SimpleNamespace(**vars(inspect) | {"stack": _three_frames})


def _three_frames():
    """The interpreter reads only the third, and would look up the source of each of pytest's frames."""
    frame = sys._getframe(3)
    return [
        None,
        None,
        SimpleNamespace(filename=frame.f_code.co_filename, lineno=frame.f_lineno, function=frame.f_code.co_name),
    ]
