"""The kernel that lists the rows that take part."""

import pytest
import torch

from thunder_lossfuse._kernels import selection


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize(("rows", "kept"), [(1, 1.0), (37, 0.0), (4096, 1.0), (4097, 0.5), (10_000, 0.15)])
def test_the_rows_keep_their_order_and_only_their_labels_count(kernel_device, rows, kept, dtype):
    mask, labels = torch.rand(rows + 1)[1:] < kept, torch.randint(-(2**40), 2**40, (rows + 1,))[1:]
    index, summary = selection.select(mask.to(dtype), labels)
    count, lowest, highest = summary.tolist()
    assert torch.equal(index[:count], mask.nonzero()[:, 0])
    assert (lowest, highest) == (min([0, *labels[mask].tolist()]), max([0, *labels[mask].tolist()]))


def test_without_labels(kernel_device):
    index, summary = selection.select(torch.tensor([[False, True], [True, False]]), None)
    assert summary.tolist() == [2, 0, 0] and index[:2].tolist() == [1, 2]
