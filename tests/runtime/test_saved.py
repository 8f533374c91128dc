"""Saving, loading and pickling."""

import collections
import copy
import dataclasses
import json
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, run_script
from torch import nn

import stepwell
from stepwell import InputError, StepwellError
from stepwell.runtime import container
from stepwell.runtime.cpu import linker
from stepwell.runtime.saved import Saved

FORMATS = Path(__file__).with_name("formats")
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Summary:
    mean: torch.Tensor
    rows: int


torch.export.register_dataclass(Summary, serialized_type_name="test_saved.Summary")


class Model(nn.Linear):
    def forward(self, x, extra, scale=2.5):
        y = nn.functional.linear(x, self.weight, self.bias) * scale + extra["shift"]
        head = y[: torch.sym_int(0.7 * y.shape[0])]
        return {"y": y, "rest": [Pair(head, None), Summary(y.mean(), 2 * x.shape[0] + 1)], "odd": {"a b": y > 0, 3: 7}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, extra = Model(37, 53).requires_grad_(False), {"shift": torch.randn(53)}
    shapes = {"x": {0: torch.export.Dim.AUTO}, "extra": {"shift": None}, "scale": None}
    program = stepwell.compile(model, (torch.randn(9, 37), extra, 2.5), dynamic_shapes=shapes)
    path = tmp_path_factory.mktemp("saved") / "Mon modèle.stepwell"
    program.save(str(path))
    return path, program, model, extra


@pytest.mark.parametrize("how", ["load", "pickle", "deepcopy", "save again"])
def test_a_copy_keeps_names_nesting_and_open_sizes(saved, how):
    path, program, model, extra = saved
    if how == "save again":
        stepwell.load(path).save(path)
    copies = {"pickle": lambda: pickle.loads(pickle.dumps(program)), "deepcopy": lambda: copy.deepcopy(program)}
    loaded = copies.get(how, lambda: stepwell.load(path))()
    assert str(loaded.signature) == str(program.signature)
    for rows in (10, 101):
        x = torch.randn(rows, 37)
        result, expected = pickle.loads(pickle.dumps(loaded(extra=extra, x=x))), model(x, extra)
        assert result._fields == ("y", "rest", "odd")
        assert result.y is result["y"] is result[0]
        assert torch.equal(result.y, program(x, extra)["y"])
        pair, summary = result.rest
        assert_same([pair.low, pair.high, result.odd], [*expected["rest"][0], expected["odd"]])
        assert_same([summary.mean, summary.rows], [expected["rest"][1].mean, 2 * rows + 1])
    with pytest.raises(InputError, match=r"'scale' was compiled in as 2\.5"):
        loaded(x, extra, 3.0)


def test_threads_are_the_loaders_choice(saved):
    assert stepwell.load(saved[0], threads=3).threads == 3
    assert pickle.loads(pickle.dumps(stepwell.load(saved[0], threads=3))).threads == 3
    with pytest.raises(InputError, match="'threads' must be a positive integer"):
        stepwell.load(saved[0], threads=0)


def test_loading_needs_no_compiler_and_maps_the_weights(saved, tmp_path):
    path, _, model, _ = saved
    script = f"""
        import sys, numpy as np, stepwell
        program = stepwell.load({str(path)!r})
        print(program(np.ones((4, 37), "float32"), {{"shift": np.zeros(53, "float32")}}).y.sum())
        assert not {{"torch", "torch_mlir", "sympy", "onnx", "jax"}} & set(sys.modules)
        assert {str(path)!r} in open("/proc/self/maps").read()
    """
    expected = model(torch.ones(4, 37), {"shift": 0})["y"].sum().item()
    assert float(run_script(script, tmp_path)) == pytest.approx(expected, rel=1e-5)


def test_every_truncation_and_alteration_is_found(saved, tmp_path):
    data, path = saved[0].read_bytes(), tmp_path / "bad.stepwell"
    for place in [*range(1, 40), *range(40, len(data), 997), len(data) - 1]:
        path.write_bytes(data[:place])
        with pytest.raises(InputError, match="is truncated"):
            stepwell.load(path)
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(InputError, match=r"damaged|truncated|newer|not a file that Stepwell saved"):
            stepwell.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:8] + struct.pack("<I", 3) + data[12:], "format 3, which is newer"),
        (lambda data: data + b"\n", "is damaged"),
        (lambda data: b"", "is empty"),
        (lambda data: pickle.dumps(data), "not a file that Stepwell saved"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_file_of_another_kind(saved, tmp_path, change, message):
    (tmp_path / "m").write_bytes(change(saved[0].read_bytes()))
    with pytest.raises(InputError, match=message):
        stepwell.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("field", "extra", "message"),
    [
        ("requirements", ["avx9000"], "needs a processor with avx9000"),
        ("imports", ["stepwell_launch_v99"], "calls stepwell_launch_v99, which this runtime lacks"),
        ("device", "x", "needs the runtime for 'cpux'"),
    ],
)
def test_a_lesser_machine_gets_an_error(saved, tmp_path, field, extra, message):
    manifest, blocks = container.read(saved[0])
    manifest["artifact"][field] += extra
    container.write(tmp_path / "m", manifest, blocks)
    with pytest.raises(StepwellError, match=message):
        stepwell.load(tmp_path / "m")


