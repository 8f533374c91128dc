import collections
import re

import numpy as np
import pytest
import torch
from helpers import Function, assert_same, check, file_check, run_script
from torch import nn

import stepwell
from stepwell import CompileError, InputError, UnsupportedError

AUTO = torch.export.Dim.AUTO
Pair = collections.namedtuple("Pair", "low high")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 3)

    def forward(self, x, shift=None, factor=2):
        return self.linear(x) * factor + shift


@pytest.fixture(scope="module")
def scaled():
    model, x, shift = Scaled().requires_grad_(False), torch.randn(4, 5), torch.randn(3)
    return stepwell.compile(model, {"factor": 3, "shift": shift, "x": x}), model, x, shift


def test_positions_follow_forward(scaled):
    program, model, x, shift = scaled
    assert list(program.signature) == ["x", "shift", "factor"]
    for result in (program(x, shift), program(x, shift, 3), program(shift=shift, x=x)):
        assert_same(result, model(x, shift, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, x, s: p(x), "'shift' is missing"),
        (lambda p, x, s: p(x, s, 3, 4), "expected 3 inputs"),
        (lambda p, x, s: p(x, s, y=x), "unknown input 'y'"),
        (lambda p, x, s: p(x, s, x=x), "'x' is given twice"),
        (lambda p, x, s: p(x[:3], s), r"'x' must have shape \(4, 5\), not \(3, 5\)"),
        (lambda p, x, s: p(x, s[None]), "'shift' must have shape"),
        (lambda p, x, s: p(x.double(), s), "'x' must have dtype float32, not float64"),
        (lambda p, x, s: p(x.tolist(), s), "'x' must be a NumPy, PyTorch, JAX or TensorFlow array"),
        (lambda p, x, s: p(x.to("meta"), s), "'x' must be a dense tensor on the CPU"),
        (lambda p, x, s: p(x.to_sparse(), s), "'x' must be a dense tensor on the CPU, not a torch.sparse_coo one"),
        (lambda p, x, s: p(x, s, 2), "'factor' was compiled in as 3"),
    ],
)
def test_bad_input_is_named(scaled, call, message):
    program, _, x, shift = scaled
    with pytest.raises(InputError, match=message):
        call(program, x, shift)


def test_arrays_of_any_kind_and_strides(scaled):
    program, model, x, shift = scaled
    expected = model(x, shift, 3)
    unaligned = np.frombuffer(b"\0" + x.numpy().tobytes(), np.float32, offset=1).reshape(4, 5)
    for array in (x.numpy(), np.asfortranarray(x.numpy()), unaligned, x.numpy().astype(">f4"), x.flip(0).numpy()[::-1]):
        result = program(array, shift.numpy())
        assert type(result) is np.ndarray
        assert_same(torch.from_numpy(result), expected)
    assert_same(program(x.T.contiguous().T.requires_grad_(), shift), expected)


def test_built_in_function():
    x = torch.randn(5)
    assert_same(stepwell.compile(torch.tanh, (x,))(x), x.tanh())


def test_results_belong_to_the_caller():
    x = torch.randn(3)
    program = stepwell.compile(lambda x: (x, y := x + 1, y), (x,))
    first, later = program(x), program(x * 2)
    assert len({t.data_ptr() for t in (x, *first, *later)}) == 7
    assert_same(first, (x, x + 1, x + 1))


def test_structure_is_kept():
    def function(batch, pair):
        return {"sum": batch["a"] + batch["b"][1], "rest": [Pair(pair[0].min(), None), 7]}

    inputs = {"a": torch.randn(3), "b": [2.0, torch.randn(3)]}, (torch.randn(2),)
    program = check(function, *inputs, levels=[2])
    with pytest.raises(InputError, match="'batch' must hold exactly"):
        program({"a": torch.randn(3)}, inputs[1])


def test_weights_are_a_snapshot():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), torch.randn(2, 3)
    program, expected = stepwell.compile(model, (x,)), model(x).detach()
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(program(x), expected)


def test_mutation_updates_the_input_and_the_programs_own_state():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3), persistent=False)

        def forward(self, x):
            x.mul_(2)
            return self.total.add_(x) + 0

    model, x = Counter(), torch.ones(3)
    program = stepwell.compile(model, (x,))
    assert [program(x)[0].item() for _ in range(3)] == [2, 6, 14]
    assert x.tolist() == [8] * 3
    assert not model.total.any()


