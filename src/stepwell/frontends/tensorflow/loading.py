"""Load a SavedModel folder or a `.keras` file."""

import zipfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepwell.errors import InputError
from stepwell.runtime.files import open_source


def load(path: Path) -> Any:
    return _saved_model(path) if path.is_dir() else _keras_model(path)


def _saved_model(folder: Path) -> Any:
    try:
        return tf.saved_model.load(str(folder))
    except Exception as error:
        raise InputError(f"{folder} is not a valid SavedModel: {error}") from error


def _keras_model(path: Path) -> Any:
    with open_source(path) as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is not a Keras model: it is not a whole zip archive")
        # From the open file, since Keras knows a path only by a lower-case extension.
        from keras.src.saving.saving_lib import load_model

        file.seek(0)
        try:
            model = load_model(file, compile=False, safe_mode=True)
        except Exception as error:
            raise InputError(f"Keras cannot load {path}: {error}") from error
    if not isinstance(model, tf.__internal__.tracking.Trackable):
        raise InputError(f"cannot load {path} with this backend of Keras: set KERAS_BACKEND=tensorflow")
    return model
