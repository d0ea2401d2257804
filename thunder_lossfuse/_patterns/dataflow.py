"""Who makes, reads and overwrites each tensor of a trace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse import _internals
from thunder_lossfuse._sites import walk


def tensor_inputs(bsym: BoundSymbol) -> list[TensorProxy]:
    return [value for value in bsym.flat_proxy_args if isinstance(value, TensorProxy)]


def tensor_outputs(bsym: BoundSymbol) -> list[TensorProxy]:
    return [value for value in bsym.flat_proxy_outs if isinstance(value, TensorProxy)]


class Dataflow:
    """An index over operations in program order, kept current as `replace` edits them."""

    def __init__(self, bsyms: Sequence[BoundSymbol]) -> None:
        # A rewrite puts several operations in one slot, so that positions never change.
        self._slots: list[list[BoundSymbol]] = [[] for _ in bsyms]
        self._producers: dict[str, tuple[int, BoundSymbol]] = {}
        self._readers: dict[str, list[tuple[int, BoundSymbol]]] = defaultdict(list)
        self._storage: dict[str, str] = {}  # union-find over tensors that may share memory
        for position, bsym in enumerate(bsyms):
            self.replace(position, [bsym])
        self._writes = [(position, tensor) for position, bsym in enumerate(bsyms) for tensor in written_by(bsym)]

    def operations(self) -> list[BoundSymbol]:
        return [bsym for slot in self._slots for bsym in slot]

    def replace(self, position: int, bsyms: Sequence[BoundSymbol]) -> None:
        for old in self._slots[position]:
            for tensor in tensor_inputs(old):
                self._readers[tensor.name] = [each for each in self._readers[tensor.name] if each[1] is not old]
        self._slots[position] = list(bsyms)
        for bsym in bsyms:
            self._index(position, bsym)

    def producer(self, tensor: TensorProxy) -> BoundSymbol | None:
        return self._producers[tensor.name][1] if tensor.name in self._producers else None

    def position(self, tensor: TensorProxy) -> int:
        return self._producers[tensor.name][0]

    def readers(self, tensor: TensorProxy) -> list[BoundSymbol]:
        return [reader for _, reader in self._readers[tensor.name]]

    def fits_at(self, position: int, inputs: Sequence[TensorProxy], outputs: Sequence[TensorProxy]) -> bool:
        """Whether the inputs exist before this position, and the outputs are read only after it."""
        exist = all(tensor.name not in self._producers or self.position(tensor) < position for tensor in inputs)
        return exist and all(when > position for tensor in outputs for when, _ in self._readers[tensor.name])

    def has_one_reader(self, tensor: TensorProxy) -> bool:
        return len(self._readers[tensor.name]) == 1

    def is_returned(self, tensor: TensorProxy) -> bool:
        return any(reader.sym is prims.python_return for reader in self.readers(tensor))

    def is_overwritten_after(self, tensor: TensorProxy, position: int) -> bool:
        storage = self._root(tensor.name)
        return any(when > position and self._root(written.name) == storage for when, written in self._writes)

    def is_overwritten(self, tensor: TensorProxy) -> bool:
        """After it was made."""
        return self.is_overwritten_after(tensor, self.position(tensor) if tensor.name in self._producers else -1)

    def _index(self, position: int, bsym: BoundSymbol) -> None:
        if bsym.sym is prims.shape:
            return
        for tensor in tensor_inputs(bsym):
            self._readers[tensor.name].append((position, bsym))
        for tensor in tensor_outputs(bsym):
            self._producers[tensor.name] = (position, bsym)
        for inner in walk(bsym):
            shared = [self._root(tensor.name) for tensor in _sharing_memory(inner)]
            self._storage.update((name, shared[0]) for name in shared if name != shared[0])

    def _root(self, name: str) -> str:
        while name in self._storage:
            name = self._storage[name]
        return name


def _has_tag(bsym: BoundSymbol, tag: prims.OpTags) -> bool:
    return tag in (bsym.sym.tags or ())


def written_by(bsym: BoundSymbol) -> Iterator[TensorProxy]:
    for inner in walk(bsym):
        if inner.sym is prims.copy_:
            yield inner.args[1]
        elif _has_tag(inner, prims.OpTags.IN_PLACE):
            yield from tensor_inputs(inner)[:1]


def writes(bsym: BoundSymbol) -> bool:
    return any(True for _ in written_by(bsym))


def _sharing_memory(bsym: BoundSymbol) -> list[TensorProxy]:
    # Thunder runs an auto-registered operation without knowing it, and many return an operand or a view of one.
    if bsym.sym is prims.update_aliases or _has_tag(bsym, prims.OpTags.AUTO_REGISTERED):
        return tensor_inputs(bsym) + tensor_outputs(bsym)
    if bsym.sym is prims.copy_:
        return [bsym.args[1], *tensor_outputs(bsym)]
    if bsym.sym in _internals.view_symbols or _has_tag(bsym, prims.OpTags.SHAPE_OP) or writes(bsym):
        return tensor_inputs(bsym)[:1] + tensor_outputs(bsym)
    return []
