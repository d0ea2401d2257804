"""Names a version of torch, Thunder or Triton that is not supported, with the cure."""

from importlib import metadata

import torch

THUNDER = "0.2.7.dev20260201"
# Each supported torch, and the Triton that it brings.
TORCH = {"2.10": "3.6", "2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8", "2.15": "3.9", "2.16": "3.9"}
_OLDEST, *_, _NEWEST = TORCH


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def install_triton() -> str:
    return f"pip install 'triton=={TORCH.get(series(torch.__version__), TORCH[_NEWEST])}.*'"


def mismatches() -> list[str]:
    thunder, triton, found = installed("lightning-thunder"), installed("triton"), []
    if series(torch.__version__) not in TORCH:
        found.append(
            f"torch {torch.__version__} is not supported, only {_OLDEST} to {_NEWEST}. "
            f"Run: pip install 'torch=={_NEWEST}.*'"
        )
    if thunder != THUNDER:
        problem = "is not installed" if thunder is None else f"{thunder} is not supported, as its private names differ"
        found.append(f"lightning-thunder {problem}. Run: pip install lightning-thunder=={THUNDER}")
    if triton is not None and series(triton) not in TORCH.values():
        supported = f"{TORCH[_OLDEST]} to {TORCH[_NEWEST]}"
        found.append(f"Triton {triton} is not supported, only {supported}. Run: {install_triton()}")
    return found
