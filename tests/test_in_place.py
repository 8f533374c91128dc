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


def flat_view(cache, rows, new):
    cache.view(-1, 8)[rows * (cache.shape[2] // 8)] = new


def layer(cache, rows, new):
    cache.view(2, 32, -1)[1][rows % 32, :8] = new


def transposed(cache, rows, new):
    cache.transpose(1, 2)[0, 3:11, rows] += new.T


def added_through_a_transposition(cache, rows, new):
    cache.transpose(1, 2).index_add_(2, rows, new.repeat(1, cache.shape[2] // 8).T[None])


def apart(cache, rows, new):
    cache.view(64, 4, -1)[rows, :, rows] = new[:, :4]


def added_to_a_slice(cache, rows, new):
    cache[:, 3:41:37, 5:13] += new


def halves(cache, rows, new):
    keys, values = cache[0, :, :8].chunk(2)
    keys.index_copy_(0, rows[1:], new[:1])
    values[8] = keys[3] * 2


def open_position(cache, rows, new):
    for number, position in enumerate(rows.tolist()):
        torch._check(position >= 0)
        torch._check(position < 64)
        cache.narrow(1, position, 1)[..., :8].copy_(new[number])


def old_row_beside_the_new(cache, rows, new):
    old = cache[0, rows, :8].clone()
    cache[0, rows, :8] = new
    return old + cache[0, rows.flip(0), :8]


def returned_view(cache, rows, new):
    flat_view(cache, rows, new)
    return cache[0, 3]


@pytest.mark.parametrize("how", ["program", "backend"])
@pytest.mark.parametrize(
    "write",
    [
        flat_view,
        layer,
        transposed,
        added_through_a_transposition,
        apart,
        added_to_a_slice,
        halves,
        open_position,
        old_row_beside_the_new,
        returned_view,
    ],
)
def test_a_write_through_a_view_touches_only_its_rows(write, how):
    (cache, pages), (twin, twins_pages), rest = untouched(), untouched(), (torch.tensor([40, 3]), torch.randn(2, 8))
    compiled = strict(write) if how == "backend" else stepwell.compile(write, (cache, *rest))
    results = compiled(cache, *rest), write(twin, *rest)
    assert pages() == twins_pages()
    assert_same(*zip(results, (cache, twin)))


def test_an_integer_argument_is_an_open_position():
    def write(cache, position, new):
        cache[0, position : position + 2, 1:9] += new

    (cache, pages), compiled = untouched(), strict(write, dynamic=True)
    for position in (7, 30):
        compiled(cache, position, torch.ones(2, 8))
    assert pages() == [7, 8, 30, 31]
    assert cache.sum(2).nonzero()[:, 1].tolist() == [7, 8, 30, 31] and cache.sum() == 32


def test_a_returned_view_stays_one_and_a_copy_stays_apart():
    def write(cache, rows, new):
        cache.view(10, 19)[rows] = new[0]
        return cache[1], cache.clone()

    cache, *rest = arguments()
    view, copy = strict(write)(cache, *rest)
    assert torch.equal(copy, cache)
    cache.zero_()
    assert not view.any() and copy.any()


def test_a_branch_writes_in_place_unless_a_check_follows():
    def write(cache, rows, new):
        cache.copy_(torch.cond(new.sum() > 0, lambda: cache.index_copy(1, rows, new), lambda: cache.clone()))

    def write_and_check(cache, rows, new):
        write(cache, rows, new)
        return new[(cache[0, 3, 0] > 1e6).long().view(1) + 2]

    cache, rows, new = arguments()
    program = stepwell.compile(write, (cache, rows, new))
    assert program._artifact.main.overwrites and program.memory(cache, rows, new).arena < cache.nbytes
    for sign in (1, -1):
        check_update(program, write, cache, rows, sign * new.abs())
    before = cache.clone()
    for failing, given in ((program, rows + 2), (stepwell.compile(write_and_check, (cache, rows, new)), rows)):
        with pytest.raises(IndexError):
            failing(cache, given, new.abs() + 1)
        assert torch.equal(cache, before)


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
