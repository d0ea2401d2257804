"""Measures the suites on a GPU, and stores each one's results in benchmarks/results if all its checks pass."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import stored
from thunder_lossfuse._thunder import nvfuser

# Each takes about so many minutes.
SUITES = {
    "from_logits": 5,
    "rewrites": 1,
    "functional": 1,
    "from_hidden": 5,
    "small_heads": 1,
    "post_training": 2,
    "features": 3,
    "paths": 2,
    "models": 5,
    "fine_tuning": 9,
    "stacks": 2,
}


def measured(suite: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        output, tests = Path(folder, "results.json"), Path(__file__).with_name(f"test_{suite}.py")
        options = "-v", "-rsP", "--benchmark-quiet", "--benchmark-json", str(output)
        passed = subprocess.run([sys.executable, "-m", "pytest", str(tests), *options], check=False).returncode == 0
        if passed:
            shutil.copy(output, stored.FOLDER / f"{suite}.json")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; by default all")
    suites = parser.parse_args().suites or list(SUITES)
    if unknown := [suite for suite in suites if suite not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}: choose from {', '.join(SUITES)}")
    if reason := nvfuser.why_unavailable():
        parser.exit(1, f"The benchmarks need a GPU and nvFuser (see docs/install.md): {reason}\n")
    failed = []
    for number, suite in enumerate(suites, 1):
        print(f"[{number}/{len(suites)}] {suite}: about {SUITES[suite]} min", flush=True)
        start, passed = time.monotonic(), measured(suite)
        failed += [] if passed else [suite]
        outcome = "stored" if passed else "FAILED, so its old results stay"
        print(f"[{number}/{len(suites)}] {suite}: {outcome} ({time.monotonic() - start:.0f} s)", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
