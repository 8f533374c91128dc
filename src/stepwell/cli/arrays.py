"""Inputs and results in NumPy's files, and inputs that are made up."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stepwell.errors import InputError
from stepwell.runtime.arrays import NUMPY, kind_of, numpy_dtype
from stepwell.runtime.examples import random_inputs, within_ranges
from stepwell.runtime.files import open_source, replacing
from stepwell.runtime.signature import Signature

Arrays = dict[int | str, Any]  # by position or by name


def name_and_path(text: str) -> tuple[str, Path]:
    """The parts of an argument `NAME=FILE`. The name is empty if the argument is only a file."""
    name, _, path = ("", "", text) if Path(text).exists() or "=" not in text else text.partition("=")
    return name, Path(path)


def read_inputs(given: Sequence[str]) -> Arrays:
    inputs: Arrays = {}
    for text in given:
        name, path = name_and_path(text)
        loaded = _load(path)
        if name and len(loaded) != 1:
            raise InputError(f"{path} holds {len(loaded)} arrays, so it cannot be the input {name!r}")
        for key, array in loaded.items():
            is_unnamed = re.fullmatch(r"(arr_\d+)?", key)  # as `np.savez` numbers them
            place = name or (sum(isinstance(other, int) for other in inputs) if is_unnamed else key)
            if place in inputs:
                raise InputError(f"input {place!r} is given twice")
            inputs[place] = array
    return inputs


def _load(path: Path) -> dict[str, Any]:
    with open_source(path) as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # a damaged file gets those of the zip, compression and header parsers
            reason = "it is another kind of file, or holds Python objects" if "pickle" in str(error) else error
            raise InputError(f"{path} cannot be read as a .npy or .npz file: {reason}") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{path} cannot be read as a .npz file: {name!r} in it is not an array")
    return arrays


def as_examples(arrays: Arrays, own: Any) -> Any:
    """Turn arrays from files into a model's example inputs.

    The model's `own` examples are kept if they are nested or hold constants, which files cannot express.
    """
    items = own.values() if hasattr(own, "keys") else own if isinstance(own, tuple | list) else [own]
    kinds = [kind_of(item) for item in items]
    if not arrays or (own is not None and None in kinds):
        return own
    if not all(isinstance(key, str) for key in arrays) and not all(isinstance(key, int) for key in arrays):
        raise InputError("give a model's example inputs all by name, or all by position")
    kind = next(filter(None, kinds), NUMPY)  # which tells whose a plain function is
    examples = {key: _typed(array, "bfloat16") for key, array in arrays.items()}
    for key, array in examples.items():
        if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
            raise InputError(f"input {key!r} is an array of {array.dtype}, and not of numbers or booleans")
        examples[key] = kind.finish(NUMPY.dense(array, str(key)))
    return tuple(examples.values()) if 0 in examples else examples


def flat_inputs(signature: Signature, arrays: Arrays) -> list[Any]:
    """Put arrays from files in the order of a program's inputs.

    A position counts tensors, and a tensor inside an argument goes by its name in the signature.
    """
    names = [spec.name for spec in signature.inputs]
    named = {}
    for key, array in arrays.items():
        name = names[key] if isinstance(key, int) and key < len(names) else key
        if name not in names or name in named:
            problem = f"input {name!r} is given twice" if name in named else f"there is no input {key!r}"
            raise InputError(f"{problem}; the inputs are {', '.join(names)}")
        named[name] = array
    if missing := [str(spec.name) for spec in signature.inputs if spec.name not in named]:
        raise InputError(f"input {missing[0]!r} is missing; the inputs are {', '.join(names)}")
    return [_typed(named[spec.name], spec.dtype) for spec in signature.inputs]


def _typed(array: Any, name: str) -> Any:
    """Restore a dtype that NumPy lacks, such as bfloat16, of which its files keep only the size."""
    dtype = numpy_dtype(name)
    is_bits = array.dtype == np.dtype((np.void, dtype.itemsize)) and dtype.isbuiltin != 1
    return array.view(dtype) if is_bits else array


def made_up(signature: Signature, given: Sequence[str]) -> list[Any]:
    """Make random inputs, for the open sizes that the arguments `NAME=N` give. Any other is 1."""
    sizes = {symbol.name: 1 for symbol in signature.symbols}
    chosen = {}
    for name, _, number in (text.rpartition("=") for text in given):
        if name not in sizes or not number.isdecimal():
            raise InputError(
                f"--size must be NAME=N, with one of the open sizes: {', '.join(sizes) or 'there are none'}"
            )
        chosen[name] = int(number)
    return random_inputs(signature, within_ranges(signature, sizes) | chosen)


def named_results(result: Any, signature: Signature) -> dict[str, Any]:
    """Name each array in the result of a program that has no `assemble`, by the fields that lead to it if any do."""

    def leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        if isinstance(value, dict | tuple | list):
            items = (
                value.items() if isinstance(value, dict) else zip(getattr(value, "_fields", range(len(value))), value)
            )
            for key, item in items:
                yield from leaves(item, (*path, key))
        elif value is not None:
            yield path, value

    results = list(leaves(result, ()))
    is_flat = len(results) == len(signature.outputs) and not any(
        isinstance(key, str) for path, _ in results for key in path
    )
    names = (
        [spec.name for spec in signature.outputs]
        if is_flat
        else [".".join(map(str, p)) or "output" for p, _ in results]
    )
    unique = [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names)]
    return {name: np.asarray(value) for name, (_, value) in zip(unique, results)}


def write_results(path: Path, results: dict[str, Any]) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz") or (suffix == ".npy" and len(results) != 1):
        raise InputError(
            f"there are {len(results)} results, so {path} must end in .npz{' or .npy' * (len(results) == 1)}"
        )
    with replacing(path) as file:
        if suffix == ".npy":
            np.save(file, *results.values())
            return
        with zipfile.ZipFile(file, "w") as archive:  # `np.savez` cannot take the name "file"
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
