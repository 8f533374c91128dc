"""Tell what kind of model a source is, and import it with that front end. No framework is imported just to ask."""

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from stepwell.errors import FileError, InputError, UnsupportedError
from stepwell.frontends.model import Model
from stepwell.frontends.tensorflow.folders import require_saved_model, saved_model_files
from stepwell.options import Options

# Each front end's module, which has an `import_model`, and the extra that it needs.
_PYTORCH = ("pytorch.export", "torch")
_ONNX = ("onnx.model", "onnx")
_JAX = ("jax.model", "jax")
_MLIR = ("mlir.source", "")
_TFLITE = ("mlir.tflite", "tensorflow")
_TENSORFLOW = ("tensorflow.model", "tensorflow")
_BY_SUFFIX = {
    ".pt2": _PYTORCH,
    ".onnx": _ONNX,
    ".mlir": _MLIR,
    ".mlirbc": _MLIR,
    ".tflite": _TFLITE,
    ".keras": _TENSORFLOW,
}
SUFFIXES = tuple(_BY_SUFFIX)


def import_model(source: Any, example_inputs: Any, options: Options) -> Model:
    source = Path(source) if isinstance(source, str) else source
    name, extra = _front_end(source, example_inputs)
    with needing_extra(extra):
        module = importlib.import_module(f"stepwell.frontends.{name}")
    model: Model = module.import_model(source, example_inputs, options)
    if options.transform is not None:
        from stepwell.frontends.mlir.script import with_script  # which loads MLIR

        model = with_script(model, Path(options.transform))
    if not isinstance(source, Path):
        return model
    return replace(model, sources=(*(saved_model_files(source) if source.is_dir() else [source]), *model.sources))


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """A context in which to import a front end, whose packages one of Stepwell's extras installs."""
    if extra in ("torch", "generation"):
        _require_temporary_folder()
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"this kind of model needs {error.name}, which is not installed: "
            f'run `pip install ".[{extra}]"` in a clone of Stepwell, for its `{extra}` extra'
        ) from None


def _require_temporary_folder() -> None:
    """Raise a `FileError` if there is no temporary folder for PyTorch's tracer.

    The tracer makes one as it is imported. If that fails, it can never be imported in this process.
    """
    if "torch._dynamo" not in sys.modules and "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        try:
            tempfile.TemporaryFile().close()
        except OSError as error:
            raise FileError(f"PyTorch needs a writable temporary folder, which TMPDIR can name: {error}") from None


def is_pytorch(source: Any, example_inputs: Any) -> bool:
    return _front_end(source, example_inputs) == _PYTORCH


def _front_end(source: Any, example_inputs: Any) -> tuple[str, str]:
    if isinstance(source, Path):
        if source.suffix.lower() not in _BY_SUFFIX:
            if source.is_dir():
                require_saved_model(source)
                return _TENSORFLOW
            if source.suffix.lower() == ".stepwell":
                raise InputError(f"{source} is compiled already: open it with `stepwell.load`")
            raise UnsupportedError(
                f"cannot compile {source}: the files supported are {', '.join(_BY_SUFFIX)}, and a SavedModel's folder"
            )
        return _BY_SUFFIX[source.suffix.lower()]
    if _is_a(source, "onnx", "ModelProto"):
        return _ONNX
    if "tensorflow" in sys.modules and _is_tensorflow(source, example_inputs):
        return _TENSORFLOW
    if "jax" in sys.modules and _is_jax(source, example_inputs):
        return _JAX
    if "torch" not in sys.modules:
        raise UnsupportedError(f"cannot compile a {type(source).__name__}: it is not a model of a supported framework")
    return _PYTORCH


def _is_tensorflow(source: Any, example_inputs: Any) -> bool:
    tf = sys.modules["tensorflow"]
    if isinstance(source, tf.__internal__.tracking.Trackable):  # its functions, modules and Keras models all are
        return True
    if _is_a(source, "torch.nn", "Module") or _is_a(source, "torch.export", "ExportedProgram"):
        return False
    leaves = tf.nest.flatten(list(example_inputs.values()) if isinstance(example_inputs, Mapping) else example_inputs)
    return any(isinstance(leaf, tf.Tensor | tf.Variable | tf.TypeSpec) for leaf in leaves)


def _is_jax(source: Any, example_inputs: Any) -> bool:
    jax = sys.modules["jax"]
    while isinstance(source, functools.partial):
        source = source.func
    if isinstance(source, jax.export.Exported | jax.stages.Wrapped):
        return True
    if _is_a(source, "torch.nn", "Module") or _is_a(source, "torch.export", "ExportedProgram"):
        return False
    leaves = jax.tree.leaves(list(example_inputs.values()) if isinstance(example_inputs, Mapping) else example_inputs)
    return any(isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) for leaf in leaves)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
