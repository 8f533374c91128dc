"""The families of kernels. Each chooses the fields of a kernel's schedule, and checks any that it is given."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from stepwell.errors import CompileError
from stepwell.ir.analysis.attention import Attention
from stepwell.ir.analysis.pipelines import FedWindow, transformed_rows
from stepwell.ir.analysis.side_by_side import chains_of
from stepwell.ir.analysis.two_levels import with_two_levels
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import Function, Opaque
from stepwell.ir.loops.nest import Nest, nests_of, shared_rows
from stepwell.lowering.description import SCALAR, Core
from stepwell.lowering.emit.kernel import Schedule
from stepwell.lowering.emit.vector_math import with_vector_math
from stepwell.lowering.schedules.attention import AttentionFamily
from stepwell.lowering.schedules.few_queries import FewQueryFamily
from stepwell.lowering.schedules.fields import Field, Fields
from stepwell.lowering.schedules.lines import ElementwiseFamily, RowFamily, opaque_family
from stepwell.lowering.schedules.pipelines import FedWindowFamily, WinogradFamily
from stepwell.lowering.schedules.register_tiles import RegisterFamily
from stepwell.lowering.schedules.side_by_side import SideBySideFamily

Writer_co = TypeVar("Writer_co", covariant=True)


class Family(Protocol[Writer_co]):
    """One kernel, as a member of its family."""

    @property
    def name(self) -> str: ...

    def choose(self) -> dict[str, Field]:
        """The default value of each field."""

    def schedule(self, fields: Fields) -> Writer_co:
        """What writes the kernel's loops, or None if they are left to upstream. An illegal field is an `InputError`."""


@dataclass(frozen=True)
class PlainFamily:
    """At `opt_level=0` linalg operations stay as they are, and become plain loops after bufferization."""

    name = "plain"

    def choose(self) -> dict[str, Field]:
        return {}

    def schedule(self, fields: Fields) -> None:
        return None


def family_of(kernel: Function, core: Core | None) -> Family[Schedule | None]:
    """With no description of a core, a kernel gets plain loops."""
    if isinstance(kernel.nodes[0], Opaque):
        return opaque_family(kernel.nodes[0], core or SCALAR)
    if core is None:
        return PlainFamily()
    if attention := Attention.in_kernel(kernel):
        if attention.has_few_queries:
            return FewQueryFamily(attention, kernel.returned(), core)
        return AttentionFamily(attention, core)
    nests = kernel_nests(kernel)
    if (rows := shared_rows(nests, for_cpu=True)) is not None:
        return RowFamily([with_vector_math(nest, core) for nest in nests], rows, kernel.returned(), core)
    if fed := FedWindow.of(nests):
        return FedWindowFamily(fed, core)
    if (rows := transformed_rows(nests)) is not None:
        return WinogradFamily(nests, rows, kernel.returned(), core)
    whole, *others = with_two_levels(kernel, nests)
    if chains := chains_of([whole, *others]):
        return SideBySideFamily(chains, core)
    if others or not isinstance(whole, Nest):
        raise CompileError(f"no schedule fits kernel {kernel.name}: its operations do not share their rows")
    nest = whole.coalesced()
    if not nest.update:
        return ElementwiseFamily(with_vector_math(nest, core), core)
    if not nest.parallel:
        nest = nest.with_loops((1, *nest.sizes), 1, poly.counters(len(nest.sizes), 1))
    return RegisterFamily(nest, core)


def kernel_nests(kernel: Function) -> list[Nest]:
    """A kernel's loop nests. There are several only where operations were fused that are no epilogue."""
    return [nest for nest in nests_of(kernel) if isinstance(nest, Nest)]


def default_fields(family: Family[Any]) -> dict[str, Field]:
    return {"family": family.name, **family.choose()}


def checked_schedule(family: Family[Writer_co], fields: Fields) -> Writer_co:
    fields.choice("family", [family.name], "that follows from what the kernel computes")
    schedule = family.schedule(fields)
    fields.require_all_read()
    return schedule
