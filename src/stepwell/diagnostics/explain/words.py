"""Put a kernel's schedule and its speed into sentences."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepwell.diagnostics.explain.limits import ARITHMETIC, Limit
from stepwell.diagnostics.explain.work import Work
from stepwell.lowering.multipliers.multiplier import NO_MULTIPLIER

_MAX_BLOCK = 1 << 30  # a larger block only says that there is no bound
_FLAGS = {
    "copy_window": "The window's input is first copied to scratch, with its padding.",
    "copy_panels": "The operand that holds the columns is first copied to scratch, in the order in which it is read.",
    "separate_epilogue": "What follows the reduction runs over the tile in scratch, row by row.",
    "prefetch": "It prefetches what later tiles will read.",
}


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def in_bytes(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return counted(int(size), "byte")


def duration(seconds: float) -> str:
    return f"{_figure(seconds * 1e3)} ms" if seconds >= 1e-4 else f"{_figure(seconds * 1e6)} µs"


def _figure(number: float) -> str:
    """A number with three significant digits, or with all those before its point."""
    return f"{number:,.0f}" if number >= 100 else np.format_float_positional(number, 3, fractional=False, trim="-")


def layer_label(layer: str) -> str:
    """A layer of a `Sequential` has only a number, which needs a word before it."""
    return f"layer {layer}" if layer.isdecimal() else layer


def schedule_words(fields: Mapping[str, Any]) -> str:
    """Describe a kernel's schedule. The page lists its fields too, so one that has no sentence here still shows."""
    if text := _gpu_words(fields):
        return text
    sentences = []
    if fields.get("family") == "plain":
        return "It is plain loops, with no tiles and no vectors."
    if {"rows", "columns", "lanes"} <= fields.keys():
        shape = f"{counted(fields['rows'], 'row')} by {counted(fields['columns'], 'column')}"
        sentences.append(f"A tile of {shape} stays in registers, in vectors of {counted(fields['lanes'], 'lane')}.")
    elif "lanes" in fields:
        along = "takes one row at a time" if fields.get("family") == "rows" else "goes along memory"
        sentences.append(f"It {along}, in vectors of {counted(fields['lanes'], 'lane')}.")
    if fields.get("multiplier", NO_MULTIPLIER) != NO_MULTIPLIER:
        sentences.append(f"It multiplies with {fields['multiplier']}.")
    if {"block_rows", "block_columns"} <= fields.keys():
        rows, columns = (
            counted(size, noun) if size < _MAX_BLOCK else f"all {noun}s"
            for size, noun in ((fields["block_rows"], "row"), (fields["block_columns"], "column"))
        )
        sentences.append(f"A thread takes a block of {rows} by {columns} at a time.")
    if {"queries", "keys"} <= fields.keys():
        queries, keys = counted(fields["queries"], "query", "queries"), counted(fields["keys"], "key")
        sentences.append(f"A thread takes {queries} of one head at a time, and goes through {keys} in each step.")
    if "band" in fields:
        sentences.append(f"A thread takes a band of {counted(fields['band'], 'line')} at a time.")
    if "work_per_piece" in fields:
        sentences.append(f"A thread takes about {counted(fields['work_per_piece'], 'operation')} at a time.")
    if fields.get("passes", 1) > 1:
        sentences.append(f"It goes through the depth in {fields['passes']} passes.")
    if fields.get("unroll", 1) > 1:
        sentences.append(f"The reduction loop is unrolled {fields['unroll']} times.")
    sentences += [sentence for name, sentence in _FLAGS.items() if fields.get(name)]
    return " ".join(sentences) or "Its family has no sizes to choose."


def _gpu_words(fields: Mapping[str, Any]) -> str:
    """Describe the schedule of one of a GPU's families. It is empty for any other."""
    multiplier = {"scalar": "ordinary arithmetic"}.get(fields.get("multiplier", ""), fields.get("multiplier"))
    match fields.get("family"):
        case "block-tiles":
            return (
                f"A block of threads computes {fields['rows']} rows by {fields['columns']} columns, and adds a depth "
                f"of {fields['depth']} in each step, with {multiplier}. Its groups of threads lie {fields['down']} "
                f"down by {fields['across']} across, in {counted(fields['slices'], 'slice')} of the depth. "
                f"Shared memory holds {fields['stages']} steps."
            )
        case "attention-tiles":
            return (
                f"A block of threads takes {fields['queries']} queries of one head, {fields['rows']} for each of its "
                f"groups. It goes through {fields['keys']} keys in each step, and multiplies with {multiplier}."
            )
        case "attention-rows":
            queries = counted(fields["queries"], "query", "queries")
            return f"A block takes {queries} of one head. In each step its {fields['threads']} threads take a key each."
        case "row-groups":
            threads, lanes = counted(fields["threads_per_row"], "thread"), counted(fields["lanes"], "lane")
            return f"Each row is given {threads}, with vectors of up to {lanes}."
        case "points":
            sharing = f" Each reduction is shared by {fields['sharers']} threads." * (fields["sharers"] > 1)
            return f"A thread computes {counted(fields['lanes'], 'result')} at a time.{sharing}"
    return ""


def rate_words(work: Work, seconds: float) -> str:
    """Say how fast a launch went through its products and its bytes."""
    moving = f"touches {in_bytes(work.bytes)} at {_figure(work.bytes / seconds / 1e9)} GB/s"
    if not work.operations or work.may_skip:
        return f"It {moving}."
    return f"It multiplies at {_arithmetic_rate(work, work.operations / seconds)}, and {moving}."


def limit_words(work: Work, limit: Limit, seconds: float) -> str:
    """Say what sets a launch's limit, and how near it came."""
    if limit.cause == ARITHMETIC:
        cause = f"arithmetic, at up to {_arithmetic_rate(work, limit.rate)}"
    else:
        cause = f"what {limit.cause} must supply, at up to {_figure(limit.rate / 1e9)} GB/s"
    if limit.seconds > seconds:
        return f"Its limit is set by {cause}. It beat that, so the machine was slower while the limit was measured."
    return f"Its limit is set by {cause}, and it reaches {limit.seconds / seconds:.0%} of that limit."


def _arithmetic_rate(work: Work, rate: float) -> str:
    return f"{_figure(rate / 1e9)} {'GOP/s' if work.is_integer else 'GFLOP/s'}"
