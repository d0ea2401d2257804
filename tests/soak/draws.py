"""Random shapes, memory layouts, values and upstream gradients."""

import math
import random

import torch

VOCABULARIES = (30522, 32000, 50257, 128256, 151936, 262147)


class Draws(random.Random):
    """Writes down each choice that has a name, for the report of a mismatch."""

    def __init__(self, seed, most_elements, only=None):
        """`only` replaces the options of some choices."""
        super().__init__(seed)
        self.most_elements, self.log, self._only = most_elements, {}, only or {}

    def pick(self, name, *options):
        self.log[name] = self.choice(self._only.get(name, options))
        return self.log[name]

    def flag(self, name, probability=0.5):
        return self.pick(name, self.random() < probability)

    def size(self, most, least=1):
        """Each order of magnitude is as likely, and half of the sizes are at or next to a power of two."""
        size = round(least * (most / least) ** self.random())
        if self.random() < 0.5:
            size = 2 ** round(math.log2(size)) + self.choice((-1, 0, 0, 1))
        return min(max(size, least), most)

    def rows_and_classes(self, row_dims, least=1):
        """No size is below `least`."""
        most = self.most_elements // least**row_dims
        classes = self.choice(VOCABULARIES) if self.random() < 0.25 else self.size(min(most, 70000), least)
        classes = classes if classes <= most else self.size(most, least)
        most_rows = min(self.most_elements // classes, math.isqrt(self.most_elements))
        per_dim = max(least, int(most_rows ** (1 / max(row_dims, 1))))
        fewest = max(least, per_dim // 2) if self.random() < 0.4 else least  # nvFuser treats many wide rows apart
        return self.pick("rows, classes", (tuple(self.size(per_dim, fewest) for _ in range(row_dims)), classes))

    def layout(self, name, kinds=("contiguous", "padded", "offset", "permuted", "stepped", "expanded")):
        """A function that stores values in this way, with NaN or a bad label in the gaps."""
        kind, gap, order_seed = self.pick(f"{name}'s layout", "contiguous", *kinds), self.randint(1, 9), self.random()

        def place(values):
            shape, filler = values.shape, math.nan if values.is_floating_point() else 2**40
            if kind == "contiguous" or not shape:
                return values.contiguous()
            if kind == "expanded":
                return values[:1].expand(shape)
            if kind == "permuted":
                order = random.Random(order_seed).sample(range(len(shape)), len(shape))
                return values.permute(order).contiguous().permute([order.index(dim) for dim in range(len(shape))])
            if kind == "offset":
                return values.new_full((gap + values.numel(),), filler)[gap:].view(shape).copy_(values)
            if kind == "stepped":
                return values.new_full((*shape, 2), filler)[..., 1].copy_(values)
            storage = values.new_full([size + 1 for size in shape[:-1]] + [shape[-1] + gap], filler)
            return storage[tuple(map(slice, shape))].copy_(values)

        return place

    def logits(self, name, shape, dim, dtype, largest=math.inf, masks=True):
        """The offsets are at most `largest`. One class of each row is never masked."""
        kinds = ["normal", "wide", "offset", "constant", "one peak", "tiny"] + ["-inf", "lowest"] * masks
        kind, values = self.pick(f"{name}'s values", *kinds), torch.randn(shape)
        first = torch.randint_like(values.narrow(dim, 0, 1), shape[dim]).long()
        if kind == "wide":
            values *= self.choice((5, 30))
        elif kind in ("offset", "constant"):
            offset = min(self.choice((100, 1e4, 1e8, 1e30)), largest, torch.finfo(dtype).max / 2)
            values = values * (kind == "offset") + self.pick(f"{name}'s offset", offset, -offset)
        elif kind == "one peak":
            values.scatter_(dim, first, self.choice((12.0, 90.0)))
        elif kind == "tiny":
            values *= 1e-6
        elif kind != "normal":
            is_masked = (torch.rand(shape) < self.choice((0.01, 0.5, 1.0))).scatter_(dim, first, False)
            # Sums of fp32's own lowest values overflow in an order that nothing defines.
            values = values.masked_fill(is_masked, -math.inf if kind == "-inf" else max(torch.finfo(dtype).min, -1e20))
        return values.to(dtype)

    def labels(self, rows, classes, ignore_index=-100, shares=(0.0, 0.0, 0.3, 0.3, 0.9, 1.0)):
        labels = torch.randint(classes, rows)
        labels = labels.masked_fill(torch.rand(rows) < 0.2, self.choice((0, classes - 1)))
        return labels.masked_fill(torch.rand(rows) < self.pick("ignored", *shares), ignore_index)

    def upstream(self, like, largest=65536.0):
        kind = self.pick("upstream", "ones", "random", "expanded", "loss scale", "small", "some zeros")
        values = torch.randn(like.shape) if kind in ("random", "some zeros") else torch.ones(like.shape)
        if kind == "expanded":
            return torch.randn(()).to(like.dtype).expand(like.shape)
        if kind == "some zeros":
            values = values * (torch.rand(like.shape) < 0.5)
        return (values * {"loss scale": largest, "small": 2.0**-7}.get(kind, 1.0)).to(like.dtype)
