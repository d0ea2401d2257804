"""On import, names a version of torch, Thunder or Triton that the package is not made for, and the cure."""

import importlib
import traceback
import warnings
from importlib import metadata

import torch

TORCH, THUNDER, TRITON = ("2.10", "2.11"), "0.2.7.dev20260201", "3.6"
INSTALL_TRITON = f"pip install 'triton=={TRITON}.*'"


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def mismatches() -> list[str]:
    thunder, triton, found = installed("lightning-thunder"), installed("triton"), []
    if series(torch.__version__) not in TORCH:
        found.append(
            f"torch {torch.__version__} is not supported, as Thunder {THUNDER} works only on {' and '.join(TORCH)}. "
            f"Run: pip install 'torch=={TORCH[-1]}.*'"
        )
    if thunder != THUNDER:
        problem = "is not installed" if thunder is None else f"{thunder} is not supported, as its private names differ"
        found.append(f"lightning-thunder {problem}. Run: pip install lightning-thunder=={THUNDER}")
    if triton is not None and series(triton) != TRITON:
        found.append(f"Triton {triton} is not supported, as its launcher may differ. Run: {INSTALL_TRITON}")
    return found


def _check() -> None:
    """A mismatch is an error only if the import fails, since a part of the package may work."""
    problems = mismatches()
    try:
        importlib.import_module("thunder_lossfuse._internals")
    except Exception as error:  # another version fails in many ways
        if any("nvfuser" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
            problems.append("nvFuser is broken. Uninstall it, or install the build for this torch and its CUDA")
        if not problems:
            raise
        raise ImportError(f"thunder_lossfuse cannot load Thunder ({error}).\n" + "\n".join(problems)) from error
    for problem in problems:
        warnings.warn(f"thunder_lossfuse: {problem}", stacklevel=1)


_check()
