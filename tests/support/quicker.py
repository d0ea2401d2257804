"""Takes away waits and repeated work in the dependencies, which slow the tests."""

import ctypes
import dis
import gc
import inspect
import sys
from functools import cache
from types import SimpleNamespace

from thunder.core import interpreter

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def adjust():
    gc.set_threshold(50_000, 20, 20)  # a trace makes many small objects
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # or each large tensor would fault its pages in anew
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)
    interpreter.inspect = SimpleNamespace(**vars(inspect) | {"stack": _three_frames})
    instructions = cache(lambda code: tuple(dis.get_instructions(code)))
    interpreter.dis = SimpleNamespace(**vars(dis) | {"get_instructions": instructions})
    _share_traceback_frames()


def _three_frames():
    """The interpreter reads only the third, and would look up the source of each of pytest's frames."""
    frame = sys._getframe(3)
    return [
        None,
        None,
        SimpleNamespace(filename=frame.f_code.co_filename, lineno=frame.f_lineno, function=frame.f_code.co_name),
    ]


def _share_traceback_frames():
    """For each exception, even a loop's StopIteration, the interpreter starts a thread and spins until it has run."""
    stock_make, frames = interpreter.InterpreterFrame.get_or_make_python_frame, {}

    def make(frame):
        line = frame.code.co_filename, frame.qualname, frame.positions.lineno
        if line not in frames:
            frames[line] = stock_make(frame)
        return frames[line]

    interpreter.InterpreterFrame.get_or_make_python_frame = make


def with_a_deep_stack(function):
    """CPython maps and unmaps memory for frames in pieces of 16 KiB. After a very large frame, one piece holds all."""

    def call(*args):
        return function(*args)

    call.__code__ = call.__code__.replace(co_stacksize=2**19)
    return call
