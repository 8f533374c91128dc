"""Rewrite the listings in `docs/lowering.md`: `python -m tools.write_lowering`."""

import re
import textwrap
from pathlib import Path

import torch
from torch_mlir import ir

import stepwell
from stepwell.ir.mlir.context import building

PAGE = Path(__file__).parent.parent / "docs" / "lowering.md"
TARGET = "cpu:x86-64-v3"  # so that every machine writes the same page
# The comment before a listing names its stage, and may give a pattern and the lines to show around its first match.
LISTING = re.compile(r"(<!-- (\S+)(?: /(.+)/ (-\d+) \+(\d+))? -->\n```\w*\n)[^`]*```")


def model():
    return torch.nn.Sequential(torch.nn.Linear(40, 16), torch.nn.ReLU()), (torch.zeros(12, 40),)


def stage_text(exported, stage):
    if stage == "fx":
        calls = [node for node in exported.graph.nodes if node.op == "call_function"]
        return "\n".join(f"{node.name} = {node.target}({', '.join(map(str, node.args))})" for node in calls)
    text = str(stepwell.lower(exported, target=TARGET, to=stage))
    if stage in ("llvm-ir", "asm"):
        return text.expandtabs()
    with building():  # without locations, and the attributes that serve only to compile a dump onward
        module = ir.Module.parse(text)
        for op in module.body.operations:
            if "stepwell.ports" in op.attributes:
                del op.attributes["stepwell.ports"]
        return "\n".join(op.get_asm(use_local_scope=True).rstrip() for op in module.body.operations)


def with_listings(page):
    exported = torch.export.export(*model())

    def listing(match):
        head, stage, pattern, before, after = match.groups()
        lines = stage_text(exported, stage).splitlines()
        if pattern:
            found = next(number for number, line in enumerate(lines) if re.search(pattern, line))
            lines = lines[found + int(before) : found + int(after) + 1]
        return head + textwrap.dedent("\n".join(line.rstrip() for line in lines)) + "\n```"

    return LISTING.sub(listing, page)


if __name__ == "__main__":
    PAGE.write_text(with_listings(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
