"""Writes in place and selections, beside eager PyTorch or XLA: `python -m benchmarks.updates [WORD...]`.

Each runs at two sizes, of which the second is ten times the first. Words choose the cases that have one in their name.
"""

import functools
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

import stepwell
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds

ROUNDS, SECONDS = 3, 0.1
CACHE_ROWS, LOOP_STEPS, VALUES = 8192, 50_000, 1_000_000


def flat_rows(cache, slots, new):
    cache.view(-1, 64)[slots] = new[:, 0]


def layer_rows(cache, slots, new):
    cache.view(4, -1, 16, 64)[2][slots] = new


def transposed_rows(cache, slots, new):
    cache.transpose(0, 1)[:, slots] = new.transpose(0, 1)


def added_to_a_slice(cache, slots, new):
    cache[50:52, 3:9] += new[:, :6]


def slice_at_an_open_position(cache, slots, new):
    position = slots[0].item()
    torch._check(position >= 0)
    torch._check(position + 2 <= cache.shape[0])
    cache.narrow(0, position, 2).copy_(new)


def cache_write(write, scale):
    cache, rest = torch.randn(CACHE_ROWS * scale, 16, 64), (torch.tensor([50, 900]), torch.randn(2, 16, 64))
    backend = torch.compile(write, backend="stepwell", fullgraph=True, dynamic=False, options={"strict": True})
    rivals = {"torch.compile": backend, "stepwell.compile": stepwell.compile(write, (cache, *rest))}
    for compiled in rivals.values():
        expected = cache.clone()
        compiled(cache, *rest), write(expected, *rest)
        verify(write, torch.equal(cache, expected))
    return {name: functools.partial(call, cache, *rest) for name, call in ({"eager": write} | rivals).items()}


def under_a_branch(x):
    def step(i, table):
        return lax.cond(x[i] > 0, lambda: table.at[i].set(x[i]), lambda: table)

    return lax.fori_loop(0, len(x), step, jnp.zeros_like(x))


def under_a_switch(x):
    def step(i, table):
        ways = [lambda: table, lambda: table.at[i // 2].add(x[i]), lambda: table.at[i].set(1.0)]
        return lax.switch((x[i] > 0).astype(int) + (x[i] > 1), ways)

    return lax.fori_loop(0, len(x), step, jnp.zeros_like(x))


def in_nested_loops(x):
    x = x.reshape(-1, 10)

    def fill_row(i, table):
        return lax.fori_loop(0, 10, lambda j, table: table.at[i, j].set(x[i, j] + table[i - 1, j]), table)

    return lax.fori_loop(0, len(x), fill_row, jnp.zeros_like(x))


def under_vmap(x):
    def fill(row):
        return lax.fori_loop(0, len(row), lambda i, table: table.at[i].add(row[i]), jnp.ones_like(row))

    return jax.vmap(fill)(x.reshape(4, -1))


def stacked_under_vmap(x):
    return jax.vmap(lambda row: lax.scan(lambda top, item: (jnp.maximum(top, item),) * 2, 0.0, row))(x.reshape(4, -1))


def jax_top_10(x):
    return lax.top_k(x, 10)


def jax_function(function, size, scale):
    x, jitted = jnp.asarray(np.random.default_rng(0).standard_normal(size * scale), "float32"), jax.jit(function)
    program = stepwell.compile(jitted, (x,))
    verify(function, all(map(np.array_equal, jax.tree.leaves(program(x)), jax.tree.leaves(jitted(x)))))
    return {"XLA": lambda: jax.block_until_ready(jitted(x)), "stepwell.compile": lambda: program(x)}


SELECTIONS = {
    "topk(10)": lambda x: x.topk(10).values,
    "topk(50000)": lambda x: x.topk(50_000).values,
    "topk(10) of rows of 1000": lambda x: x.view(-1, 1000).topk(10).values,
    "topk(2) of rows of 8": lambda x: x.view(-1, 8).topk(2).values,
    "median": lambda x: x.median(),
    "nanmedian": lambda x: x.nanmedian(),
    "median of columns": lambda x: x.view(1000, -1).median(0).values,
    "median of rows of 25": lambda x: x.view(-1, 25).median(1).values,
    "kthvalue": lambda x: x.kthvalue(len(x) // 3).values,
}
ORDERS = {
    "random": torch.randn,
    "uniform": torch.rand,
    "sorted": lambda size: torch.randn(size).sort().values,
    "reversed": lambda size: torch.randn(size).sort(descending=True).values,
    "equal": torch.ones,
}


def selection(function, order, scale):
    x = order(VALUES * scale)
    program = stepwell.compile(function, (x,))
    verify(function, torch.equal(program(x), function(x)))
    return {"eager": lambda: function(x), "stepwell.compile": lambda: program(x)}


def verify(function, is_right):
    if not is_right:
        raise SystemExit(f"the result of {function.__name__} is wrong")


def cases():
    """Each case's name, and a function from a scale to its rivals, of which the first is the framework."""
    for write in (flat_rows, layer_rows, transposed_rows, added_to_a_slice, slice_at_an_open_position):
        yield f"cache: {write.__name__}", functools.partial(cache_write, write)
    for loop in (under_a_branch, in_nested_loops, under_vmap, stacked_under_vmap):
        yield f"loop: {loop.__name__}", functools.partial(jax_function, loop, LOOP_STEPS)
    # Here XLA copies the table in each step, and would take most of a minute for one call at the larger size.
    yield "loop: under_a_switch", functools.partial(jax_function, under_a_switch, LOOP_STEPS // 10)
    yield "selection: lax.top_k(10)", functools.partial(jax_function, jax_top_10, VALUES)
    for name, function in SELECTIONS.items():
        for order in ORDERS if name in ("topk(10)", "median") else ["random"]:
            yield f"selection: {name}, {order}", functools.partial(selection, function, ORDERS[order])


def measure(name, prepare, scale):
    rivals = {rival: functools.partial(median_seconds, call, SECONDS) for rival, call in prepare(scale).items()}
    (framework, theirs), *ours = ((n, 1e3 * statistics.median(t)) for n, t in interleave(rivals, ROUNDS)[0].items())
    return [
        [name.replace("_", " "), f"{scale}x", framework, f"{theirs:.3f}", way, f"{time:.3f}", f"{time / theirs:.2f}"]
        for way, time in ours
    ]


if __name__ == "__main__":
    torch.manual_seed(0)
    chosen = [(name, prepare) for name, prepare in cases() if any(word in name for word in sys.argv[1:] or [""])]
    rows = [row for name, prepare in chosen for scale in (1, 10) for row in measure(name, prepare, scale)]
    print(table(["Case", "Size", "Beside", "Its time (ms)", "Through", "Stepwell (ms)", "Ratio of times"], rows))
