"""The kernel that lists the rows that take part."""

import pytest
import torch

from thunder_lossfuse._kernels import selection


@pytest.mark.parametrize(("rows", "kept"), [(1, 1.0), (37, 0.0), (4096, 1.0), (4097, 0.5), (10_000, 0.15)])
def test_the_rows_keep_their_order_and_only_their_labels_count(kernel_device, rows, kept):
    mask, labels = torch.rand(rows + 1)[1:] < kept, torch.randint(-(2**40), 2**40, (rows + 1,))[1:]
    index, own_labels, summary = selection.select(labels.masked_fill_(~mask, 2**41), 2**41)
    count, lowest, highest = summary.tolist()
    assert torch.equal(index[:count], mask.nonzero()[:, 0])
    assert torch.equal(index.sort().values, torch.arange(rows)) and torch.equal(own_labels, labels[index])
    assert (lowest, highest) == (min([0, *labels[mask].tolist()]), max([0, *labels[mask].tolist()]))


@pytest.mark.parametrize(("ignore_index", "count"), [(0, 1), (1, 2), (-100, 3)])
def test_any_label_may_be_the_ignored_one(kernel_device, ignore_index, count):
    assert selection.select(torch.tensor([0, 1, 0]), ignore_index)[2][0] == count


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask(kernel_device, dtype):
    index, _, summary = selection.select(torch.tensor([[False, True], [True, False]], dtype=dtype), None)
    assert summary.tolist() == [2, 0, 0] and index[:2].tolist() == [1, 2]
