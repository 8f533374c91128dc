"""Small MLIR files and transform scripts, as users write them."""

import numpy as np

import stepwell

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def close(result, expected):
    assert np.shape(result) == np.shape(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def script(*lines):
    """A script of some lines, in which `!op` is the type of a handle and `%root` is the module."""
    body = "\n    ".join(lines).replace("!op", "!transform.any_op")
    return f"""module attributes {{transform.with_named_sequence}} {{
  transform.named_sequence @__transform_main(%root: !transform.any_op) {{
    {body}
    transform.yield
  }}
}}
"""


def match(name, result="%op"):
    return f'{result} = transform.structured.match ops{{["{name}"]}} in %root : (!op) -> !op'


def tile(sizes, source="%op", result="%tile", extra=""):
    count = sum(map(bool, sizes))
    loops = f"{result}_loops:{count}"
    types = f"(!op) -> (!op{', !op' * count})"
    return f"{result}, {loops} = transform.structured.tile_using_for {source} tile_sizes {sizes} {extra} : {types}"


def forall(sizes):
    return f"%piece, %forall = transform.structured.tile_using_forall %op tile_sizes {sizes} : (!op) -> (!op, !op)"


def compile_text(folder, text, transform=None, examples=None, **options):
    (folder / "m.mlir").write_text(text)
    if transform:
        options["transform"] = folder / "script.mlir"
        options["transform"].write_text(transform)
    return stepwell.compile(folder / "m.mlir", examples, **options)


def kernels_of(program, *inputs):
    return [kernel.launch.kernel.rpartition("_")[0] for kernel in program.profile(*inputs).kernels]


def matmul(m, n, k, kind="tensor"):
    a, b, c = (f"{kind}<{rows}x{columns}xf32>" for rows, columns in ((m, k), (k, n), (m, n)))
    operation = f"linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c})"
    if kind == "memref":
        return f"func.func @matmul(%a: {a}, %b: {b}, %c: {c}) {{\n  {operation}\n  return\n}}\n"
    return f"func.func @matmul(%a: {a}, %b: {b}, %c: {c}) -> {c} {{\n  %0 = {operation} -> {c}\n  return %0 : {c}\n}}\n"
