"""Programs for the simulated NPU, against the CPU target."""

import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, file_check, kernels, run_script, strict
from onnx_graph import Graph
from torch import nn
from torch.export import Dim

import stepwell
from benchmarks import npu as benchmark
from stepwell.cli.reports import explain
from stepwell.targets.npu.runtime.chip import Chip

ON_NPU = "npu_contraction"


def half(*shape):
    return torch.randn(shape).half()


def matmul_file(folder, m, n, k, operand="f16", total="f32"):
    path = folder / "matmul.mlir"
    path.write_text(benchmark.matmul_text(m, n, k, operand, total))
    return path


def against_eager(model, *inputs, on_npu=1, target="npu", **options):
    program = stepwell.compile(model, inputs, target=target, **options)
    with torch.no_grad():
        assert_same(program(*inputs), model(*inputs))
    assert kernels(program).count(ON_NPU) == on_npu
    return program


def test_the_stages_of_a_layer():
    model, x = nn.Sequential(nn.Linear(300, 200), nn.GELU(), nn.Softmax(-1)).half(), half(150, 300)
    file_check(
        stepwell.lower(model, (x,), target="npu", to="npu"),
        """
        CHECK: "stepwell.launch"{{.*}}device = "npu"
        CHECK: "stepwell.launch"{{.*}}device = "cpu"
        CHECK: "npu.matmul"{{.*}} {tile_k = 256 : i64, tile_m = 128 : i64, tile_n = 128 : i64}
        CHECK-NOT: linalg
        CHECK: "npu.columnwise"{{.*}} {kind = "add"}
        CHECK-NEXT: "npu.activation"{{.*}} {kind = "gelu"}
        CHECK: linalg.generic
        """,
    )
    file_check(
        stepwell.lower(model, (x,), target="npu", to="npu-dma"),
        """
        CHECK: "npu.alloc"() : () -> memref<2x1x128x256xf16, 1>
        CHECK: "npu.alloc"() : () -> memref<{{.*}}xf16, 2>
        CHECK: scf.for
        CHECK-NEXT: "npu.wait"
        CHECK: "npu.memcpy"
        CHECK: "npu.matmul"{{.*}} -> ()
        CHECK: "npu.free"
        """,
    )
    against_eager(model, x)


ACTIVATIONS = {
    "relu": [F.relu, lambda x: x.clamp(min=0)],
    "gelu": [F.gelu, lambda x: (torch.erf(x / 2**0.5) + 1) * x * 0.5, lambda x: x / 2 * torch.erfc(-x * 0.5**0.5)],
    "gelu_tanh": [lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))],
    "silu": [F.silu, lambda x: torch.sigmoid(x) * x],
    None: [F.relu6, lambda x: x * torch.sigmoid(1.702 * x), lambda x: x * 0.5 * (1 + torch.erf(x))],
}


def test_an_activation_is_recognised_however_it_is_written():
    functions = [(kind, function) for kind, spellings in ACTIVATIONS.items() for function in spellings]

    def model(x, w):  # of a different size each, so that none shares another's kernel
        return [function(x[: 16 + n] @ w) for n, (_, function) in enumerate(functions)]

    x, w = half(30, 17) / 2, half(17, 19)
    text = str(stepwell.lower(model, (x, w), target="npu", to="npu"))
    found = [re.findall(r'"npu.activation".*kind = "(\w+)"', part) for part in text.split("func.func @npu_")[1:]]
    assert found == [[kind] if kind else [] for kind, _ in functions]
    against_eager(model, x, w, on_npu=len(functions))