def test_one_compilation_serves_any_number_of_rows():
    model = nn.Sequential(nn.Linear(37, 53), nn.Softmax(-1)).requires_grad_(False)
    for level in (0, 2):
        program = stepwell.compile(
            model, (torch.randn(1, 37),), dynamic_shapes=({0: torch.export.Dim("rows")},), opt_level=level
        )
        for rows in (0, 1, 2, 5, 6, 7, 97, 1031):
            x = torch.randn(rows, 37)
            assert_same(program(x), model(x))


def test_open_sizes_are_checked():
    n = torch.export.Dim("n", max=9)
    program = stepwell.compile(
        lambda x, y: x[:2] + y.sum(),
        (torch.randn(4), torch.randn(8)),
        dynamic_shapes=({0: torch.export.Dim.AUTO}, None),
    )
    with pytest.raises(InputError, match=r"'x' has shape \(1,\).*aten.slice.Tensor at .*test_api.py"):
        program(torch.randn(1), torch.randn(8))
    program = stepwell.compile(
        lambda x, y: x.repeat(2) + y, (torch.randn(4), torch.randn(8)), dynamic_shapes=({0: n}, {0: 2 * n})
    )
    with pytest.raises(InputError, match=r"'y' must have shape .* \(6,\) in this call, not \(8,\)"):
        program(torch.randn(3), torch.randn(8))
    with pytest.raises(InputError, match="from 0 to 9"):
        program(torch.randn(10), torch.randn(20))


def padded_to_four(x):
    return (torch.nn.functional.pad(x, (0, 4 - x.shape[0] % 4)) if x.shape[0] % 4 else x).reshape(-1, 4).sum(1)


@pytest.mark.parametrize("kind", ["module", "exported", "saved"])
def test_what_tracing_assumed_is_checked(kind, tmp_path):
    take = stepwell.compile if kind == "module" else torch.export.export
    source = take(Function(padded_to_four), (torch.randn(12),), dynamic_shapes=({0: AUTO},))
    if kind == "saved":
        torch.export.save(source, source := tmp_path / "model.pt2")
    program, x = source if kind == "module" else stepwell.compile(source), torch.randn(22)
    assert_same(program(x[:20]), padded_to_four(x[:20]))
    with pytest.raises(InputError, match=r"'x' has shape \(22,\): the model was traced for"):
        program(x)


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x.squeeze() * 2, 1),
        (lambda x: x.amax(-1), 0),
        (lambda x: x.argmax(-1), 0),
        (lambda x: torch.nn.functional.interpolate(x, size=5, mode="linear", align_corners=True), 0),
        (lambda x: torch.nn.functional.pad(x, (1, 1), mode="reflect"), 0),
    ],
)
def test_sizes_that_tracing_never_considered_are_refused(function, size):
    program = check(function, torch.randn(2, 3, 6), levels=[2], dynamic_shapes=({2: AUTO},))
    with pytest.raises(InputError, match="'x' has shape"):
        program(torch.randn(2, 3, size))


def test_updated_input_must_not_overlap_another():
    program, x = stepwell.compile(lambda a, b: a.add_(1) + b, (torch.zeros(3), torch.zeros(3))), torch.zeros(6)
    assert program(x[:3], x[3:]).tolist() == [1, 1, 1]
    with pytest.raises(InputError, match="'a' is updated in place, so it must not share memory with input 'b'"):
        program(x[:3], x[2:5].numpy())


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.Dropout(), nn.LSTM(3, 3, 2, dropout=0.5)])
def test_training_mode_is_refused(layer):
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    with pytest.raises(CompileError, match=r"call eval\(\)"):
        stepwell.compile(layer, (torch.randn(4, 3),))
    assert_same(dict(layer.state_dict()), before)


