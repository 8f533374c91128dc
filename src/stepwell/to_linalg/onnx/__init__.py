"""Convert ONNX's operators to linalg, with ONNX's exact semantics. Nothing here imports the `onnx` package.

Each module holds one family of operators, and registers them when it is imported.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
