"""What a family's function draws its choices and operands from.

The function runs several times with one seed, and so makes the same choices: first to list its operands, then while it
is traced, and then in f64 for the reference.
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]  # as it is stored
    dtype: torch.dtype
    is_weight: bool  # whether it is compiled into the program
    is_data: bool  # whether it takes the awkward patterns of values
    is_shared_scale: bool  # whether rounding may be relative to its largest element, and not to each
    limit: int | None  # above all of its values, if they are indices


class Draw:
    def __init__(self, seed, values=None, is_reference=False, is_for_gpu=False):
        """Without `values`, each operand is all ones, and `operands` says what they should be."""
        self._random, self._is_reference = random.Random(seed), is_reference
        self._values = None if values is None else iter(values)
        self.is_for_gpu = is_for_gpu  # which may decide only the patterns that are left out
        self.operands = []
        self.dtype = torch.float32
        self.patterns_left_out = set()

    def choice(self, *options):
        return self._random.choice(options)

    def chance(self, probability):
        return self._random.random() < probability

    def float_type(self, *others):
        """Let the operands that follow be f32, or now and then of another type."""
        self.dtype = self.choice(*others) if self.chance(0.3) else torch.float32

    def _operand(self, shape, dtype, is_weight, is_data, is_shared_scale=False, limit=None, is_in_order=False):
        """It may be stored in any order of its dimensions, unless `is_in_order`, or as part of a wider tensor."""
        order = list(range(len(shape)))
        if self.chance(0.4) and not is_in_order:
            self._random.shuffle(order)
        margin = self.choice(0, 0, 0, 0, 1) if shape else 0
        stored = [shape[dim] for dim in order]
        stored[-1:] = [size + 2 * margin for size in stored[-1:]]
        operand = Operand(tuple(stored), dtype or self.dtype, is_weight, is_data, is_shared_scale, limit)
        self.operands.append(operand)
        if self._values is None:
            value = (torch.zeros if limit else torch.ones)(stored, dtype=operand.dtype)
        else:
            value = next(self._values)
        if self._is_reference and value.is_floating_point():
            value = value.double()
        value = value[..., 1:-1] if margin else value
        return value.permute([order.index(dim) for dim in range(len(order))])

    def data(self, *shape, dtype=None, **properties):
        """An input of the program."""
        return self._operand(shape, dtype, False, True, **properties)

    def weight(self, *shape, dtype=None, is_frozen=False, **properties):
        """An operand of ordinary noise, which is either compiled into the program or an input of it."""
        return self._operand(shape, dtype, is_frozen or self.chance(0.6), False, **properties)

    def indices(self, *shape, limit):
        return self._operand(shape, torch.int64, False, False, limit=limit)

    def widened(self, integers, dtype):
        """Integers as `dtype`. In the reference they are f64, which holds their sums exactly."""
        return integers.to(torch.float64 if self._is_reference else dtype)

    def epilogue(self, result, channel=-1):
        """The result after a few elementwise operations, which a kernel may fuse, and perhaps in another order."""
        per_channel = [size if dim == channel % result.ndim else 1 for dim, size in enumerate(result.shape)]
        steps = (
            lambda y: y + self.weight(*per_channel),
            lambda y: y * self.weight(*per_channel),
            lambda y: y + self.weight(*y.shape),
            lambda y: y.relu(),
            lambda y: y.tanh(),
            F.silu,
        )
        for _ in range(self.choice(0, 0, 1, 2, 3)):
            result = self.choice(*steps)(result)
        return result.movedim(self.choice(*range(result.ndim)), -1) if self.chance(0.3) else result
