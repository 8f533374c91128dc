"""Scatters into an input that the model updates, such as a key-value cache."""

import mmap
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_same, strict

import stepwell
from stepwell.runtime.overlaps import overlap


def append(cache, rows, new):
    return cache.index_copy_(1, rows, new).sum(1)


def twice(cache, rows, new):
    between = append(cache, rows, new)
    return between, cache.index_add_(1, rows - 1, new * between[:, None]).sum(1)


def old_value_afterwards(cache, rows, new):
    old = cache.clone()
    return old * append(cache, rows, new)[:, None]


def old_value_in_a_later_kernel(cache, rows, new):
    before = cache.sum(-1, keepdim=True)
    return cache.index_copy_(1, rows, new) * before


def slices(cache, rows, new):
    cache[:, 1:4:2] = new
    cache[:, -1] += 1
    return cache


def check_of_the_new_value(cache, rows, new):
    return new[(append(cache, rows, new) > 0).long()]


def size_from_data(cache, rows, new):
    return append(cache, rows, new), new[new > 0]


def arguments():
    return torch.randn(2, 5, 19), torch.tensor([3, 1]), torch.randn(2, 2, 19)


def check_update(compiled, function, cache, *rest):
    twin, version = cache.clone(), cache._version
    assert_same((compiled(cache, *rest), cache), (function(twin, *rest), twin))
    assert cache._version > version


@pytest.mark.parametrize(
    ("function", "is_in_place"),
    [
        (twice, True),
        (slices, True),
        (size_from_data, True),
        (old_value_afterwards, False),
        (old_value_in_a_later_kernel, False),
        (check_of_the_new_value, False),
    ],
)
def test_updates_equal_eagers(function, is_in_place):
    program = stepwell.compile(function, arguments())
    assert bool(program._artifact.main.overwrites) == is_in_place
    for compiled in (program, strict(function)):
        check_update(compiled, function, *arguments())


def test_a_scatter_spares_an_intermediate_whose_reader_joins_a_later_kernel():
    def function(x, rows, new):
        return old_value_in_a_later_kernel(x.cumsum(1), rows, new)

    given = arguments()
    assert_same(stepwell.compile(function, given)(*given), function(*given))


def untouched():
    """A cache with a fresh page for each row, and a function that lists the pages that have been read or written."""
    memory = mmap.mmap(-1, 64 * mmap.PAGESIZE)
    cache = torch.frombuffer(memory, dtype=torch.float32).view(1, 64, -1)

    def pages():
        with open("/proc/self/pagemap", "rb") as table:
            table.seek(cache.data_ptr() // mmap.PAGESIZE * 8)
            return np.flatnonzero(np.frombuffer(table.read(64 * 8), np.int64) < 0).tolist()

    return cache, pages


@pytest.mark.parametrize("how", ["program", "numpy", "saved", "backend"])
def test_only_the_rows_written_are_touched(how):
    def write(cache, rows, new):
        cache[:, rows] = new
        cache[:, new.shape[1] + 7 : new.shape[1] + 8] = 2

    (cache, pages), rows = untouched(), torch.tensor([40, 3])
    given = cache, rows, torch.ones(1, 2, cache.shape[2])
    count = torch.export.Dim("count", max=9)
    compiled = (
        strict(write, dynamic=True)
        if how == "backend"
        else stepwell.compile(write, given, dynamic_shapes=(None, {0: count}, {1: count}))
    )
    compiled = pickle.loads(pickle.dumps(compiled)) if how == "saved" else compiled
    compiled(*(x.numpy() if how == "numpy" else x for x in given))
    assert pages() == [3, 9, 40]
    assert cache.sum(2).nonzero()[:, 1].tolist() == [3, 9, 40]


def test_a_failed_check_writes_nothing():
    def both(keys, values, rows, new):
        keys.index_copy_(1, rows, new)
        values.index_copy_(1, rows + 1, keys[:, :2])

    keys, rows, new = arguments()
    values, before = keys.clone(), keys.clone()
    program = stepwell.compile(both, (keys, values, rows, new))
    assert len(program._artifact.main.overwrites) == 2
    for compiled in (program, strict(both)):
        with pytest.raises(IndexError):
            compiled(keys, values, rows + 1, new)
        assert torch.equal(keys, before) and torch.equal(values, before)


def test_strided_and_overlapping_arguments():
    _, rows, new = arguments()
    program = stepwell.compile(append, arguments())
    for compiled in (program, strict(append)):
        for cache in (torch.randn(2, 5, 38)[..., ::2], torch.randn(5, 2, 19).transpose(0, 1)):
            check_update(compiled, append, cache, rows, new)

    def shift(cache, rows, new):
        cache.index_copy_(0, rows, new)

    compiled, cache = strict(shift), torch.arange(4.0)
    compiled(cache.clone(), rows := torch.tensor([1, 2]), torch.ones(2))
    compiled(cache, rows, cache[:2])
    assert cache.tolist() == [0, 0, 1, 3]


def test_state_is_updated_in_place_but_not_by_a_profile():
    class Log(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(2))

        def forward(self, at):
            self.rows.index_copy_(0, at, at + 1.0)
            at.add_(1)
            return self.rows

    at = torch.tensor([0])
    program = stepwell.compile(Log(), (at.clone(),))
    program.profile(at)
    assert program._artifact.main.overwrites
    assert [result.tolist() for result in (program(at), program(at))] == [[1, 0], [1, 2]]


def test_overlaps():
    spans = [(0, 100), (10, 20), (30, 40), (50, 50), (100, 101)]
    assert [overlap(spans, [number]) for number in range(5)] == [(0, 1), (1, 0), (2, 0), None, None]
