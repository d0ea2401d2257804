"""Shows what lossfuse gains on a training step of a transformers model. Without a model, it runs a small demo."""

import argparse
import importlib
import sys

__all__: list[str] = []


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no positive integer")
    return int(text)


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m thunder_lossfuse", description=__doc__)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--batch", type=_count, metavar="B", help="sequences; by default 4 on a GPU, or else 1")
    parser.add_argument("--length", type=_count, metavar="T", help="tokens; by default 1024 on a GPU, or else 256")
    given = parser.parse_args()
    # Each takes seconds to import, and only the demo needs Thunder.
    if given.model is not None:
        return importlib.import_module("thunder_lossfuse._compare.pretrained").run(
            given.model, given.batch, given.length
        )
    if given.batch or given.length:
        parser.error("--batch and --length need a MODEL")
    return importlib.import_module("thunder_lossfuse._demo").run()


if __name__ == "__main__":
    sys.exit(_main())
