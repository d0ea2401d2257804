"""For `explain`: what the walks over each head have cost."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tabulate import tabulate

from thunder_lossfuse._core.report import WalkLog, in_mebibytes
from thunder_lossfuse._planner.plan import Plan
from thunder_lossfuse._planner.schedule import scratch_bytes
from thunder_lossfuse._planner.walk import Walk

_HEADERS = ("head (N × H × V)", "dtype", "count", "path", "GEMMs", "scratch", "logits spared")
_PATHS = {
    "torch": "chunks in torch",
    "cublas": "softmax after the GEMM",
    "in_gemm": "softmax in the GEMM",
    "fp8": "softmax in the GEMM, fp8",
}


class Walked(NamedTuple):
    plan: Plan
    walk: Walk
    rows: int  # that took part

    @property
    def gemm_rows(self) -> float:
        """The rows of all its products with the weight. A teacher's count by their width."""
        walk, teacher = self.walk, self.plan.teacher
        kept = min(walk.kept_rows, self.rows) if walk.from_row_stats else 0
        others = bool(walk.grad_dtypes.hidden) + bool(walk.grad_dtypes.weight)
        return self.rows * (1 + others + (teacher.hidden_size / self.plan.shape.hidden_size if teacher else 0)) - kept


def heads_table(logs: Iterable[WalkLog]) -> str:
    """It is empty if no head has run. Heads with the same figures share a row."""
    rows = Counter(_row(log) for log in logs if log.walks)
    cells = [[*row[:2], count, *row[2:]] for row, count in rows.items()]
    return tabulate(cells, headers=_HEADERS, disable_numparse=True) if cells else ""


def _row(log: WalkLog) -> tuple[str, ...]:
    walks: list[Walked] = log.walks
    shape = walks[0].plan.shape
    rows = log.rows or shape.rows
    return (
        f"{rows} × {shape.hidden_size} × {shape.vocab_size}",
        str(shape.dtype).removeprefix("torch."),
        "; ".join(dict.fromkeys(_PATHS[own.walk.backend] for own in walks)),
        f"{sum(own.gemm_rows for own in walks) / rows:.2g}",
        in_mebibytes(max(scratch_bytes(*own) for own in walks)),
        in_mebibytes(rows * shape.vocab_size * shape.dtype.itemsize),
    )
