"""A training step under each engine, on one GPU."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Training(NamedTuple):
    model: Any
    step: Callable[[torch.Tensor], object]  # from the loss to the updated parameters


def start_one_rank() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def _plain(model: Any, optimizer: Any, backward: Callable[[torch.Tensor], None] = torch.Tensor.backward) -> Training:
    return Training(model, lambda loss: (backward(loss), optimizer.step(), optimizer.zero_grad()))


def _fabric(model: Any, optimizer: Any) -> Training:
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    fabric = Fabric(accelerator="cuda", devices=1, precision="bf16-true", plugins=LightningEnvironment())
    return _plain(*fabric.setup(model, optimizer), fabric.backward)


def _zero_2(model: Any, optimizer: Any) -> Training:
    import deepspeed

    start_one_rank()
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return Training(engine, lambda loss: (engine.backward(loss), engine.step()))


ENGINES: dict[str, Callable[[Any, Any], Training]] = {"plain": _plain, "Fabric": _fabric, "ZeRO-2": _zero_2}
