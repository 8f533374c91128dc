"""Convert StableHLO to linalg, with StableHLO's exact semantics. Nothing here imports a framework.

Each module holds one family of operations, and registers them when it is imported.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
