"""Who makes and reads each tensor of a trace. The repairs have removed all writes in place."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._thunder import internals

DETACH = frozenset(internals.torch_to_thunder[function] for function in (torch.detach, torch.Tensor.detach))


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
        self._consumers: dict[str, list[tuple[int, BoundSymbol]]] = defaultdict(list)
        for position, bsym in enumerate(bsyms):
            self.replace(position, [bsym])

    def operations(self) -> list[BoundSymbol]:
        return [bsym for slot in self._slots for bsym in slot]

    def replace(self, position: int, bsyms: Sequence[BoundSymbol]) -> None:
        for old in self._slots[position]:
            for tensor in tensor_inputs(old):
                self._consumers[tensor.name] = [each for each in self._consumers[tensor.name] if each[1] is not old]
        self._slots[position] = list(bsyms)
        for bsym in bsyms:
            self._index(position, bsym)

    def producer(self, tensor: TensorProxy) -> BoundSymbol | None:
        return self._producers[tensor.name][1] if tensor.name in self._producers else None

    def position(self, tensor: TensorProxy) -> int:
        return self._producers[tensor.name][0]

    def consumers(self, tensor: TensorProxy) -> list[BoundSymbol]:
        return [consumer for _, consumer in self._consumers[tensor.name]]

    def has_one_consumer(self, tensor: TensorProxy) -> bool:
        return len(self._consumers[tensor.name]) == 1

    def is_returned(self, tensor: TensorProxy) -> bool:
        return any(consumer.sym is prims.python_return for consumer in self.consumers(tensor))

    def _index(self, position: int, bsym: BoundSymbol) -> None:
        if bsym.sym is prims.shape:
            return
        for tensor in tensor_inputs(bsym):
            self._consumers[tensor.name].append((position, bsym))
        for tensor in tensor_outputs(bsym):
            self._producers[tensor.name] = (position, bsym)