def test_a_program_for_another_machine_is_prepared_there(tmp_path, monkeypatch):
    model, x = nn.Linear(37, 53).requires_grad_(False), torch.randn(5, 37)
    expected = model(x)
    with monkeypatch.context() as patch:
        patch.setattr(linker, "architecture", lambda: "another")
        program = stepwell.compile(model, (x,))
    model.weight.zero_()
    program.save(tmp_path / "m")
    assert not container.read(tmp_path / "m")[0]["prepared"]
    assert_same(stepwell.load(tmp_path / "m")(x), expected)


@pytest.mark.parametrize("fault", ["full", "killed"])
def test_a_failed_save_keeps_the_old_file(saved, tmp_path, fault):
    """The kernel stops the write at a limit on the size of files: with an error, or with a signal."""
    (target := tmp_path / "out" / "m.stepwell").parent.mkdir()
    target.write_bytes(b"old")
    script = f"""
        import os, resource, signal, stepwell
        program = stepwell.load({str(saved[0])!r})
        if os.fork() == 0:
            signal.signal(signal.SIGXFSZ, signal.{"SIG_IGN" if fault == "full" else "SIG_DFL"})
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
            try:
                program.save({str(target)!r})
            except stepwell.StepwellError as error:
                print(isinstance(error, OSError), error, flush=True)
            os._exit(0)
        print(os.WIFSIGNALED(os.wait()[1]))
    """
    printed = run_script(script, tmp_path)
    assert target.read_bytes() == b"old"
    if fault == "full":
        assert printed.startswith("True") and f"cannot write {target}" in printed
        assert os.listdir(target.parent) == [target.name]
    else:
        assert printed == "True\n"


def test_where_a_file_is_saved(saved, tmp_path):
    program, real, link = saved[1], tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to(real)
    program.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640 and stepwell.load(real)
    os.mkfifo(tmp_path / "pipe")
    for path, message in [(tmp_path, "not a regular"), (tmp_path / "pipe", "not a regular"), (link / "x", "Not a dir")]:
        with pytest.raises(InputError, match=message):
            program.save(path)


def test_state_is_saved_and_a_caller_may_own_it(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) + 0

    x = np.ones(3, np.float32)
    program = stepwell.compile(Counter(), (x,))
    program(x)
    program.save(tmp_path / "m")
    loaded = stepwell.load(tmp_path / "m")
    mine = loaded.state()
    assert [loaded(x, **mine)[0] for _ in range(2)] == [2, 3]
    assert (mine["total"][0], loaded(x)[0], stepwell.load(tmp_path / "m")(x)[0]) == (3, 2, 2)
    with pytest.raises(InputError, match="'total' must have shape"):
        loaded(x, total=np.ones(2, np.float32))


def use_format_1(program):
    expected = json.loads((FORMATS / "expected.json").read_text())
    table = {"ids": np.array(expected["ids"])}
    result = program(np.linspace(-1, 1, 300 * 16, dtype=np.float32).reshape(300, 16), table, mode="fast")
    np.testing.assert_allclose(result.scores[::50], expected["scores"], atol=1e-5)
    assert (result.rest[0].tolist(), result.rest[1], result.rest[2].tolist()) == ([[0], [2]], 210, [2])
    with pytest.raises(IndexError):
        program(np.zeros((9, 16), np.float32), {"ids": np.array([1, 2, 99])})


def use_format_2(program):
    """It does `cache.index_copy_(0, row, new)`, and returns the sum of the cache."""
    cache = np.ones((3, 2), np.float32)
    assert program(cache, np.array([1]), np.array([[5, 7]], np.float32)) == 16
    assert (cache.tolist(), program._artifact.main.overwrites) == ([[1, 1], [5, 7], [1, 1]], ((1, 0),))


def use_random_key(program):
    """It adds uniform noise to its input."""
    first, second = (program(np.full(8, 5, np.float32)) for _ in range(2))
    assert not np.array_equal(first, second) and 5 <= first.min() <= first.max() <= 6


@pytest.mark.parametrize("path", sorted(FORMATS.rglob("*.stepwell")), ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_files_of_every_format_open(path):
    """These files are never written again. A processor that lacks what one needs must refuse it."""
    if linker.missing(Saved.unpack(*container.read(path), path.name).artifact.requirements):
        with pytest.raises(StepwellError, match="needs a processor with"):
            stepwell.load(path)
        return
    use = use_random_key if path.parent.name == "random" else {"1": use_format_1, "2": use_format_2}[path.stem[0]]
    use(stepwell.load(path, threads=2))
