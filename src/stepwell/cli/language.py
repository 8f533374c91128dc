"""The command `chat`, and the compiling of a language model for it and for `compile`."""

import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from stepwell.cli import display
from stepwell.cli import parameters as p
from stepwell.errors import InputError
from stepwell.generation.generator import FULL_CONTEXT, Generator
from stepwell.generation.sampling import Sampler
from stepwell.loading import load
from stepwell.options import Options

if TYPE_CHECKING:
    from stepwell.driver.compilation import Progress


def is_language_model(path: Path) -> bool:
    """Whether a source is a folder of transformers', or has the form of a name on the hub and is no file."""
    if path.exists():
        return (path / "config.json").is_file() and not (path / "saved_model.pb").exists()
    from stepwell.frontends.sources import SUFFIXES

    is_a_file_name = path.suffix.lower() in (*SUFFIXES, ".py", ".stepwell")
    return (
        len(path.parts) <= 2
        and not path.is_absolute()
        and not is_a_file_name
        and (len(path.parts) == 1 or not path.parent.exists())
    )


def compiled(source: str, target: str, context: int | None, options: Options, progress: "Progress") -> Generator:
    from stepwell.api import generator_of

    with redirect_stdout(sys.stderr):
        return generator_of(source, target, context, None, options, progress)


def chat(
    source: Annotated[
        str, Argument(help="A saved generator, or a language model's folder or name on the hub.", show_default=False)
    ],
    system: Annotated[str | None, Option(help="A system message, with which the conversation starts.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, Option(help="Sample, where the default is the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that have this share.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    context: p.Context = None,
    precision: p.Precision = "source",
    target: p.Target = "cpu",
    threads: p.Threads = None,
) -> None:
    """Talk to a language model. Each line is a message, and the end of the input ends the conversation."""
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    Sampler(**sampling)  # which refuses a bad value before the wait
    if is_language_model(Path(source)):
        with display.progress_bar() as progress:
            generator = compiled(source, target, context, Options(threads=threads, precision=precision), progress)
    elif (context, precision, target) != (None, "source", "cpu"):
        raise InputError(f"{source} is compiled already, so --context, --precision and --target cannot change it")
    elif not isinstance(generator := load(source, threads), Generator):
        raise InputError(f"{source} holds a program, and `chat` needs a generator")
    messages = [{"role": "system", "content": system}] if system else []
    generator.chat([*messages, {"role": "user", "content": ""}])  # which fails now if the model cannot chat
    while (line := _next_line()) is not None:
        if line.strip():
            messages.append({"role": "user", "content": line})
            messages.append({"role": "assistant", "content": _reply(generator, messages, max_new_tokens, sampling)})


def _next_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").removeprefix("\N{BYTE ORDER MARK}").removesuffix("\r")
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not text: {error}") from None


def _reply(generator: Generator, messages: list[dict[str, str]], most: int | None, sampling: dict[str, Any]) -> str:
    """Print a reply as it comes, and return it. In a terminal, Ctrl-C ends the reply and not the conversation."""
    reply, pieces = generator.chat(messages, most, **sampling), []
    try:
        with warnings.catch_warnings(action="ignore"):
            for piece in reply:
                pieces.append(piece)
                print(piece, end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    if reply.finish_reason == "context":
        print(FULL_CONTEXT.format(generator.context), file=sys.stderr)
    return "".join(pieces)
