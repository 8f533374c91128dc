"""What the explain page counts for each kernel, and the limits that follow, on a machine with made-up rates."""

import itertools
import math

import pytest
import torch
from torch.nn import functional
from torch_mlir import ir

from stepwell.diagnostics.explain import words
from stepwell.diagnostics.explain.bandwidth import Level, bytes_per_second, memory_levels
from stepwell.diagnostics.explain.copies import kernel_copies
from stepwell.diagnostics.explain.graphs import Graph
from stepwell.diagnostics.explain.limits import ARITHMETIC, Limits
from stepwell.diagnostics.explain.memory import Memory
from stepwell.diagnostics.explain.rows import rows_of
from stepwell.diagnostics.explain.survey import Kernel, KernelLaunch, Survey, SurveyJob
from stepwell.diagnostics.explain.work import Work
from stepwell.driver.workers.lowering import Settings
from stepwell.frontends.pytorch.export import import_model
from stepwell.ir.mlir.context import building
from stepwell.options import Options
from stepwell.targets.cpu.machine import find_machine

RATES = {"L1": 400e9, "L2": 200e9, "main memory": 10e9}
LEVELS = [Level("L1", 1000, 500), Level("L2", 100_000, 4000), Level("main memory", math.inf, 400_000)]
LIMITS = Limits(find_machine("x86-64-v4-dot").core, 100e9, LEVELS, lambda level: RATES[level.name])


def survey(model, *inputs, target="cpu:x86-64-v4-dot", precision="source"):
    bytecode = import_model(model, inputs, Options()).bytecode
    return SurveyJob(bytecode, Settings(target, 2, precision=precision), ()).run(lambda step: None)


def heaviest(model, *inputs, **options):
    return max((launch.work for launch in survey(model, *inputs, **options).launches), key=lambda work: work.operations)


@pytest.mark.parametrize(
    ("work", "all_weights", "cause", "seconds"),
    [
        (Work(800), 0, "L1", 800 / 400e9),
        (Work(50_000), 0, "L2", 49_000 / 200e9),
        (Work(102_000), 0, "L2", 101_000 / 200e9),  # it overflows the caches by too little to wait for memory
        (Work(1_101_000), 0, "main memory", 1e6 / 10e9),
        (Work(800, cold_bytes=800), 202_000, "main memory", 400 / 10e9),  # the other weights evict half of its own
        (Work(800, operations=10**6), 0, ARITHMETIC, 1e-5),
        (Work(800, operations=10**6, total_width=8), 0, ARITHMETIC, 2e-5),
    ],
)
def test_the_limit_comes_from_the_level_that_the_kernel_works_in(work, all_weights, cause, seconds):
    assert LIMITS.of(work, "fma", all_weights)[:2] == (pytest.approx(seconds), cause)


def test_caches_add_up_over_the_threads_unless_they_share_them(tmp_path):
    for cpu in range(4):
        caches = [
            (1, "Data", 32, cpu),
            (1, "Instruction", 64, cpu),
            (2, "Unified", 512, cpu),
            (3, "Unified", 8192, "0-3"),
        ]
        for index, (level, kind, size, sharers) in enumerate(caches):
            (folder := tmp_path / f"cpu{cpu}/cache/index{index}").mkdir(parents=True)
            for name, text in {"level": level, "type": kind, "size": f"{size}K", "shared_cpu_list": sharers}.items():
                (folder / name).write_text(f"{text}\n")
    levels = memory_levels(2, tmp_path)
    assert [level.capacity / 1024 for level in levels] == [64, 1024, 8192, math.inf]
    assert all(faster.capacity < level.sweep_bytes < level.capacity for faster, level in itertools.pairwise(levels))
    assert [level.name for level in memory_levels(2, tmp_path / "absent")] == ["L1", "L2", "L3", "main memory"]
    assert 0 < bytes_per_second(levels[0], 2) < math.inf


def test_winograd_counts_the_products_that_it_computes():
    work = heaviest(torch.nn.Conv2d(64, 64, 3, padding=1), torch.ones(1, 64, 32, 32))
    assert work.operations == 2 * 64 * 64 * 16 * 16 * 16


