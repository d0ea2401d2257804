import re
from importlib import metadata

import pytest
import torch

_PACKAGES = re.compile(
    "torch|triton|lightning|lightning-thunder|deepspeed|nvfuser.*|liger.*|cut-cross-entropy|transformers|trl"
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


def pytest_benchmark_update_json(config, benchmarks, output_json):
    """Keeps what the tables need, and nothing that identifies the machine."""
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    output_json["machine_info"] = {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "packages": {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)},
    }
    del output_json["commit_info"]
    for result in output_json["benchmarks"]:
        for bulky in ("options", "params", "param", "fullname"):
            del result[bulky]
        result["stats"] = {name: result["stats"][name] for name in ("median", "min", "iqr", "rounds")}