def test_unsupported_operator_names_itself_and_its_line():
    class Model(nn.Module):
        def forward(self, x):
            return torch.linalg.matrix_exp(x)

    line = Model.forward.__code__.co_firstlineno + 1
    with pytest.raises(UnsupportedError, match=rf"linalg_matrix_exp at .*test_api.py:{line}"):
        stepwell.compile(Model(), (torch.randn(3, 3),))
    with pytest.raises(UnsupportedError, match="uint32"):
        stepwell.compile(lambda x: x.clone(), (torch.ones(3, dtype=torch.uint32),))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"speed": 11}, InputError, "unknown option 'speed'"),
        ({"freeze": True}, InputError, "unknown option 'freeze'"),
        ({"threads": 0}, InputError, "'threads' must be a positive integer"),
        ({"opt_level": 4}, InputError, "'opt_level' must be 0, 1, 2 or 3"),
        ({"target": "tpu"}, InputError, "unknown target 'tpu'"),
        ({"target": "cpu:vax"}, InputError, "unknown target 'cpu:vax'"),
        ({"example_inputs": None}, InputError, "example_inputs are needed"),
        ({"example_inputs": ()}, InputError, "do not fit the model's parameters"),
        ({"example_inputs": (torch.randn(2, 4),)}, CompileError, "cannot export"),
        ({"example_inputs": (object(),)}, UnsupportedError, "holds a object"),
        ({"example_inputs": (np.array(["text"]),)}, UnsupportedError, "only numbers and booleans"),
        ({"dynamic_shapes": {"y": None}}, InputError, "'dynamic_shapes' does not fit"),
        ({"source": 7}, UnsupportedError, "cannot compile a int"),
        ({"source": "missing.pt2"}, InputError, "cannot read missing.pt2"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        stepwell.compile(**{"source": nn.Linear(3, 3), "example_inputs": (torch.randn(2, 3),)} | arguments)


def test_saved_export(tmp_path):
    model, x = nn.Linear(3, 4).requires_grad_(False), torch.randn(5, 3)
    torch.export.save(
        torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)), tmp_path / "m.pt2"
    )
    path = (tmp_path / "m.pt2").rename(tmp_path / "Mon modèle.PT2")
    program = stepwell.compile(str(path))
    for rows in (0, 1, 3):
        assert_same(program(input=x[:rows]), model(x[:rows]))
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match="cannot read"):
        stepwell.compile(path)


def test_user_decomposition():
    @torch.library.custom_op("stepwell_tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    check(lambda x: triple(x) + 1, torch.randn(4), levels=[2], decompositions={triple: lambda x: x + x + x})


STAGES = {
    "input": "CHECK: torch.aten.addmm",
    "linalg": "CHECK-NOT: torch.\nCHECK: linalg.generic\nCHECK-NOT: torch.aten",
    "kernels": "CHECK: func.func @main\nCHECK: stepwell.launch\nCHECK: @prepare\nCHECK: func.func @contraction",
    "vector": "CHECK-NOT: linalg.\nCHECK: scf.for\nCHECK: vector.transfer_read {{.*}} tensor<",
    "buffers": "CHECK-NOT: tensor<\nCHECK: vector.transfer_read {{.*}} memref<\nCHECK-NOT: memref.alloc",
    "llvm-dialect": "CHECK: llvm.func @main",
    "llvm-ir": "CHECK: define void @main",
    "asm": "CHECK: {{vfmadd|fmla|mulps}}",
}


def test_every_stage_can_be_read_and_dumped(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight, self.bias).relu()

    exported = torch.export.export(Model(40, 50), (torch.randn(30, 40),))
    for stage, checks in STAGES.items():
        text = str(stepwell.lower(exported, to=stage))
        file_check(text, checks)
        assert stage in ("llvm-ir", "asm") or re.search(
            rf'test_api.py":{Model.forward.__code__.co_firstlineno + 1}:', text
        )
    stepwell.compile(exported, dump_dir=tmp_path)
    names = sorted(["3-tiles", *(f"{n}-{stage}" for n, stage in enumerate(STAGES))])
    assert [path.stem for path in sorted(tmp_path.glob("?-*"))] == names
    with pytest.raises(InputError, match="the stages of cpu are input, linalg, kernels"):
        stepwell.lower(exported, to="gpu")


def test_import_loads_no_framework_and_no_mlir(tmp_path):
    assert (
        run_script("import sys, stepwell; print({'torch', 'torch_mlir', 'jax', 'onnx'} & set(sys.modules))", tmp_path)
        == "set()\n"
    )
