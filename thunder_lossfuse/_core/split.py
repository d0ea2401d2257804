"""How a head's classes are divided between processes."""

from functools import cache
from typing import NamedTuple


class Split(NamedTuple):
    """Consecutive shards of the classes, one on each rank of a process group. A shard may be empty."""

    group: str  # its name, so that a cached plan keeps no group alive
    rank: int
    sizes: tuple[int, ...]

    @property
    def classes(self) -> int:
        return sum(self.sizes)

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.rank])

    @property
    def size(self) -> int:
        return self.sizes[self.rank]

    @property
    def own(self) -> slice:
        return slice(self.start, self.start + self.size)

    def is_like(self, other: "Split | None") -> bool:
        """Two meshes over the same ranks may have a group each."""
        return other is not None and (self.rank, self.sizes) == (other.rank, other.sizes)

    def cut(self, start: int, end: int) -> tuple["Split", tuple[int, int]]:
        """Returns the split of the classes from `start` to `end`, and where those lie in this rank's shard."""
        bounds, first = [], 0
        for size in self.sizes:
            bounds.append((min(max(start - first, 0), size), min(max(end - first, 0), size)))
            first += size
        return self._replace(sizes=tuple(last - first for first, last in bounds)), bounds[self.rank]

    def as_text(self) -> str:
        """For the schema of an operator, which has no records."""
        return f"{self.rank} {','.join(map(str, self.sizes))} {self.group}"


@cache
def split_from_text(text: str) -> Split:
    rank, sizes, group = text.split(" ", 2)
    return Split(group, int(rank), tuple(map(int, sizes.split(","))))