@pytest.mark.parametrize(
    ("layer", "shape", "operation"),
    [
        (lambda: nn.Conv2d(37, 133, 3, stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (2, 37, 19, 23), "conv2d"),
        (lambda: nn.Conv2d(17, 16, 5, padding=7), (1, 17, 3, 131), "conv2d"),
        (lambda: nn.Conv1d(16, 17, 3, stride=2), (1, 16, 301), "conv2d"),
        (lambda: nn.Conv1d(16, 17, 31, padding=3), (1, 16, 50), "matmul"),
        (lambda: nn.Conv2d(32, 34, 3, groups=2), (1, 32, 7, 7), "matmul"),
        pytest.param(lambda: nn.Conv3d(3, 16, 3, padding=1), (1, 3, 4, 5, 6), "conv2d", marks=pytest.mark.slow),
        pytest.param(lambda: nn.ConvTranspose2d(16, 17, 3, stride=2), (1, 16, 5, 6), "conv2d", marks=pytest.mark.slow),
    ],
)
def test_convolutions(layer, shape, operation):
    model, x = nn.Sequential(layer(), nn.ReLU()).half(), half(*shape)
    assert f'"npu.{operation}"' in str(stepwell.lower(model, (x,), target="npu", to="npu"))
    against_eager(model, x)


def test_a_result_that_is_also_needed_before_its_activation():
    def model(x, w, bias):
        y = torch.baddbmm(bias, x, w.transpose(1, 2))
        return y.relu(), y

    against_eager(model, half(3, 17, 40), half(3, 18, 40), half(3, 1, 18))


def test_open_sizes():
    batch, side, depth = Dim("batch", min=0), Dim("side", min=3), Dim("depth", min=0)

    def model(image, filters, a, b):
        return F.conv2d(image, filters, stride=2, padding=1).relu(), a @ b

    def inputs(images, size, k):
        return half(images, 16, size, 9), half(17, 16, 3, 3), half(size, k), half(k, 130)

    shapes = ({0: batch, 2: side}, None, {0: side, 1: depth}, {0: depth})
    program = against_eager(model, *inputs(2, 9, 5), on_npu=2, dynamic_shapes=shapes)
    for sizes in ((1, 3, 1), (3, 131, 513), (0, 4, 0)):
        given = inputs(*sizes)
        assert_same(program(*given), model(*given))


def test_branches_and_torch_compile():
    def model(x, w):
        return torch.cond(x.sum() > 0, lambda: (x @ w).relu(), lambda: x @ w * 2)

    x, w = half(16, 16).abs(), half(16, 16)
    assert_same(against_eager(model, x, w, on_npu=2)(-x, w), model(-x, w))
    layer = nn.Linear(16, 16).half()
    with torch.no_grad():
        assert_same(strict(layer, target="npu")(x), layer(x))


@pytest.mark.parametrize(
    ("sizes", "dtype", "target", "count"),
    [
        ((15, 15, 15), torch.half, "npu", 0),
        ((16, 15, 16), torch.half, "npu", 0),
        ((15, 15, 15), torch.half, "npu:minimum=8", 1),
        ((16, 16, 16), torch.half, "npu", 1),
        ((64, 64, 64), torch.float, "npu", 0),
        ((17, 40, 33), torch.int8, "npu", 1),
    ],
)
def test_placement(sizes, dtype, target, count):
    a, b = ((30 * torch.randn(shape)).to(dtype) for shape in (sizes[:2], sizes[1:]))
    against_eager(torch.matmul, a, b, on_npu=count, target=target)


@torch.no_grad()
def test_the_simulator_runs_outside_pytorchs_parallel_regions(capfd):
    model, x = nn.Conv2d(96, 96, 3, padding=1).eval(), torch.randn(1, 96, 20, 20)
    program = stepwell.compile(model, (x,), target="npu", precision="int8", threads=2)
    assert (program(x) - model(x)).norm() < 2e-2 * model(x).norm()
    assert "OpenBLAS" not in capfd.readouterr().err


def test_explain_says_why_a_contraction_stays(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "def build():\n"
        "    sizes = ((15, torch.half), (16, torch.half), (32, torch.float))\n"
        "    return (lambda *xs: [x @ x for x in xs]), tuple(torch.ones(n, n, dtype=t) for n, t in sizes)\n"
    )
    explain(f"{tmp_path}/model.py:build", output=tmp_path / "page.html", target="npu")
    table = (tmp_path / "page.html").read_text().partition('id="stayed"')[2].partition("</table>")[0]
    assert table.count("<tr><td>") == 2
    assert "is 15, and below the NPU&#39;s minimum of 16" in table and "It multiplies f32 by f32" in table


def test_quantized_layers_give_the_cpus_integers():
    graph, random = Graph(), np.random.default_rng(0)

    def weights(*shape):
        return random.integers(-127, 128, shape, np.int8)

    x = graph.input("x", np.uint8, 1, 19, "height", 9)
    scales, zero = random.uniform(0.001, 0.002, 17).astype(np.float32), np.uint8(7)
    step, bias = np.float32(0.1), random.integers(-999, 999, 17, np.int32)
    filters = weights(17, 19, 3, 3), scales, np.zeros(17, np.int8)
    y = graph.QLinearConv(x, step, zero, *filters, step, np.uint8(120), bias, pads=[1, 1, 1, 1])
    real = graph.DequantizeLinear(y, step, np.uint8(120))
    real = graph.Conv(real, graph.DequantizeLinear(weights(17, 17, 3, 3), scales, axis=0), pads=[1, 0, 1, 0])
    z, _, moving_zero = graph.DynamicQuantizeLinear(real, results=3)
    sums = graph.ConvInteger(z, weights(16, 17, 2, 2).view(np.uint8), moving_zero, np.uint8(131), pads=[1, 1, 0, 0])
    npu, cpu, plain = (graph.compile(y, real, sums, **options) for options in ({"target": "npu"}, {}, {"opt_level": 0}))
    assert kernels(npu).count(ON_NPU) == 3
    image = random.integers(0, 256, (1, 19, 21, 9), np.uint8)
    for ours, expected in zip(npu(image), cpu(image)):
        np.testing.assert_array_equal(ours, expected, strict=True)
    for ours, expected in zip(npu(image), plain(image)):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-6 * np.abs(expected).max() * (ours.dtype == "f4"))


