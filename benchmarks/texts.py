"""Real text that comes with every Python, so that no data set is needed."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics


def reference_manual() -> str:
    """The language reference, as `help` has it, with each paragraph on one line."""
    paragraphs = dict.fromkeys(own for _, topic in sorted(topics.items()) for own in topic.split("\n\n"))
    return "\n\n".join(re.sub(r"\s+", " ", paragraph).strip() for paragraph in paragraphs)


def standard_library() -> list[str]:
    """The source of its modules."""
    left_out = {"site-packages", "test", "encodings", "pydoc_data", "lib2to3", "idlelib"}
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(root.rglob("*.py")) if left_out.isdisjoint(path.relative_to(root).parts)]
    return [path.read_text(errors="replace") for path in paths]
