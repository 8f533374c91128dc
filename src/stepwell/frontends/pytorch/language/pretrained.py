"""Read a language model, its tokenizer and its stop tokens with transformers."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import logging

from stepwell.errors import InputError, UnsupportedError


def load_model(source: Any) -> Any:
    """A causal language model, from itself, its folder or its name on the hub. Its weights keep their stored types."""
    if isinstance(source, str | os.PathLike):
        try:
            with _without_progress_bars():
                source, report = transformers.AutoModelForCausalLM.from_pretrained(
                    os.fspath(source), trust_remote_code=False, output_loading_info=True
                )
        except Exception as error:
            missing = "" if os.path.exists(source) else ", and no such file or folder exists"
            raise InputError(f"cannot load {os.fspath(source)} as a causal language model{missing}: {error}") from error
        if absent := sorted(report["missing_keys"]):
            raise InputError(f"{source.name_or_path} lacks {len(absent)} of its model's weights, such as {absent[0]}")
    model = getattr(source, "_orig_mod", source)
    if (
        not isinstance(model, transformers.PreTrainedModel)
        or not model.can_generate()
        or model.config.is_encoder_decoder
    ):
        raise UnsupportedError(
            f"a generator is made of a causal language model of transformers, or its name or folder, "
            f"not of a {type(model).__name__}"
        )
    return model


def load_tokenizer(source: Any) -> Any:
    """A tokenizer of transformers, from itself, its folder or its name on the hub."""
    if isinstance(source, str | os.PathLike):
        try:
            source = transformers.AutoTokenizer.from_pretrained(os.fspath(source), trust_remote_code=False)
        except Exception as error:
            raise InputError(f"cannot load the tokenizer of {os.fspath(source)}: {error}") from error
    if not hasattr(source, "backend_tokenizer"):
        kind = f"{type(source).__module__}.{type(source).__name__}"
        raise InputError(f"a generator needs one of transformers' fast tokenizers, and not a {kind}")
    return source


def tokenizer_beside(model: Any) -> Any:
    """The tokenizer among a model's files, or None. Only a chat needs it, so one that fails is just a warning."""
    try:
        return load_tokenizer(model.name_or_path) if _has_tokenizer(model.name_or_path) else None
    except InputError as error:
        warnings.warn(f"This generator will not chat: {error}", stacklevel=1)
        return None


def _has_tokenizer(name: str) -> bool:
    files = ("tokenizer_config.json", "tokenizer.json", "vocab.json")
    if not name or Path(name).is_dir():
        return bool(name) and any((Path(name) / file).exists() for file in files)
    lenient = dict.fromkeys(("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"), False)
    try:
        return any(transformers.utils.cached_file(name, file, **lenient) for file in files)
    except (OSError, ValueError):  # it is no longer a folder, and was never a name on the hub
        return False


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    stated = [getattr(source, "eos_token_id", None) for source in (model.generation_config, tokenizer)]
    return list(
        dict.fromkeys(
            token
            for each in stated
            if each is not None
            for token in (each if isinstance(each, list | tuple) else [each])
        )
    )


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
