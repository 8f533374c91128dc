"""The commands that call a program: `run`, `bench` and `profile`."""

import functools
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from stepwell.cli import arrays, display
from stepwell.cli import parameters as p
from stepwell.cli.shared_options import COMPILING, with_subject
from stepwell.cli.subject import Subject
from stepwell.runtime.executable import abilities_of, find_runtime
from stepwell.runtime.timing import time_calls


@with_subject("threads", *COMPILING)
def run(
    subject: Subject,
    output: Annotated[Path | None, Option("--output", "-o", help="A .npz file, or a .npy for one result.")] = None,
    json: p.Json = False,
) -> None:
    """Run a program or a model once. Without --output, the results are printed."""
    subject.check_output(output)
    program, values = subject.program(), subject.inputs(may_make_up=False)
    results = arrays.named_results(program(*values), program.signature)
    updated = (number for number in program.signature.updated if number < len(values))
    results |= {f"updated_{program.signature.inputs[number].name}": values[number] for number in updated}
    if output:
        arrays.write_results(output, results)
    if json:
        described = {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in results.items()}
        values_of = {name: {} if output else {"values": a.tolist()} for name, a in results.items()}
        display.print_json({name: described[name] | values_of[name] for name in results})
        return
    for name, array in results.items():
        print(f"{name}: {array.dtype.name}{list(array.shape)}" + ("" if output else f"\n{array}"))


@with_subject("sizes", "target", "threads", *COMPILING)
def bench(
    subject: Subject,
    ablate: Annotated[bool, Option("--ablate", help="Also time it without each technique in turn.")] = False,
    rounds: Annotated[int, Option(min=1)] = 5,
    seconds: Annotated[float, Option(min=0, help="How long to time each program for.")] = 2.0,
    json: p.Json = False,
) -> None:
    """Time a call. Inputs that are not given are made up."""
    programs = {"": subject.program()}
    if ablate:
        from stepwell.diagnostics.ablate import ablations
        from stepwell.driver.written import written_names

        programs |= {name: subject.program(parts) for name, parts in ablations(subject.model, subject.settings)}
        programs["threads"] = subject.program(threads=1)
        if names := ", ".join(written_names(subject.parts.artifact)):
            print(f"Of the techniques, only threads changes what runs as written: {names}.", file=sys.stderr)
    values = subject.inputs()
    times = time_calls(
        {name: functools.partial(program, *values) for name, program in programs.items()}, rounds, seconds
    )
    ms = {name: 1e3 * statistics.median(medians) for name, medians in times.items()}
    if abilities_of(find_runtime(subject.parts.artifact.device)).simulation:
        print("This times a simulator, not a chip. `stepwell profile` gives the simulated times.", file=sys.stderr)
    whole, each = ms.pop(""), [1e3 * took for took in times[""]]
    if json:
        without = {name: {"ms": slower_ms, "contribution": slower_ms / whole} for name, slower_ms in ms.items()}
        display.print_json({"ms": whole, "rounds_ms": each, "threads": subject.threads, "without": without})
        return
    spread = f"the median of {rounds} rounds, from {min(each):.4g} to {max(each):.4g}"
    print(f"{whole:.4g} ms on {subject.threads} thread(s): {spread}")
    if ablate:
        rows = [(name, f"{slower_ms:.4g}", f"{slower_ms / whole:.2f}x") for name, slower_ms in ms.items()]
        display.print_table(["Without", ">ms", ">It contributes"], rows)


@with_subject("sizes", "target", "threads", *COMPILING)
def profile(
    subject: Subject,
    json: p.Json = False,
    timeline: Annotated[Path | None, Option(help="Write a simulated device's timeline, for Perfetto.")] = None,
) -> None:
    """Time each kernel. Inputs that are not given are made up."""
    subject.check_output(timeline)
    measured = subject.program().profile(*subject.inputs())
    if timeline:
        measured.save_timeline(timeline)
    if not json:
        print(measured)
        return
    kernels = [
        asdict(kernel.launch)
        | {"launches": kernel.launches, "tiles": kernel.tiles, "ms": kernel.seconds * 1e3, "gflops": kernel.gflops}
        | ({"simulated": True} if kernel.is_simulated else {})
        for kernel in measured.kernels
    ]
    figures = {"simulated": measured.simulation.figures} if measured.simulation else {}
    display.print_json({"ms": measured.seconds * 1e3, "kernels": kernels, **figures})
