"""The executor. Importing any of it loads Thunder, or says why that fails."""

import importlib
import traceback
import warnings

import _thunder_lossfuse_shim
from thunder_lossfuse._platform.versions import mismatches

_problems = mismatches()
try:
    _thunder_lossfuse_shim.import_thunder()
    importlib.import_module(f"{__name__}.internals")
except Exception as error:  # another version fails in many ways
    if any("nvfuser" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
        _problems.append("nvFuser is broken. Uninstall it, or install the build for this torch and its CUDA")
    _lines = f"Thunder does not load ({error!r}).", *_problems, "thunder_lossfuse.functional works without it."
    raise ImportError("\n".join(_lines)) from error
for _problem in _problems:  # it may still work
    warnings.warn(f"thunder_lossfuse: {_problem}", stacklevel=1)
