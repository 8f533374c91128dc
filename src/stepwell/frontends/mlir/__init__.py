"""MLIR files. The caller only reads their bytes: a worker parses them, where a crash does no harm."""
