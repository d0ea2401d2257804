"""The collectives of a head whose classes are split. All ranks must reach each of them, with the same rows."""

from collections import defaultdict
from datetime import timedelta
from functools import cache
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from thunder_lossfuse._core.query import Head, Readout
from thunder_lossfuse._core.split import Split
from thunder_lossfuse._platform import torch_internals

_DIFFERENT = (
    "The ranks that share the classes must all have the same {}. If the weight is FSDP's shard, call the loss inside "
    "the forward of the module that owns it, where it is gathered."
)
_SAMPLED = 64  # elements of the hidden states that the ranks compare
# The layers before the head keep the ranks in step, and NCCL would end the others after 10 minutes with no reason.
PATIENCE = timedelta(minutes=2)
_ALONE = (
    "Not all ranks read the logits at {}. Each holds only its own classes of a deferred head, so compute the value on "
    "all ranks, and then use it on one. Or undo defer_logits with restore_logits."
)
_compared: set[Split] = set()
_lines: dict[str, set[str]] = defaultdict(set)  # at which the ranks of each group have met


def from_all_ranks(group: str, tensor: Tensor) -> Tensor:
    """Stacks the tensor of each rank."""
    ranks = torch_internals.process_group(group)
    parts = tensor.new_empty(ranks.size(), *tensor.shape)
    torch_internals.all_gather(ranks, parts.view(-1), tensor.contiguous().view(-1))
    return parts


def gathered(split: Split, tensor: Tensor) -> Tensor:
    """Stacks the tensor of each rank that has classes. Each rank then does the same sums, and gets the same bits."""
    parts = from_all_ranks(split.group, tensor)
    return parts if all(split.sizes) else torch.stack([parts[at] for at, size in enumerate(split.sizes) if size])


def summed(split: Split, tensor: Tensor) -> Tensor:
    """Overwrites it with its sum over the ranks that have classes."""
    dist.all_reduce(tensor if split.size else tensor.zero_(), group=torch_internals.process_group(split.group))
    return tensor


@cache
def bounds(split: Split, device: torch.device) -> Tensor:
    """Returns the first class of each part that `gathered` gives, and then the end of the last."""
    with torch.inference_mode(False):
        return torch.tensor([0, *accumulate(filter(None, split.sizes))], device=device)


def from_owners(split: Split, parts: Tensor, classes: Tensor) -> Tensor:
    """Takes each element from the part whose rank has that class. The first and the last have those out of range."""
    owners = torch.bucketize(classes.contiguous(), bounds(split, parts.device)[1:-1], right=True)
    return parts.gather(0, owners.expand(1, *parts.shape[1:]))[0]


def side_by_side(split: Split, logits: Tensor) -> Tensor:
    """Gathers the logits themselves."""
    parts = gathered(split, torch.nn.functional.pad(logits, (0, max(split.sizes) - split.size)))
    return torch.cat([part[..., :size] for part, size in zip(parts, filter(None, split.sizes), strict=True)], -1)


def meet(split: Split) -> None:
    """The first time that a line reads split logits, waits until the other ranks do so too.

    Gathered logits look like a tensor that one rank may read alone, and its collectives would then pair with others.
    """
    lines, line = _lines[split.group], torch_internals.callers_line()
    if line in lines:
        return
    store = torch_internals.store_of(split.group)
    keys = [f"thunder_lossfuse/{len(lines)}/{rank}" for rank in range(len(split.sizes))]
    store.set(keys[split.rank], line)
    try:
        store.wait(keys, PATIENCE)
    except RuntimeError as error:
        store.delete_key(keys[split.rank])
        raise RuntimeError(_ALONE.format(line)) from error
    lines.add(line)


def compares_on_device(split: Split, device: torch.device) -> bool:
    """On a GPU only the first call waits for the comparison. A later one stops in an assertion on the device."""
    return device.type == "cuda" and split in _compared


def compare(split: Split, readout: Readout, mask: Tensor | None) -> None:
    """Ranks with different rows would get a plausible, wrong result, so all raise."""
    values = readout.logits.hidden if isinstance(readout.logits, Head) else None
    like, rows = readout.logits if values is None else values, readout.logits.shape[:-1]
    header = like.new_zeros(2 + _SAMPLED, dtype=torch.float64)
    header[0].fill_(torch.Size(rows).numel())
    if vectors := [vector.reshape(-1) for vector in (*readout.labels, mask) if vector is not None]:
        joined = torch.cat(vectors) if vectors[1:] else vectors[0]
        header[1].copy_((joined * torch.arange(1, len(joined) + 1, device=like.device)).sum() % 2**52)
    if values is not None and values.numel():
        flat = values.detach().reshape(-1)
        sample = flat[:: (len(flat) // _SAMPLED) | 1][:_SAMPLED]
        header[2 : 2 + len(sample)].copy_(sample).nan_to_num_(0.0, 0.0, 0.0)
    headers = from_all_ranks(split.group, header)
    differences = headers - headers[0]
    # Kernels that are not deterministic may round the ranks' copies differently.
    are_alike = {
        "labels": differences[:, :2].count_nonzero() == 0,
        "hidden states": differences[:, 2:].norm(dim=1).max() <= 0.1 * headers[0, 2:].norm(),
    }
    for name, is_alike in are_alike.items():
        if compares_on_device(split, like.device):
            torch_internals.assert_on_device(is_alike, _DIFFERENT.format(name))
        elif not is_alike:
            raise ValueError(_DIFFERENT.format(name))
    _compared.add(split)
