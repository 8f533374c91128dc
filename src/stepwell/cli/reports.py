"""The commands that say what the compiler did: `explain`, `check` and `inspect`."""

import sys
from dataclasses import asdict
from pathlib import Path

import typer

from stepwell.cli import display
from stepwell.cli import parameters as p
from stepwell.cli.shared_options import COMPILING, with_subject
from stepwell.cli.subject import Subject
from stepwell.errors import CompileError
from stepwell.runtime import container, manifest
from stepwell.runtime.files import replacing


@with_subject("sizes", "target", "threads", *COMPILING)
def explain(subject: Subject, output: p.Output = None) -> None:
    """Write one HTML page that follows each source line to its kernel, and that through every stage."""
    from stepwell.diagnostics.explain.graphs import whole_graph
    from stepwell.diagnostics.explain.page import PAGE_MARK, page
    from stepwell.driver.overrides import read_overrides
    from stepwell.driver.workers.lowering import Settings
    from stepwell.frontends.sources import is_pytorch

    path, mark = (output, None) if output else (Path(f"{subject.path.absolute().stem}.html"), PAGE_MARK)
    try:
        model = subject.model
    except CompileError as refusal:
        needs_whole = subject.options.transform or subject.options.tune is not None
        if needs_whole or "torch" not in sys.modules or not is_pytorch(*subject.source):
            raise
        from stepwell.diagnostics.explain.fallback import partial_graphs

        subject.check_output(path, mark, has_model=False)
        options = subject.options
        settings = Settings(
            subject.target,
            options.opt_level,
            precision=options.precision,
            schedules=read_overrides(options.schedules),
            has_other_kernels=True,
        )
        try:
            graphs, fallbacks = partial_graphs(*subject.source, settings, subject.threads)
        except Exception:  # it does not run under `torch.compile` either
            raise refusal from None
    else:
        subject.check_output(path, mark)
        graph = whole_graph(model, subject.settings, subject.parts, subject.inputs(), subject.threads)
        graphs, fallbacks = [graph], []
    text = page(subject.name, subject.target, subject.threads, graphs, fallbacks)
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))
    print(f"Wrote {path}")


@with_subject("sizes", "target", "threads", "opt_level", "transform")
def check(subject: Subject, json: p.Json = False) -> None:
    """Compare the tuned program with the plain path, and name the first kernel that differs. Fails if one does."""
    from stepwell.diagnostics.check import check

    verdict = check(subject.model, subject.settings, subject.parts, subject.inputs(), subject.threads)
    if json:
        display.print_json(asdict(verdict))
    else:
        relation = "matches" if verdict.agrees else "differs from"
        print(f"The tuned program {relation} the plain path: its error is {verdict.error:.1e} of the largest value.")
        if verdict.strays:
            print(f"But {verdict.strays} elements differ by more than the inputs that they depend on explain.")
        elif verdict.strays is None:
            print("Elements were not judged by their own inputs: a loop's end or a check depends on rounding.")
        if verdict.unchecked:
            print(f"What runs as written on both paths is not checked: {', '.join(verdict.unchecked)}.")
        if first := verdict.first:
            where = f", from {first.source}" if first.source else ""
            print(
                f"The first kernel that differs is {first.kernel}{where}, by {first.error:.1e}. Suspect {first.cause}."
            )
        elif verdict.strays:
            print("Each kernel agrees with its own plain loops. Suspect the graph passes.")
        elif not verdict.agrees:
            print("No kernel's values differ by themselves, so a result is in the wrong order, or small errors add up.")
    raise typer.Exit(0 if verdict.agrees else 1)


@with_subject("target", "transform")
def inspect(subject: Subject, json: p.Json = False) -> None:
    """Describe a program: its signature, what it needs, and its size. A saved one's code is not loaded."""
    parts = subject.parts
    artifact, signature = parts.artifact, parts.signature
    facts = {
        "format": container.VERSION,
        "device": artifact.device,
        "requirements": artifact.requirements,
        "runtime_functions": artifact.imports,
        "kernels": len({launch.kernel for launch in artifact.main.launches}),
        "launches": len(artifact.main.launches),
        "code_bytes": sum(map(len, artifact.code)),
        "weight_bytes": sum(map(len, parts.weights)),
    }
    if json:
        display.print_json(facts | manifest.write_signature(signature))
        return
    kinds = {"input": signature.inputs, "state": signature.state, "output": signature.outputs}
    rows = [(kind, f"{spec.name}: {spec}") for kind, specs in kinds.items() for spec in specs]
    rows += [("size", f"{symbol.name}, from {symbol.low} to {symbol.high}") for symbol in signature.symbols]
    for name, value in facts.items():
        text = " ".join(value) if isinstance(value, tuple) else value
        is_size = isinstance(value, int) and name.endswith("_bytes")
        rows.append(
            (name.removesuffix("_bytes").replace("_", " "), display.size(int(str(value))) if is_size else str(text))
        )
    display.print_table(["", ""], rows)
