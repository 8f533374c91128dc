"""Turn a conversation into tokens by a model's chat template, and tokens into text as they come."""

import datetime
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stepwell.errors import InputError
from stepwell.runtime.footprint import release_unused_memory

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


@dataclass(frozen=True)
class Text:
    definition: Any  # the bytes of the tokenizer's JSON
    template: str | None
    special_tokens: Mapping[str, str]  # by the names under which a template knows them, such as `bos_token`

    @functools.cached_property
    def tokenizer(self) -> Any:
        try:
            import tokenizers
        except ModuleNotFoundError:
            raise InputError("text needs the package `tokenizers`, which is in Stepwell's `chat` extra") from None
        tokenizer = tokenizers.Tokenizer.from_buffer(bytes(self.definition))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        release_unused_memory()
        return tokenizer

    @functools.cached_property
    def _compiled_template(self) -> jinja2.Template:
        """The template, in a sandbox that offers what transformers' does."""
        if not self.template:
            raise InputError("this model has no chat template: `generate` goes on from a list of tokens")
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Marks])
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        sandbox.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
        )
        return sandbox.from_string(self.template)

    def prompt(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """The tokens of a conversation, up to where the assistant's next message starts."""
        if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
            raise InputError(f"messages must be a list like [{{'role': 'user', 'content': 'Hello'}}], not {messages!r}")
        for number, message in enumerate(messages):
            if (
                not isinstance(message, Mapping)
                or "role" not in message
                or not {"content", "tool_calls"} & set(message)
            ):
                raise InputError(f"message {number} must be a mapping with a 'role' and a 'content', not {message!r}")
        if not isinstance(variables, Mapping):
            raise InputError(f"variables must be a mapping by name, not a {type(variables).__name__}")
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **self.special_tokens, **variables}
        try:
            text = self._compiled_template.render(given, messages=messages)
            text.encode()
        except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template does not take these messages: {error}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of some tokens, as soon as its characters are whole. A last one that never is, is left out."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        waiting: list[int] = []  # the tokens since the last piece
        for token in tokens:
            waiting.append(token)
            try:
                piece = stream.step(self.tokenizer, token)
            except Exception:  # a stray byte has spoilt the characters before it, which are out already
                stream, piece = DecodeStream(skip_special_tokens=True), self.tokenizer.decode(waiting)
                stream.step(self.tokenizer, token)
            if piece:
                waiting.clear()
                yield piece
        if rest := self.tokenizer.decode(waiting).rstrip(_UNFINISHED):
            yield rest


class _Marks(Extension):
    """Accepts the block by which a template marks the assistant's words for training, and renders what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
