"""Make the operation that could overwrite a tensor the last one to read it.

It waits for the other readers. One that also needs its result gets a copy of the few elements that it reads:

%b = scatter(%a, ...)         %old = %a[%i]
%c = %a[%i] + %b[%j]          %b = scatter(%a, ...)
                              %c = %old + %b[%j]
"""

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import CHECK, WORDS, Generic, Node, Opaque, measured_by
from stepwell.ir.loops.reindex import may_be_idle, over_own_loops

Groups = list[list[Node]]


def readers_of(groups: Groups, tensor: Tensor) -> Groups:
    """The groups that read a tensor's memory, under any name."""
    names, readers = {tensor}, []
    for group in groups:
        if _reads(group, names):
            readers.append(group)
            if isinstance(group[0], Opaque) and group[0].name == WORDS:
                names.update(group[0].results)
    return readers


def read_before_writing(groups: Groups, writer: Opaque, base: Tensor) -> Groups:
    """The groups in an order in which none after `writer` reads `base`, or as they are if there is no such order."""
    readers = readers_of(groups, base)
    start, end = groups.index([writer]), groups.index(readers[-1]) + 1
    ahead: Groups = []
    delayed: Groups = [[writer]]
    pending = set(writer.results)
    for group in groups[start + 1 : end]:
        if measured_by(group[0]) and _reads(group, pending):
            return groups  # what follows it may rely on it
        if not _reads(group, pending):
            ahead.append(group)
            continue
        if isinstance(group[0], Opaque) and group[0].name == CHECK:  # likewise
            return groups
        pending.update(result for node in group for result in node.results)
        if group in readers:
            split = _with_saved_reads(group, base, pending)
            if split is None:
                return groups
            ahead += split[:-1]
            group = split[-1]
        delayed.append(group)
    return groups[:start] + ahead + delayed + groups[end:]


def _reads(group: list[Node], tensors: set[Tensor]) -> bool:
    return any(not tensors.isdisjoint(node.inputs) for node in group)


def _with_saved_reads(group: list[Node], base: Tensor, pending: set[Tensor]) -> Groups | None:
    """Kernels that copy what a group reads of `base`, and then the group as it reads the copies.

    Returns None if that is no less work than a copy of all of `base`, or needs one of the `pending` tensors.
    """
    generics = [node for node in group if isinstance(node, Generic)]
    # The schedule of a kernel with several products, as an attention has, depends on its loads.
    if len(generics) < len(group) or sum(bool(idioms.factors(node.body)) for node in generics) > 1:
        return None
    copies: list[Node] = []
    changed: list[Node] = []
    for node in generics:
        while load := next((load for load in node.loads if load.tensor is base), None):
            copy, saved = over_own_loops(load, node)
            if may_be_idle(load, node) or not pending.isdisjoint(copy.inputs):
                return None
            copies.append(copy)
            node = node.with_loads(lambda other: saved if other is load else other)
        changed.append(node)
    if not copies or 2 * sum(poly.estimate(copy.results[0].count) for copy in copies) > poly.estimate(base.count):
        return None
    return [[copy] for copy in copies] + [changed]
