"""The simulated NPU's figures: `python -m benchmarks.npu`. Nothing here is a measurement of hardware."""

import math
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import stepwell
from benchmarks import models
from benchmarks.quantize import quantize

MODELS = ("resnet18-f16", "minilm-f16", "resnet18-int8-qdq", "resnet18-int8-operators")
F16_TOLERANCE = 1e-2  # of the largest output: ten of its roundings, over all the layers


def matmul_text(m, n, k, operand, total):
    a, b, c = f"tensor<{m}x{k}x{operand}>", f"tensor<{k}x{n}x{operand}>", f"tensor<{m}x{n}x{total}>"
    return f"""func.func @main(%a: {a}, %b: {b}) -> {c} {{
      %c = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : ({a}, {b}) -> {c}
      return %c : {c}
    }}"""


def matmul(size, operand, total, target):
    """The simulation of a square product, once its result is checked."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "matmul.mlir")).write_text(matmul_text(size, size, size, operand, total))
        program = stepwell.compile(path, target=target)
    a, b = np.random.default_rng(0).integers(-8, 8, (2, size, size)).astype({"f16": "f2", "i8": "i1"}[operand])
    np.testing.assert_array_equal(program(a, b), a.astype("f4") @ b.astype("f4"))
    return program.simulate(a, b)


def model(name, folder):
    """Compare with the CPU target, for int8 exactly and at `opt_level=0`, and count each device's multiply-adds."""
    architecture, precision, *form = name.split("-")
    network, inputs = models.load(architecture)
    if form:
        torch.onnx.export(network, inputs, folder / "f32.onnx", verbose=False)
        source = folder / "int8.onnx"
        quantize(folder / "f32.onnx", source, inputs, {"qdq": "QDQ", "operators": "QOperator"}[form[0]])
    else:
        source, inputs = network.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
    npu = stepwell.compile(source, inputs, target="npu")
    # The CPU's tuned path combines a layer's scales ahead of time, which may round a code the other way.
    cpu = stepwell.compile(source, inputs, opt_level=0 if form else 2)
    ours, expected = npu(*inputs).float(), cpu(*inputs).float()
    error = float((ours - expected).abs().max() / expected.abs().max())
    assert error <= (F16_TOLERANCE if precision == "f16" else 0), f"{name} differs from the CPU by {error:.1e}"
    simulation, launches = npu.simulate(*inputs), npu.parts().artifact.main.launches
    stayed = sum(
        math.prod(map(int, launch.loops.split("x"))) for launch in launches if launch.kernel.startswith("contraction")
    )
    share = simulation.multiply_adds / (simulation.multiply_adds + stayed)
    return {"error": error, "share": share, "cycles": simulation.cycles, "busy": simulation.busy()}


def main():
    warnings.simplefilter("ignore")
    print("| Simulated: 1024x1024x1024 | Cycles | Matrix unit busy | Without double buffering | Busy |")
    print("|---|---:|---:|---:|---:|")
    for types in (("f16", "f32"), ("i8", "i32")):
        runs = [matmul(1024, *types, target) for target in ("npu", "npu:double_buffering=false")]
        print(f"| {types[0]} |", *(f"{run.cycles:,} | {run.busy():.1%} |" for run in runs))
    print("\n| Model | Difference from `cpu` | Multiply-adds on the NPU | Simulated cycles | Simulated busy |")
    print("|---|---:|---:|---:|---:|")
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            row = model(name, Path(folder))
        print(f"| {name} | {row['error']:.0e} | {row['share']:.2%} | {row['cycles']:,} | {row['busy']:.0%} |")


if __name__ == "__main__":
    main()
