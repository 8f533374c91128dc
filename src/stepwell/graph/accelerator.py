"""What the graph passes ask of a device that works beside the CPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.epilogue import Step


class Cost(NamedTuple):
    # The time on the device, with its transfers, over that on the CPU; the device is used if it is at most 1.
    ratio: float
    reason: str = ""  # if the ratio is over 1: a sentence that says why, for `stepwell explain`


class Accelerator(Protocol):
    @property
    def device(self) -> str:
        """The `stepwell.device` of its kernels, and the `device` of their launches."""

    @property
    def products(self) -> Mapping[str, str]:
        """The types that the accelerator multiplies, and for each the type that it sums in."""

    @property
    def result_types(self) -> Collection[str]:
        """The element types that the accelerator can store."""

    def finishes(self, steps: Sequence[Step]) -> bool:
        """Whether the accelerator can apply these steps to a contraction's sums before it stores them."""

    def cost(self, contraction: Contraction) -> Cost:
        """What a contraction would cost on the accelerator.

        One that has `slides` is asked for as a convolution and, if that is refused, as a matrix product.
        """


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
