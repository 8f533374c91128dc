"""ONNX's random operators: their distributions, and that nothing repeats unless there is a seed."""

import os
import pickle

import numpy as np
import onnx
import pytest
from onnx_graph import Graph

import stepwell
from stepwell.diagnostics.check import check
from stepwell.driver.compilation import compile_model, settings_for
from stepwell.frontends.sources import import_model
from stepwell.options import Options

ZEROS = np.zeros((400, 100), np.float32)


def parsed(signature, body):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> graph {signature} {{ {body} }}')


def assert_all_differ(draws):
    assert len({np.asarray(draw).tobytes() for draw in draws}) == len(draws)


@pytest.fixture(scope="module")
def noisy():
    """Its noise is shaped like a weight, and is multiplied by one, which must not make it part of `prepare`."""
    g, weight = Graph(), np.linspace(1, 2, 300, dtype=np.float32)
    return g.model(g.Add(g.input("x", "float32", 300), g.Mul(g.RandomNormalLike(weight), weight)))


@pytest.mark.parametrize("level", [0, 2])
def test_distributions(level):
    g, odds = Graph(), np.array([[0.1, 0.0, 0.6, 0.3], [0.25, 0.25, 0.25, 0.25]], np.float32)
    x = g.input("x", "float32", "n", 100)
    with np.errstate(divide="ignore"):
        outputs = [
            g.RandomNormalLike(x, mean=1.0, scale=2.0),
            g.RandomNormalLike(x),
            g.RandomNormalLike(x),
            g.RandomUniformLike(x, low=-1.0, high=3.0),
            g.RandomUniform(shape=[40000], dtype=onnx.TensorProto.FLOAT16),
            g.Bernoulli(g.Add(x, np.float32(0.2)), dtype=onnx.TensorProto.INT32),
            g.Multinomial(np.log(odds) + 5, sample_size=20000),
            *g.Dropout(g.Add(x, np.float32(3)), np.float32(0.25), True, results=2),
        ]
    program = g.compile(*outputs, opt_level=level)
    scaled, first, second, wide, half, coins, classes, dropped, mask = results = program(ZEROS)
    # Each tolerance is at least seven standard errors.
    np.testing.assert_allclose([scaled.mean(), scaled.std(), wide.mean()], [1, 2, 1], atol=0.07)
    np.testing.assert_allclose([first.mean(), first.std(), np.mean(first * second)], [0, 1, 0], atol=0.035)
    np.testing.assert_allclose((first**4).mean(), 3, atol=0.35)
    np.testing.assert_allclose([half.mean(dtype="f4"), coins.mean(), mask.mean()], [0.5, 0.2, 0.75], atol=0.016)
    assert -1 <= wide.min() < -0.99 and 2.99 < wide.max() < 3 and half.min() >= 0 and half.max() < 1
    np.testing.assert_allclose([np.bincount(row) / 20000 for row in classes], odds, atol=0.025)
    assert (half.dtype, coins.dtype, classes.dtype, 1 in classes[0]) == (np.float16, np.int32, np.int32, False)
    np.testing.assert_allclose(dropped, 4 * mask, rtol=1e-6)
    for pair in zip(results, program(ZEROS)):
        assert_all_differ(pair)


def test_dropout_whose_mode_comes_with_the_call():
    program = stepwell.compile(parsed("(float[?] x, float r, bool on) => (float[?] y)", "y = Dropout(x, r, on)"))
    x = np.ones(500, np.float32)
    assert [set(program(x, 0.5, True)), set(program(x, 0.5, False)), set(program(x, 0.0, True))] == [{0, 2}, {1}, {1}]
    with pytest.raises(stepwell.InputError, match="ratio outside"):
        program(x, 1.0, True)


def test_a_seed_gives_the_same_numbers_in_every_call():
    program = stepwell.compile(parsed("() => (float[4] y)", "y = RandomNormal <shape = [4], seed = 7.0> ()"))
    for _ in range(2):
        np.testing.assert_allclose(program(), [-0.306473, 0.551432, 0.9151308, 0.0438411], atol=1e-6)


@pytest.mark.parametrize("seed", ["", ", seed = 1.0"])
def test_each_iteration_draws_anew(seed):
    body = f"""y = Loop(n, "") <body = outer (int64 i, bool go) => (bool on, float[3, 8] rows) {{
        on = Identity(go)
        rows = Scan(x) <num_scan_inputs = 1, body = inner (float v) => (float[8] row) {{
            row = If(flag) <then_branch = a () => (float[8] p) {{ p = RandomUniform <shape = [8]{seed}> () }},
                            else_branch = b () => (float[8] q) {{ q = RandomNormal <shape = [8]{seed}> () }}>
        }}>
    }}>"""
    program = stepwell.compile(parsed("(int64 n, float[3] x, bool flag) => (float[?, 3, 8] y)", body))
    first, second = (program(4, ZEROS[0, :3], True).reshape(12, 8) for _ in range(2))
    assert_all_differ(first if seed else [*first, *second])
    assert np.array_equal(first, second) == bool(seed)


def test_a_loop_that_ends_by_chance_gives_the_rows_that_it_drew():
    """Such a loop runs twice, first to count its rows."""
    body = """y = Loop("", flag) <body = more (int64 i, bool go) => (bool on, float draw) {
        one = RandomUniform <shape = [1]> ()  draw = Squeeze(one)
        limit = Constant <value_float = 0.9> ()  on = Less(draw, limit)
    }>"""
    program = stepwell.compile(parsed("(bool flag) => (float[?] y)", body))
    for draws in (program(True) for _ in range(20)):
        assert draws[-1] >= np.float32(0.9) > draws[:-1].max(initial=0)


def test_copies_and_forks_do_not_repeat_each_other(noisy, tmp_path):
    program, x = stepwell.compile(noisy), np.zeros(300, np.float32)
    assert (list(program.signature), program.state()) == (["x"], {})
    program.save(tmp_path / "m")
    copies = [program, program, stepwell.load(tmp_path / "m"), stepwell.load(tmp_path / "m")]
    copies += [pickle.loads(pickle.dumps(program)) for _ in range(2)]
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, program(x).tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        forked = np.frombuffer(pipe.read(), np.float32).reshape(300)
    os.waitpid(child, 0)
    assert_all_differ([forked, *(copy(x=x) for copy in copies)])
    assert program.profile(x).kernels and program.memory(x).weights


@pytest.mark.parametrize("stage", ["input", "linalg", "kernels", "buffers", "stablehlo"])
def test_a_dump_or_an_export_stays_random(noisy, tmp_path, stage):
    (tmp_path / "m.mlir").write_text(str(stepwell.lower(noisy, to=stage, dump_dir=tmp_path)))
    program = stepwell.compile(tmp_path / "m.mlir")
    assert_all_differ([program(np.zeros(300, np.float32)) for _ in range(2)])


def test_check_compares_equal_draws(noisy):
    model = import_model(noisy, None, Options())
    settings = settings_for(model, "cpu", Options())
    assert check(model, settings, compile_model(model, settings), [np.zeros(300, np.float32)], 1).agrees
