"""Reductions, scans, sorts and scatters over many blocks: their results against eager, and how their work grows."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu import emulation
from gpu.test_toolchains import assemble_with_no_spills
from helpers import Function, assert_same, kernels
from torch.export import Dim

import stepwell

rand, NAN, INF = torch.rand, torch.nan, torch.inf
CASES = {}


def case(function):
    """Add a case: a model, its inputs, and perhaps its open sizes followed by more inputs."""
    CASES[function.__name__] = function
    return function


def whole(*shape, high=9):
    """Small whole numbers, whose sums are exact in any order. A term that is lost or taken twice then shows."""
    return torch.randint(-high, high + 1, shape).float()


def with_values(x, values):
    for index, value in values.items():
        x[index] = value
    return x


@case
def reductions():
    def model(a, b, c, d):
        rows = a.long().sum(), (a @ a.flip(0)).long(), a.amin(), (a > 9).any(), a.var(), b.softmax(1), b.sum(1)
        return *rows, c.sum(0), (c > -10).all(0), d.mean((0, 2)), F.pad(a, (3, 2), value=2.0).sum()

    return model, (with_values(whole(40009), {-1: 10, 40000: -10}), whole(2, 36864), whole(4099, 3), whole(701, 2, 53))


@case
def open_reductions():
    def model(a, b):
        return a.sum(), a.softmax(0), a.argmax(), b.sum(), b.sum(0), b.amax(1)

    others = (whole(1), whole(1, 1)), (whole(4096), whole(2, 2049)), (whole(9001), whole(1031, 3))
    return model, (whole(5), whole(7, 9)), ({0: Dim("n")}, {0: Dim("r"), 1: Dim("c")}), *others


@case
def deep_products():
    def model(a, b, c, d):
        return a.T @ b, c.half() @ c.half().T, torch.nn.grad.conv2d_weight(d, (4, 4, 3, 3), d, padding=1)

    return model, (whole(8209, 5), whole(8209, 7), whole(9, 8192, high=1), whole(5, 4, 41, 41))


@case
def open_products():
    others = [(whole(n, 5), whole(n, 7)) for n in (1, 1024, 2500)]
    return lambda a, b: a.T @ b, (whole(3, 5), whole(3, 7)), ({0: Dim("n")},) * 2, *others


@case
def extrema():
    def model(a, b, c, d):
        return a.argmax(1), a.min(1), b.argmin(0), b.byte().argmax(0), (b > 0).max(0), c.argmax(), d.half().argmax(1)

    a = with_values(whole(4, 33013), {(0, 33012): 10, (1, 20000): NAN, (1, 33000): NAN, (1, 5): INF, 2: -INF})
    d = with_values(torch.zeros(3, 67), {(0, 0): -0.0, (1, 66): NAN, 2: -INF})
    return model, (a, whole(4099, 3).to(torch.int8), whole(5, 7, 11).transpose(0, 2), d)


@case
def scans():
    def model(a, b, c):
        return a.cumsum(1), a.long().cumsum(1), b.cummax(1), c.cumsum(1), (1 + c / 1e3).cumprod(0)

    return model, (whole(2, 8209), with_values(rand(2, 1031, 33), {(1, 700, 3): NAN}), whole(131, 5))


@case
def open_scans():
    others = [(whole(n), whole(m, k)) for n, m, k in ((1, 1, 1), (4096, 513, 3), (6151, 3, 257))]
    sizes = {0: Dim("n")}, {0: Dim("r"), 1: Dim("c")}
    return lambda a, b: (a.cumsum(0), b.cumsum(0), b.cumsum(1)), (whole(5), whole(7, 9)), sizes, *others


@case
def sorts():
    def model(a, b, c, d):
        long = a.sort(stable=True, descending=True), b.sort(dim=1, stable=True), a[1].topk(3)[0], a[1].median()
        return *long, c.argsort(stable=True), d.argsort(stable=True), d[:, :5].argsort(stable=True)

    a = with_values(whole(2, 3467, high=99), {(0, 7): NAN, (0, 3000): NAN, (0, 9): -INF, (0, 11): -0.0})
    b = with_values(whole(2, 1153, 2).long(), {(0, 5): 2**63 - 1, (1, 1152): -(2**63)})
    return model, (a, b, with_values(whole(3, 389).long(), {(1, 3): 2**63 - 1}), whole(131, 17))


@case
def open_sorts():
    others = [(whole(*shape, high=300),) for shape in ((1, 1), (131, 10), (2, 1152), (3, 1153), (1, 2305), (2, 5003))]
    return lambda a: a.sort(stable=True), (whole(3, 5),), ({0: Dim("r"), 1: Dim("c")},), *others


def skewed(count, length):
    """Positions of which some occur once, some a few times, and one in most places."""
    return torch.where(rand(count) < 0.7, length // 2, torch.randint(length, (count,)))


@case
def scatters():
    def model(x, i, u, y, j, v):
        rows = x.index_add(0, i, u), x.half().index_put((i,), u.half()), x.scatter_reduce(0, i[:, None], u, "amax")
        lanes = y.scatter(1, j, v), y.scatter_add(1, j, v), (y > 0).scatter(1, j, v > 0), j.scatter(1, j, j)
        return *rows, *lanes, x + 1

    by_lanes = whole(2, 41, 3), torch.randint(41, (2, 67, 3)), whole(2, 67, 3)
    return model, (whole(301, 4), skewed(1301, 301), whole(1301, 4), *by_lanes)


@case
def open_scatters():
    def model(x, i, u):
        return x.index_add(0, i, u), x.index_put((i,), u)

    others = [(whole(n), skewed(m, n), whole(m)) for n, m in ((1, 1), (700, 40), (9, 2503))]
    return model, (whole(5), skewed(7, 5), whole(7)), ({0: Dim("n")}, {0: Dim("m")}, {0: Dim("m")}), *others


@case
def scatters_by_digits():
    def model(x, i, u):
        return x.scatter_add(1, i, u), x[0, :, 0].index_put((i[0, :, 0],), u[0, :, 0])

    return model, (whole(2, 37, 2), skewed(2 * 9221 * 2, 37).view(2, -1, 2), whole(2, 9221, 2))


@functools.cache
def traced(name):
    torch.manual_seed(0)
    model, inputs, *rest = CASES[name]()
    exported = torch.export.export(Function(model), inputs, dynamic_shapes=rest[0] if rest else None)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or eager would not write repeated positions in order
    try:
        return exported, [(given, model(*given)) for given in (inputs, *rest[1:])]
    finally:
        torch.set_num_threads(threads)


def check(name, target, **options):
    exported, calls = traced(name)
    program = stepwell.compile(exported, target=target, **options)
    for inputs, expected in calls:
        assert_same(program(*inputs), expected)
    return program


@pytest.mark.parametrize("name", CASES)
def test_results_under_emulation(name, emulated):
    check(name, "cuda:sm_80")


@pytest.mark.vulkan
@pytest.mark.parametrize("name", ["open_reductions", "open_scans"])
def test_results_on_vulkan(name):
    check(name, "vulkan")


@pytest.mark.slow
@pytest.mark.emulated("rocm:gfx942")
@pytest.mark.parametrize("name", CASES)
def test_results_on_every_target(name, target):
    check(name, target)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["open_reductions", "open_scans", "open_sorts", "open_scatters"])
def test_the_plain_path(name, emulated):
    assert not {"sort_runs", "merge"}.intersection(kernels(check(name, "cuda:sm_80", opt_level=0)))


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "open_scatters")) for n in CASES])
def test_ptxas_assembles_the_kernels_without_spills(name, tmp_path):
    assemble_with_no_spills(traced(name)[0], None, "cuda:sm_80", tmp_path)


def launches_of(model, *inputs, **options):
    """Check a model under emulation, and return what each of its launches ran."""
    program = stepwell.compile(model, inputs, target="cuda:sm_80", **options)
    with emulation.counting() as launches:
        assert_same(program(*inputs), model(*inputs))
    return launches


def add_at(x, positions, updates):
    return x.index_add(0, positions, updates)


# For each: the model, its inputs for a size, the smaller size, and the most that work and span may grow by at ten times
# that. A square would grow by 100, and one block's span by 10. From 5,000 keys to 50,000, n log n grows by 12.7, and
# the number of merges is rounded up.
GROWTH = {
    "sum": (torch.sum, lambda n: [whole(n)], 500_009, 10.5, 2),
    "sum of columns": (lambda x: x.sum(0), lambda n: [whole(n, 3)], 30_011, 10.5, 2),
    "argmax": (torch.argmax, lambda n: [rand(n)], 100_003, 10.5, 2),
    "scan": (lambda x: x.cumsum(0), lambda n: [whole(n)], 30_011, 10.5, 2),
    "sort": (lambda x: x.argsort(stable=True), lambda n: [rand(n)], 5003, 14.5, 2),
    "scatter by merging": (add_at, lambda n: [whole(n), torch.randint(n, (n,)), whole(n)], 5003, 14.5, 2),
    "scatter by digits": (add_at, lambda n: [whole(997), torch.randint(997, (n,)), whole(n)], 10_007, 10.5, 2),
    "scatter to one place": (add_at, lambda n: [whole(5), torch.full((n,), 3), whole(n)], 10_007, 10.5, 2),
}


@pytest.mark.parametrize("name", GROWTH)
def test_work_at_ten_times_the_size_grows_as_the_algorithm_should(name, emulated):
    torch.manual_seed(0)
    model, inputs, size, most_work, most_span = GROWTH[name]
    small, large = (launches_of(model, *inputs(n)) for n in (size, 10 * size))
    work, span = (
        sum(getattr(x, kind) for x in large) / sum(getattr(x, kind) for x in small) for kind in ("work", "span")
    )
    assert 1 < work <= most_work and span <= most_span


def test_the_count_sees_the_square_in_a_plain_sort(emulated):
    small, large = (launches_of(torch.argsort, torch.arange(n), opt_level=0) for n in (101, 1010))
    assert sum(launch.work for launch in large) > 80 * sum(launch.work for launch in small)


def test_an_open_sort_launches_only_the_merges_that_it_needs(emulated):
    program, counts = stepwell.compile(traced("open_sorts")[0], target="cuda:sm_80"), []
    for length in (1152, 1153, 4 * 1152, 4 * 1152 + 1):
        with emulation.counting() as launches:
            program(rand(1, length))
        counts.append(len(launches))
    assert [count - counts[0] for count in counts] == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [36_864, None], ids=["fixed", "open"])
def test_every_pass_over_a_huge_softmax_has_many_blocks(size, emulated):
    shapes = None if size else ({0: Dim("n")},)
    launches = launches_of(lambda x: x.softmax(0), rand(36_864), dynamic_shapes=shapes)
    assert max(launch.span for launch in launches) < 500  # one block of 1,024 threads would take over 2,700


def test_the_levels_of_a_long_reduction_are_not_named_as_windows():
    text = str(
        stepwell.lower(lambda x: (x.sum(), x.cumsum(0)), (torch.empty(100_003),), target="cuda:sm_80", to="kernels")
    )
    assert "@reduction_" in text and "@window_" not in text


def test_a_scatter_into_short_open_lines_has_no_more_threads_than_elements(emulated):
    """Many lines would otherwise get more threads than 32 bits can count."""

    def model(x, positions, updates):
        return x.index_add(1, positions, updates), x + 1

    def inputs(lines, length):
        return whole(lines, length), torch.tensor([1, 0, 1]), whole(lines, 3)

    torch.manual_seed(0)
    lines = Dim("lines")
    shapes = {0: lines, 1: Dim("length")}, None, {0: lines}
    program = stepwell.compile(model, inputs(5, 7), target="cuda:sm_80", dynamic_shapes=shapes)
    for given in (inputs(2, 5003), inputs(640, 2)):
        with emulation.counting() as launches:
            assert_same(program(*given), model(*given))
        assert max(launch.blocks for launch in launches) <= given[0].numel() // 64


def test_positions_of_several_digits(emulated, monkeypatch):
    """Sorting by digits pays only for a million of these, so it is made to look cheap."""
    monkeypatch.setattr("stepwell.graph.many_blocks.radix_order.PASS_COST", 0)
    torch.manual_seed(0)
    inputs = whole(5003), skewed(2411, 5003), whole(2411)
    program = stepwell.compile(add_at, inputs, target="cuda:sm_80")
    assert kernels(program).count("sort_runs") == 2
    assert_same(program(*inputs), add_at(*inputs))


@pytest.mark.vulkan
def test_more_updates_of_one_position_than_a_thread_may_loop_over():
    torch.manual_seed(0)
    inputs = whole(3), (rand(300_007) < 0.9).long(), whole(300_007)
    assert torch.equal(stepwell.compile(add_at, inputs, target="vulkan")(*inputs), add_at(*inputs))


def test_fewer_updates_of_a_position_than_a_part_has_are_added_in_order(emulated):
    torch.manual_seed(0)
    x, positions, updates = rand(23), torch.randint(23, (2003,)), torch.randn(2003) * 10 ** (8 * rand(2003))
    expected = x.clone()
    assert positions.bincount().max() < 128
    for position, update in zip(positions, updates):
        expected[position] += update
    assert torch.equal(
        stepwell.compile(add_at, (x, positions, updates), target="cuda:sm_80")(x, positions, updates), expected
    )


def test_a_write_to_a_cache_costs_only_its_rows(emulated):
    def write(cache, rows):
        cache[:, 7 : 7 + rows.shape[1]] = rows
        return rows + 1

    costs = []
    for length in (100, 1000):
        cache, rows = torch.zeros(3, length, 8), rand(3, 41, 8)
        program = stepwell.compile(write, (cache.clone(), rows), target="cuda:sm_80")
        with emulation.counting() as launches:
            program(cache, rows)
        assert torch.equal(cache, F.pad(rows, (0, 0, 7, length - 48)))
        assert [kernel for kernel in kernels(program) if kernel != "elementwise"] == ["scatter"]
        costs.append(launches)
    assert [launch.blocks for launch in costs[0]] == [launch.blocks for launch in costs[1]]
    assert sum(launch.work for launch in costs[1]) <= 1.1 * sum(launch.work for launch in costs[0])


def test_jaxs_spellings_of_argmax_and_of_a_write_to_a_slice(emulated):
    jax = pytest.importorskip("jax")

    def model(x, rows, start, positions):
        written = jax.lax.dynamic_update_slice(x, rows, (start,))
        return x.argmax(), x.argmin(), written, x.at[positions].add(rows, mode="drop")

    torch.manual_seed(0)
    x, positions = with_values(whole(40_009), {30_001: NAN, 40_001: NAN}), torch.randint(-50, 80_000, (67,)).int()
    for values in (x, x.nan_to_num()):
        inputs = [tensor.numpy() for tensor in (values, whole(67), torch.tensor(11, dtype=torch.int32), positions)]
        if values is x:
            program = stepwell.compile(jax.jit(model), tuple(inputs), target="cuda:sm_80")
        with emulation.counting() as launches:
            actual = program(*inputs)
        assert_same(*([torch.tensor(np.array(y)) for y in ys] for ys in (actual, jax.jit(model)(*inputs))))
    assert kernels(program).count("sort_runs") == 1
    assert max(launch.span for launch in launches) < 5000


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (torch.mm, [(1024, 8192), (8192, 1024)]),
        (torch.mm, [(49, 4608), (4608, 512)]),
        (lambda x: x.softmax(1), [(512, 50_257)]),
    ],
    ids=["many tiles", "not deep", "many rows"],
)
def test_what_fills_the_device_or_is_short_stays_one_kernel(model, shapes):
    text = str(stepwell.lower(model, tuple(map(torch.empty, shapes)), target="cuda:sm_80", to="kernels"))
    assert text.count('"stepwell.launch"') == 1
