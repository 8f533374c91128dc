"""What a bundle needs to know of one thing that it checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Example(NamedTuple):
    """A model with its inputs. The bundle keeps only the shapes and the statistics of its tensors."""

    model: Callable[..., Any]  # a module or a function, which returns a tensor or a flat sequence of them
    inputs: tuple[torch.Tensor, ...]
    other_inputs: Sequence[tuple[torch.Tensor, ...]] = ()  # with other sizes, or that take another branch
    dynamic_shapes: Any = None  # for each input


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], Example]
    tolerance: float | None = None  # as a share of a result's largest value, if not that of its type
    peer: str | None = None  # what PyTorch runs for it, if it is timed
    against_inductor: bool = False
    flops: int | None = None
    candidates: int = 0  # how many other schedules to compile it with
