"""Imports Thunder, or says why it does not load."""

import importlib
import traceback
import warnings

import _thunder_lossfuse_shim
from thunder_lossfuse._platform.versions import mismatches


def load_thunder() -> ImportError | None:
    """Returns the error if Thunder does not load. Otherwise a mismatch only warns, as the package may still work."""
    problems = mismatches()
    try:
        _thunder_lossfuse_shim.import_thunder()
        importlib.import_module("thunder_lossfuse._thunder.internals")
    except Exception as error:  # another version fails in many ways
        if any("nvfuser" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
            problems.append("nvFuser is broken. Uninstall it, or install the build for this torch and its CUDA")
        lines = f"Thunder does not load ({error!r}).", *problems, "thunder_lossfuse.functional works without it."
        failure = ImportError("\n".join(lines))
        failure.__cause__ = error
        return failure
    for problem in problems:
        warnings.warn(f"thunder_lossfuse: {problem}", stacklevel=1)
    return None