@pytest.mark.parametrize("types", [("f16", "f32"), ("i8", "i32")])
def test_transfers_overlap_the_products(types):
    on, off = (benchmark.matmul(1024, *types, target) for target in ("npu", "npu:double_buffering=false"))
    assert on.multiply_adds == off.multiply_adds == 1024**3
    assert on.busy() >= 0.85 and off.busy() < 0.7


def test_a_smaller_chip_has_other_tiles_and_the_same_results():
    def model(a, b, image, filters):
        return a @ b, F.conv2d(image, filters, padding=2)

    inputs = half(130, 600), half(600, 260), half(1, 70, 12, 13), half(130, 70, 5, 5)
    targets = ["npu", f"npu:l1_bytes={Chip().l1_bytes // 2}", "npu:l1_bytes=24KiB,l2_bytes=64KiB"]
    tiles = [re.findall("tile.*}", str(stepwell.lower(model, inputs, target=t, to="npu"))) for t in targets]
    assert [len(set(sizes)) for sizes in zip(*tiles)] == [3, 2]
    first, *others = (stepwell.compile(model, inputs, target=target)(*inputs) for target in targets)
    assert_same(first, model(*inputs))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


def test_a_saved_program_keeps_its_chip_and_needs_no_mlir(tmp_path):
    stepwell.compile(matmul_file(tmp_path, 33, 17, 40), target="npu:megahertz=500").save(tmp_path / "a.stepwell")
    script = f"""
        import sys, numpy as np, stepwell
        program, a, b = stepwell.load("{tmp_path}/a.stepwell"), np.ones((33, 40), "f2"), np.ones((40, 17), "f2")
        assert (program(a, b) == 40).all() and "torch_mlir" not in sys.modules
        profile = program.profile(a, b)
        assert profile.simulation.chip.megahertz == 500
        profile.save_timeline("{tmp_path}/timeline.json")
        print(profile)
    """
    printed = run_script(script, tmp_path)
    assert all("simulated" in line.lower() for line in printed.splitlines()[1:])
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert events[0]["args"] == {"name": "NPU (simulated)"}
    assert {"DRAM to L2", "L2 to L1", "matmul 33x17x40", "L1 to DRAM"} <= {e["name"] for e in events if e["ph"] == "X"}


