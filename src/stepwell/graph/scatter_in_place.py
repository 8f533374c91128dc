"""Let a scatter write over its operand where nothing reads that afterwards, as when a loop fills a table row by row."""

from dataclasses import replace

from stepwell.ir.function import IN_PLACE, SCATTER, Function, Opaque


def scatter_in_place(function: Function) -> None:
    users, returned, made = function.users(), function.returned(), function.made()
    carried = {(old, new.tensor) for old, new in zip(function.inputs, function.outputs) if function.is_loop_body}
    for position, node in enumerate(function.nodes):
        if not isinstance(node, Opaque) or node.name != SCATTER:
            continue
        base, *others = (operand.tensor for operand in node.operands)
        is_ours = (base in made or (base, node.results[0]) in carried) and not node.operands[0].adds_symbols
        if is_ours and users[base][-1] is node and base not in returned and base not in others:
            function.nodes[position] = replace(node, attributes=node.attributes | {IN_PLACE: True})
