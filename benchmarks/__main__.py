"""Measures the suites on a GPU, and stores the figures of each workload whose checks pass in benchmarks/results."""

import argparse
import sys
import time
from importlib import import_module

from benchmarks import stored
from thunder_lossfuse._thunder import nvfuser

SUITES = ("heads", "softmaxes", "logits", "fine_tuning", "accuracy", "convergence")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = f"any of {', '.join(SUITES)}, by default all; or some of a suite's workloads, as heads:qwen,llama3"
    parser.add_argument("suites", nargs="*", metavar="suite", help=choices)
    chosen = [name.partition(":")[::2] for name in parser.parse_args().suites or SUITES]
    if unknown := [suite for suite, _ in chosen if suite not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}: choose from {', '.join(SUITES)}")
    if reason := nvfuser.why_unavailable():
        parser.exit(1, f"The benchmarks need a GPU and nvFuser (see docs/install.md): {reason}\n")
    failed = []
    for suite, workloads in chosen:
        module, start = import_module(f"benchmarks.{suite}"), time.monotonic()
        names = workloads.split(",") if workloads else list(module.WORKLOADS)
        if unknown := [name for name in names if name not in module.WORKLOADS]:
            parser.error(f"no workload {unknown[0]!r}: choose from {', '.join(module.WORKLOADS)}")
        for name, figures in module.measured(names):
            if figures is None:
                failed.append(name)
            else:
                stored.store(suite, name, figures)
            outcome = "FAILED, so its old figures stay" if figures is None else "stored"
            print(f"{suite}:{name}: {outcome} ({time.monotonic() - start:.0f} s)", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