@pytest.mark.parametrize("stage", ["kernels", "npu", "npu-dma"])
def test_a_dump_names_the_target_that_it_needs(tmp_path, stage):
    text = str(stepwell.lower(matmul_file(tmp_path, 16, 16, 16), target="npu", to=stage))
    (tmp_path / "dump.mlir").write_text(text)
    with pytest.raises(stepwell.StepwellError, match="target 'npu'"):
        stepwell.compile(tmp_path / "dump.mlir")


def run_edited(folder, stage, edit, target="npu"):
    text = str(stepwell.lower(matmul_file(folder, 256, 256, 512), target=target, to=stage))
    (folder / "edited.mlir").write_text(edit(text))
    return stepwell.compile(folder / "edited.mlir", target=target)(np.ones((256, 512), "f2"), np.ones((512, 256), "f2"))


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (0, r"`npu.(matmul|memcpy)`, \w+ .* before the `npu.wait` for command \d+, `npu.memcpy` with tag 1"),
        (1, r"command \d+ of npu_contraction_0, `npu.memcpy`, reads .* in L2 .* before the `npu.wait`"),
        (2, r"`npu.convert`, writes .* in L1 .* before the `npu.wait` for .* to float32\[1, 128, 128\] in DRAM"),
        (3, r"`npu.free`, writes .* before the `npu.wait`"),
    ],
)
def test_every_wait_is_needed(tmp_path, number, message):
    def edit(text):
        waits = list(re.finditer(r'"npu.wait".*\n', text))
        assert len(waits) == 4
        return text[: waits[number].start()] + text[waits[number].end() :]

    with pytest.raises(stepwell.StepwellError, match=message):
        run_edited(tmp_path, "npu-dma", edit)


def test_overflows(tmp_path):
    assert (run_edited(tmp_path, "npu", lambda text: text.replace("tile_k = 256", "tile_k = 100")) == 512).all()
    with pytest.raises(stepwell.StepwellError, match=r"`npu.alloc`, overflows L1: it needs \d+ bytes"):
        run_edited(tmp_path, "npu", lambda text: text.replace("tile_k = 256", "tile_k = 512"))
    with pytest.raises(stepwell.StepwellError, match=r"`npu.clear`, overflows its buffer"):
        run_edited(tmp_path, "npu-dma", lambda text: text.replace("<1x1x128x128x", "<1x1x128x64x"))
    with pytest.raises(stepwell.StepwellError, match=r"`npu.map`, overflows DRAM"):
        run_edited(tmp_path, "npu", str, "npu:dram_bytes=600KiB")


def test_a_description_from_a_file_as_users_save_it(tmp_path):
    (tmp_path / "CHIP.TOML").write_bytes(b'\xef\xbb\xbfL1_bytes = "224 kib"\r\ndouble_buffering = false\r\n')
    assert Chip.parse(str(tmp_path / "CHIP.TOML")) == Chip(l1_bytes=224 << 10, double_buffering=False)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("l3_bytes=1", "has no setting 'l3_bytes'"),
        ("l1_bytes=0", "`l1_bytes` must be a whole number of at least 1"),
        ("l1_bytes=1.5", "`l1_bytes` must be a whole number"),
        ("double_buffering=2", "must be true or false"),
        ("absent.toml", "cannot read the NPU's description 'absent.toml'"),
    ],
)
def test_a_bad_description(variant, message):
    with pytest.raises(stepwell.InputError, match=message):
        stepwell.compile(torch.neg, (torch.ones(1),), target=f"npu:{variant}")


@pytest.mark.models
@pytest.mark.parametrize("name", benchmark.MODELS)
def test_models(name, tmp_path):
    assert benchmark.model(name, tmp_path)["share"] >= 0.9
