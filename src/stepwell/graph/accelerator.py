"""What the graph passes ask of a device that works beside the CPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.epilogue import Step


class Cost(NamedTuple):
    ratio: float  # of the time on the device, with its transfers, to that on the CPU; it is used if this is at most 1
    reason: str = ""  # if it is more: a sentence that says why, for `stepwell explain`


class Accelerator(Protocol):
    @property
    def device(self) -> str:
        """The `stepwell.device` of its kernels, and the `device` of their launches."""

    @property
    def products(self) -> Mapping[str, str]:
        """The types that it multiplies, and for each the type that it sums in."""

    @property
    def result_types(self) -> Collection[str]:
        """What it can store."""

    def finishes(self, steps: Sequence[Step]) -> bool:
        """Whether it can apply these to the sums before it stores them."""

    def cost(self, contraction: Contraction) -> Cost:
        """One that has `slides` is asked for as a convolution and, if that is refused, as a matrix product."""


def offer(contraction: Contraction, accelerator: Accelerator) -> Contraction | str:
    """The form in which an accelerator takes a contraction, or else why it does not."""
    left, right = contraction.types
    if left != right or accelerator.products.get(left) != contraction.type:
        known = " and ".join(f"{operands} into {total}" for operands, total in accelerator.products.items())
        return (
            f"It multiplies {left} by {right} into {contraction.type}, and the {accelerator.device} multiplies only "
            f"{known}. Nothing is narrowed unless the model says so."
        )
    for form in (contraction, replace(contraction, may_slide=False)):
        if (cost := accelerator.cost(form)).ratio <= 1:
            return form
    return cost.reason
