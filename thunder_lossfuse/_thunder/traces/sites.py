"""A `Site` follows one call of a loss through Thunder's passes, as a tag on every operation made from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.report import PrecisionLog


@dataclass(eq=False)
class Site:
    loss: str
    source: str
    fused: list[str] = field(default_factory=list)  # what was merged into the loss, in program order
    fallback: str | None = None  # why other executors run it
    notes: list[str] = field(default_factory=list)
    memory_budget: int | None = None  # that the call itself gives
    grad_precision: str | None = None  # likewise
    precision: PrecisionLog | None = None  # of its fused head
    widens_logits: bool = False  # the call keeps its heads' logits in fp32


def walk(bsym: BoundSymbol) -> Iterator[BoundSymbol]:
    yield bsym
    for inner in bsym.subsymbols:
        yield from walk(inner)


def own_site(bsym: BoundSymbol) -> Site | None:
    return next((tag for tag in bsym.tags if isinstance(tag, Site)), None)


def site_of(loss: BoundSymbol) -> Site:
    """A loss in a custom autograd function has lost its tag, so its notes go nowhere."""
    return own_site(loss) or Site(loss.sym.name, "")


def sites_within(bsym: BoundSymbol) -> list[Site]:
    """The sites of an operation and of those inside it, such as a fusion's, in order."""
    return list(dict.fromkeys(site for inner in walk(bsym) if (site := own_site(inner))))
