"""Dropout from a counter-based generator: each element's draw is a hash of its position and of a key.

The key comes from PyTorch's generator at each call, so `torch.manual_seed` makes a run repeatable. The masks are not
those that eager PyTorch draws from the same seed.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy


@torch.library.custom_op("stepwell::draw_key", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def draw_key(device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


draw_key.register_fake(lambda device: torch.empty(2, dtype=torch.int32, device=device))
DRAW_KEY = torch.ops.stepwell.draw_key.default  # runs in PyTorch by design, so it is no obstacle


def save_keys(joint: GraphModule) -> None:
    """Have activation checkpointing keep each key, from which the backward pass gets the same mask again."""
    for node in joint.graph.find_nodes(op="call_function", target=DRAW_KEY):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _shifted(x: Tensor, bits: int) -> Tensor:
    return x.bitwise_right_shift(bits) & ((1 << (32 - bits)) - 1)


def _mix(x: Tensor) -> Tensor:
    """Scramble 32 bits one to one, so that each bit affects all. The constants are those of MurmurHash3's finalizer."""
    x = (x ^ _shifted(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shifted(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shifted(x, 16)


def kept_elements(x: Tensor, p: float, key: Tensor) -> Tensor:
    """The mask that a key gives for a tensor's shape. Each element is false with the probability `p`."""
    counter = torch.arange(x.numel(), device=x.device).view(x.shape)
    bits = _mix(_mix(counter.int() ^ key[0]) + (key[1] ^ (counter >> 32).int()))
    return bits >= min(round(p * 2**32), 2**32 - 1) - 2**31


def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p in (0, 1):
        keeps = train is False or p == 0
        return x * int(keeps), torch.full_like(x, keeps, dtype=torch.bool)
    # In the layout of `x`, as the real operator's results are.
    kept = torch.ops.aten.copy(torch.empty_like(x, dtype=torch.bool), kept_elements(x, p, DRAW_KEY(x.device)))
    return x * kept * (1 / (1 - p)), kept