def test_integer_products_are_held_to_their_multipliers_rate():
    result = survey(torch.nn.Linear(256, 256), torch.ones(64, 256), precision="int8")
    (launch,) = (launch for launch in result.launches if launch.work.operations)
    assert launch.work.operations == 2 * 64 * 256 * 256
    assert LIMITS.of(Work(0, operations=1), result.kernels[launch.kernel].schedule["multiplier"], 0).rate == 400e9


def test_attention_does_not_count_what_a_mask_hides():
    x, attend = torch.ones(1, 2, 512, 32), functional.scaled_dot_product_attention
    whole = heaviest(lambda x, y: attend(x, y, y), x, x.clone())
    assert (whole.operations, whole.may_skip) == (4 * 2 * 512 * 512 * 32, False)
    causal = heaviest(lambda x, y: attend(x, y, y, is_causal=True), x, x.clone())
    assert (causal.operations, causal.may_skip) == (pytest.approx(whole.operations / 2, rel=0.02), False)
    assert heaviest(lambda x, y, mask: attend(x, y, y, mask), x, x.clone(), torch.ones(512, 512) > 0).may_skip


@pytest.mark.parametrize(
    "model",
    [
        lambda table, rows: table[:2] + 1,
        lambda table, rows: table[::5000] + 1,
        lambda table, rows: table[rows].softmax(-1),
        lambda table, rows: table.index_copy_(0, rows, torch.ones(2, 16))[:1] + 1,
    ],
    ids=["slice", "stride", "gather", "scatter"],
)
def test_only_the_part_of_a_tensor_that_is_touched_counts(model):
    launches = survey(model, torch.ones(10_000, 16), torch.tensor([3, 5])).launches
    assert 2 * 16 * 4 <= max(launch.work.bytes for launch in launches) < 1000


def test_a_weight_is_cold_only_for_the_first_launch_that_reads_it():
    launches = survey(lambda x, weight: x @ weight @ weight, torch.ones(1, 64), torch.ones(64, 64)).launches
    assert [launch.work.cold_bytes for launch in launches] == [4 * (64 + 64 * 64), 0]


def test_a_gpus_tiles_are_put_in_words():
    kernels = survey(lambda x: (x @ x).softmax(-1) + x.T, torch.ones(64, 64), target="cuda:sm_80").kernels
    sentences = [words.schedule_words(kernel.schedule) for kernel in kernels.values()]
    assert [sentence.split()[:3] for sentence in sentences] == [["A", "block", "of"], ["Each", "row", "is"]]


@pytest.mark.parametrize(
    ("work", "share", "sentence"), [(None, None, "runs as it was written"), (Work(10**9), 1, "It beat that")]
)
def test_a_row_says_why_it_has_no_ordinary_share(work, share, sentence):
    launch = KernelLaunch("kernel_0", "", [], "", "", "cpu", "", work, False, {})
    graph = Graph(Survey([launch], {"kernel_0": Kernel()}, Memory([], 0, 0, 0), []), [1e-3], 0)
    (row,) = rows_of(graph, "", LIMITS, is_simulated=False)
    assert row.share == share and sentence in dict(row.notes)["Speed"]


def test_a_copy_for_a_conflict_is_explained():
    text = """func.func @f(%x: tensor<4xf32>, %v: f32, %i: index) -> (tensor<4xf32>, f32) {
      %y = tensor.insert %v into %x[%i] : tensor<4xf32> loc("net.py":7:0)
      %old = tensor.extract %x[%i] : tensor<4xf32>
      return %y, %old : tensor<4xf32>, f32 }"""
    with building():
        (copy,) = kernel_copies("f", ir.Module.parse(text))
    assert (copy.type, copy.source) == ("memref<4xf32>", "net.py:7")
    assert copy.why.startswith("`tensor.insert` writes to a tensor whose old contents are read later")


def test_a_tile_that_is_written_in_place_is_no_copy():
    text = """func.func @f(%x: tensor<8xf32>, %v: f32, %i: index) -> tensor<8xf32> {
      %tile = tensor.extract_slice %x[%i] [4] [1] : tensor<8xf32> to tensor<4xf32>
      %full = linalg.fill ins(%v : f32) outs(%tile : tensor<4xf32>) -> tensor<4xf32>
      %y = tensor.insert_slice %full into %x[%i] [4] [1] : tensor<4xf32> into tensor<8xf32>
      return %y : tensor<8xf32> }"""
    with building():
        assert kernel_copies("f", ir.Module.parse(text)) == []
