import pytest
import torch
from helpers import assert_same, strict

import stepwell


def masks(x):
    rows, columns = x[:, 0] > 0, x[0] > 0
    kept = x[rows]
    return x[x > 0].sum(), kept @ kept.T, kept[:2], x[:, columns], x.relu().nonzero(), x.masked_select(columns)


def updates(x):
    rows, positive = x[:, 0] > 0, x > 0
    a, b, c = x.clone(), x.clone(), x.clone()
    a[positive] = x[positive].exp()
    b[rows] = x[0]
    c[rows, 1] = 7.0
    return a, b, c, x.masked_scatter(positive, x * 2), torch.nonzero_static(positive, size=9)


def counts(x):
    whole = (x * 2).long().abs()
    return (
        torch.unique(whole, return_inverse=True, return_counts=True),
        torch.unique_consecutive(whole, return_counts=True),
        x.repeat_interleave(whole[:, 0], 0),
        torch.bincount(whole[0], minlength=2),
        x.unique(),
    )


def numbers(x):
    last = (x > 0).sum().item()
    torch._check(last >= 0)
    return x.flatten()[:last], torch.arange(last) * 2, x.flatten()[3 - last :], x.narrow(1, last % 3 - 2, 1), last


@pytest.mark.parametrize("function", [masks, updates, counts, numbers])
def test_sizes_that_depend_on_data(function):
    x, open_rows = torch.randn(5, 3), ({0: torch.export.Dim("rows")},)
    programs = [stepwell.compile(function, (x,), opt_level=level, dynamic_shapes=open_rows) for level in (0, 2)]
    for case in (x, -x.abs(), x.abs(), torch.randn(3000 if function is not masks else 300, 3), x[:1]):
        for program in programs:
            assert_same(program(case), function(case))
    backend = strict(function)
    for case in (x, -x.abs()):
        assert_same(backend(case), function(case))


def test_earlier_tensor_is_viewed_in_measured_sizes():
    def function(x, shape):
        returned, updated, kept = x.cumsum(0), x.cumprod(0), x.flip(0).cumsum(0)
        rows, columns = shape.tolist()
        torch._check(rows > 0)
        torch._check(rows * columns == 120)
        updated = updated.view(rows, columns).index_put((shape[:1] - 1,), x[:columns].view(1, columns))
        return returned.view(rows, columns), updated.sum(0) + kept.sum()

    x = torch.rand(120)
    for level in (0, 2):
        program = stepwell.compile(function, (x, torch.tensor([3, 40])), opt_level=level)
        for shape in map(torch.tensor, ([3, 40], [1, 120], [60, 2])):
            assert_same(program(x, shape), function(x, shape))


def test_bincount_checks_its_weights_and_bins():
    bins, weights = torch.tensor([1, 2]), torch.rand(2)
    shapes = ({0: torch.export.Dim("bins")}, {0: torch.export.Dim("weights")})
    program = stepwell.compile(lambda i, w: torch.bincount(i, w), (bins, weights), dynamic_shapes=shapes)
    assert_same(program(bins, weights), torch.bincount(bins, weights))
    for bad in ((bins, torch.rand(3)), (torch.tensor([1, 2**63 - 1]), weights)):
        with pytest.raises(RuntimeError):
            program(*bad)


def test_selecting_more_elements_than_the_tensor_has():
    x, mask = torch.randn(4), torch.ones(3, 4, dtype=torch.bool)
    with pytest.raises(stepwell.UnsupportedError, match="broadcast to its mask"):
        stepwell.compile(torch.masked_select, (x, mask))
    program = stepwell.compile(lambda x, mask: x.expand_as(mask).masked_select(mask), (x, mask))
    assert_same(program(x, mask), x.repeat(3))


def test_float_read_from_a_tensor():
    x = torch.randn(4)
    assert_same(stepwell.compile(lambda x: x * x.max().item(), (x,))(x), x * x.max())
    with pytest.raises(stepwell.UnsupportedError, match="returns a Python float"):
        stepwell.compile(lambda x: x.max().item(), (x,))


def test_size_passes_through_an_operator_in_pytorch():
    def function(x):
        kept = x[x > 0]
        return torch.special.bessel_j0(x).sum() * torch.ones(kept.shape[0])

    x = torch.randn(20)
    with pytest.warns(UserWarning, match="bessel_j0"):
        assert_same(torch.compile(function, backend="stepwell", fullgraph=True)(x), function(x))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda n: torch.ones(n.item()), -1),
        (lambda n: torch.ones(n.item(), n.item(), n.item(), n.item()) * 2, 2**16),
        (lambda n: torch.arange(5.0)[n.item()], 5),
        (lambda n: torch.zeros(3).index_put((torch.arange(3) < n,), torch.ones(2)), 3),
    ],
)
def test_bad_size_from_data_is_an_error(function, bad):
    program = stepwell.compile(function, (torch.tensor(2),))
    with pytest.raises(RuntimeError):
        program(torch.tensor(bad))
    assert_same(program(torch.tensor(2)), function(torch.tensor(2)))


def test_mask_of_a_masked_tensor_and_median_of_nothing():
    def function(x):
        rows = x[x[:, 0] > 0]
        kept = rows[rows > 0.5]  # tracing bounds its length by a number beyond 64 bits
        return kept, kept.median(), kept.long().nanmedian()

    x = torch.randn(9, 4)
    program = stepwell.compile(function, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    for case in (x, x.abs(), -x.abs(), x[:0]):
        assert_same(program(case), function(case))


def test_number_read_by_pytorch_is_held_to_what_tracing_assumed():
    def function(x, lengths, three):
        torch._check(three.item() == 3)
        return [part.sum(0) * three.item() for part in x.split(lengths.tolist())]

    compiled, x = strict(function), torch.randn(6, 3)
    for lengths, three in (([-1, 7, 0], 3), ([1, 6, 0], 3), ([1, 2, 3], 4)):
        with pytest.raises(RuntimeError):
            compiled(x, torch.tensor(lengths), torch.tensor(three))
    good = (x, torch.tensor([2, 0, 4]), torch.tensor(3))
    assert_same(compiled(*good), function(*good))
