"""A compiled language model, which generates tokens and chats."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from collections.abc import Generator as Coroutine
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import numpy.typing as npt

from stepwell.errors import InputError, RunError
from stepwell.generation.lending import Claim, Lender
from stepwell.generation.limits import Limits
from stepwell.generation.sampling import Sampler
from stepwell.generation.steps import ModelCache
from stepwell.generation.text import Text
from stepwell.options import require_number
from stepwell.runtime import container
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.program import Program
from stepwell.runtime.saved import GENERATOR, Saved

Item = TypeVar("Item")
FULL_CONTEXT = "The reply ends here, since it has filled the context of {} tokens."


class Reply(Generic[Item]):
    """An iterator of tokens or of text, which computes each item when it is asked for. It need not be read to its end.

    At its end, `finish_reason` is "stop", "length" for `max_new_tokens`, or "context". Until then it is None.
    """

    def __init__(self, items: Coroutine[Item, None, str]) -> None:
        self.finish_reason: str | None = None
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        try:
            return next(self._items)
        except StopIteration as end:
            self.finish_reason = self.finish_reason or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Give up the rest of the reply, as dropping it does."""
        self._items.close()


class Generator:
    """A compiled language model. Replies in several threads run side by side, on one copy of the weights."""

    def __init__(self, program: Program, limits: Limits, stop: Sequence[int], text: Text | None) -> None:
        self.context, self.stop = limits.context, tuple(stop)
        self._program, self._limits, self._text = program, limits, text
        self._caches = Lender(functools.partial(ModelCache, program, limits))

    @property
    def threads(self) -> int:
        """How many threads a step uses. It can be set as a `Program`'s can."""
        return self._program.threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._program.threads = count

    @property
    def tokenizer(self) -> Any:
        """The model's `tokenizers.Tokenizer`."""
        return self._required_text().tokenizer

    def __repr__(self) -> str:
        return f"<stepwell.Generator for {self.context} positions and {self._limits.vocabulary} tokens>"

    def generate(
        self,
        ids: Iterable[int],
        max_new_tokens: int | None = None,
        *,
        stop: Iterable[int] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Reply[int]:
        """The tokens that follow some, up to and with the first that is in `stop`, which is by default the model's."""
        require_number("max_new_tokens", max_new_tokens, Integral, lambda count: count >= 0, "an integer from 0")
        endings = self.stop if stop is None else self._tokens("stop", stop)
        sampler, most = Sampler(temperature, top_k, top_p, seed), math.inf if max_new_tokens is None else max_new_tokens
        return Reply(self._continuation(self._prompt(ids), most, frozenset(endings), sampler))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_new_tokens: int | None = None,
        *,
        stop: Iterable[int] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Reply[str]:
        """The assistant's next message, in pieces of text. `variables` are for the template."""
        text, endings = self._required_text(), self.stop if stop is None else self._tokens("stop", stop)
        prompt = text.prompt(messages, {} if variables is None else variables)
        tokens = self.generate(
            prompt, max_new_tokens, stop=endings, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        )

        def pieces() -> Coroutine[str, None, str]:
            yield from text.pieces(itertools.filterfalse(endings.__contains__, tokens))
            return str(tokens.finish_reason)

        return Reply(pieces())

    def logits(self, ids: Iterable[int]) -> npt.NDArray[np.float32]:
        """The logits after each of some tokens, read from an empty cache."""
        tokens, claim = self._prompt(ids), Claim()
        try:
            return self._caches.take(claim, ()).read_all(tokens)
        finally:
            self._caches.put_back(claim, is_done=True)

    def _continuation(
        self, tokens: list[int], most: float, stop: frozenset[int], sampler: Sampler
    ) -> Coroutine[int, None, str]:
        claim, caches, end = Claim(), self._caches, len(tokens) + most
        while len(tokens) < min(end, self.context):
            is_last = True
            try:
                cache = caches.take(claim, tokens)
                token = cache.read(tokens[len(cache.tokens) :])
                if token == self._limits.vocabulary:
                    raise RunError(f"the model's logits after {len(tokens)} tokens hold a NaN")
                tokens.append(token if sampler.is_greedy else sampler.draw(cache.logits))
                is_last = tokens[-1] in stop or len(tokens) == end
            finally:
                caches.put_back(claim, is_done=is_last)
            yield tokens[-1]
            if tokens[-1] in stop:
                return "stop"
        if len(tokens) == end:
            return "length"
        warnings.warn(FULL_CONTEXT.format(self.context), stacklevel=3)
        return "context"

    def _prompt(self, ids: Iterable[int]) -> list[int]:
        tokens = self._tokens("the prompt", ids)
        if not tokens:
            raise InputError("the prompt is empty, and needs at least one token")
        if len(tokens) > self.context:
            raise InputError(f"the prompt has {len(tokens)} tokens, which is past the context of {self.context}")
        return tokens

    def _tokens(self, name: str, ids: Any) -> list[int]:
        """Check that some ids are the model's, and return them as a new list."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
            raise InputError(f"{name} must be a list of token ids, not a {type(ids).__name__}")
        tokens, count = list(ids), self._limits.vocabulary
        for token in tokens:
            if type(token) is not int and not isinstance(token, np.integer):
                raise InputError(f"{name} must be a flat list of token ids, and it holds a {type(token).__name__}")
            if not 0 <= token < count:
                raise InputError(f"the id {token} in {name} is out of range: the model's are from 0 to {count - 1}")
        return list(map(int, tokens))

    def _required_text(self) -> Text:
        if not self._text:
            raise InputError("this generator has no tokenizer: give `compile_generator` one as `tokenizer`")
        return self._text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `stepwell.load` opens, with the tokenizer and the chat template in it."""
        container.write(Path(path), *self._pack())

    def __reduce__(self) -> tuple[Callable[..., "Generator"], tuple[Any, ...]]:
        return _unpickle, (b"".join(container.chunks(*self._pack())), self._program._chosen_threads)

    def _pack(self) -> tuple[dict[str, Any], list[container.Block]]:
        contents, blocks = self._program.parts().pack()
        text = self._text and {"template": self._text.template, "special_tokens": self._text.special_tokens}
        own = {"limits": asdict(self._limits), "stop": self.stop, "text": text}
        return contents | {"kind": GENERATOR, "generator": own}, [*blocks, self._text.definition if self._text else b""]


def unpack_generator(step: Program, contents: dict[str, Any], blocks: list[Bytes]) -> Generator:
    """A saved generator, given the program that `Saved.of_step` finds in the same contents."""
    own = contents["generator"]
    text = own["text"] and Text(blocks[-1], **own["text"])
    return Generator(step, Limits(**own["limits"]), own["stop"], text)


def _unpickle(data: bytes, threads: int | None) -> Generator:
    contents, blocks = container.parse(container.aligned(data), "the pickled generator")
    return unpack_generator(Program(Saved.of_step(contents, blocks), threads), contents, blocks)
