"""Write one case's folder: its programs without their weights, its reference, and the recipes of its tensors."""

import itertools
import json
import traceback
from dataclasses import replace

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from benchmarks.gpu_bundle.candidates import candidates
from benchmarks.gpu_bundle.reference import reference_source
from benchmarks.gpu_bundle.runner import layout
from benchmarks.gpu_bundle.runner.recipes import recipe_of
from stepwell.driver.compilation import compile_model, settings_for
from stepwell.frontends.sources import import_model
from stepwell.options import Options
from stepwell.runtime import container

LEAST_DEVIATION = 0.01  # of a parameter: an untrained bias is all zeros, which would hide a mistake in adding it


class _Flat(torch.nn.Module):
    """A model that always returns a tuple."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return tuple(pytree.tree_leaves(self.model(*inputs)))


def _export(example):
    shapes = example.dynamic_shapes and (example.dynamic_shapes,)
    with torch.no_grad():
        return torch.export.export(_Flat(example.model).eval(), example.inputs, dynamic_shapes=shapes, strict=False)


def _write_reference(exported, example, folder):
    """Write the reference and the recipes. Return the weights' numbers by name, and the names of what is compared."""
    specs = dict(zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs))
    inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    values = {**exported.state_dict, **exported.constants}
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(exported.graph, copies := {}))
    module = torch.fx.GraphModule(exported.graph_module, graph)
    weights, recipes, numbers, by_memory = [], [], {}, {}
    for node, spec in specs.items():
        if spec.target and node.users:
            value = values[spec.target]
            number = numbers[spec.target] = by_memory.setdefault((value.data_ptr(), value.shape), len(weights))
            if number < len(weights):  # it is tied to an earlier one
                copies[node].replace_all_uses_with(weights[number])
                continue
            weights.append(copies[node])
            recipes.append(recipe_of(value, LEAST_DEVIATION * (spec.kind == InputKind.PARAMETER)))
    (folder / layout.REFERENCE).write_text(reference_source(module, [*weights, *map(copies.get, inputs)]))
    calls = [list(map(recipe_of, given)) for given in (example.inputs, *example.other_inputs)]
    (folder / layout.TENSORS).write_text(json.dumps({"weights": recipes, "calls": calls}))
    results = [f"result {number} ({node.name})" for number, node in enumerate(exported.graph.output_node().args[0])]
    return numbers, [*results, *(f"input {number}" for number in range(len(inputs)))]


def _save(parts, seeded, target, name, folder):
    """Write a program without its first weights, and return its entry. `seeded` has the number of each one's recipe."""
    contents, blocks = replace(parts, weights=parts.weights[len(seeded) :]).pack()
    marks = {"kind": layout.WITHOUT_WEIGHTS, "whole": {"kind": contents["kind"]}, "seeded": seeded}
    file = f"{target.replace(':', '-')}.{name}.stepwell"
    container.write(folder / file, contents | marks, blocks, durable=False)
    return {"target": target, "name": name, "file": file}


def _programs(case, model, seeded, target, folder):
    """Write a case's programs for one target, and yield their entries. That of a failure has the error."""

    def compile_with(schedules):
        return compile_model(model, settings_for(model, target, Options(schedules=schedules)))

    name = layout.OWN_SCHEDULE
    try:
        own = compile_with(None)
        shown = {"schedules": own.artifact.schedules} if case.peer else {}
        yield _save(own, seeded, target, name, folder) | shown
        name = "candidates"
        for changes, parts in itertools.islice(candidates(own.artifact, target, compile_with), case.candidates):
            label = ",".join(f"{field}={value}" for field, value in changes.items())
            yield _save(parts, seeded, target, label, folder) | {"schedules": parts.artifact.schedules}
    except Exception as error:
        yield {"target": target, "name": name, "error": _describe(error)}


def _describe(error):
    return f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"


def compile_case(case, targets, folder):
    """Write a case's folder, and return its entry in the index. A program that does not compile is listed as such."""
    entry = {name: getattr(case, name) for name in ("name", "tolerance", "peer", "against_inductor", "flops")}
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    try:
        example = case.make()
        exported = _export(example)
        numbers, entry["compared"] = _write_reference(exported, example, folder)
        model = import_model(exported, None, Options())
        if model.state:
            raise ValueError("a bundle's case must take as an input any tensor that it updates")
    except Exception as error:
        failure = {"name": layout.OWN_SCHEDULE, "error": _describe(error)}
        return entry | {"programs": [{"target": target, **failure} for target in targets]}
    entry["has_batch_norms"] = any(node.target is torch.ops.aten.batch_norm.default for node in exported.graph.nodes)
    by_quoted_name = {repr(name): number for name, number in numbers.items()}
    seeded = [by_quoted_name[name] for name in model.weight_names]
    return entry | {"programs": [p for target in targets for p in _programs(case, model, seeded, target, folder)]}
