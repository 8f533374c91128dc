"""A loop that writes a few elements of a table in each iteration never passes over the whole table."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax_helpers import check, normal

LENGTH = 1201


def under_a_branch(x, i, table):
    return lax.cond(x[i] > 0, lambda: table.at[i].set(x[i]), lambda: table)


def under_a_switch(x, i, table):
    ways = [lambda: table, lambda: table.at[i // 2].add(x[i]), lambda: lax.dynamic_update_slice(table, x[:3], [i])]
    return lax.switch((x[i] > 0).astype(int) + (x[i] > 1), ways)


def in_a_loop_under_a_branch(x, i, table):
    def spread():
        return lax.fori_loop(0, 3, lambda j, table: under_a_branch(x, i + j, table).at[i].add(1), table)

    return lax.cond(table[i] < 1, spread, lambda: table)


def selected(x, i, table):
    return jnp.where(x[i] > 0, table.at[i].set(1), table.at[i - 1].add(x[i]))


def swapped(x, i, table):
    other = i * 7 % LENGTH
    return table.at[i].set(table[other]).at[other].set(table[i])


def old_beside_new(x, i, table):
    new = table.at[i].set(x[i])
    return new.at[i + 1].add(new[i - 1] * table[i])


def filled_by(step):
    return lambda x: lax.fori_loop(0, LENGTH, lambda i, table: step(x, i, table), x / 4)


def check_one_pass(function, x, tables=1):
    """The results are the only tables, and only the kernels that start them have their size."""
    program = check(function, x)
    sizes = [math.prod(int(n or 1) for n in launch.loops.split("x")) for launch in program._artifact.main.launches]
    assert sum(size >= LENGTH for size in sizes) == tables
    assert program.memory(x).arena < x.nbytes / 2


@pytest.mark.parametrize(
    "step", [under_a_branch, under_a_switch, in_a_loop_under_a_branch, selected, swapped, old_beside_new]
)
def test_a_loop_writes_in_place(step):
    check_one_pass(filled_by(step), normal(LENGTH))


@pytest.mark.parametrize("step", [under_a_branch, under_a_switch, swapped])
def test_a_loop_writes_in_place_under_vmap(step):
    check_one_pass(jax.vmap(filled_by(step)), normal(3, LENGTH))


def test_two_tables_share_a_batched_condition():
    def split(x):
        def step(i, state):
            high, low, n = state
            return lax.cond(x[i] > 0, lambda: (high.at[n].set(x[i]), low, n + 1), lambda: (high, low.at[i].add(1), n))

        return lax.fori_loop(0, LENGTH, step, (x / 4, x / 2, 0))

    check_one_pass(jax.vmap(split), normal(3, LENGTH), tables=2)


def test_rows_of_a_batch_stop_at_different_iterations():
    def fill(x):
        def step(state):
            return state[0] + 1, state[1].at[state[0]].add(1)

        return lax.while_loop(lambda state: state[0] < 99 * x[0] ** 2, step, (0, x / 4))[1]

    check_one_pass(jax.vmap(fill), normal(3, LENGTH))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_table_is_added_to_in_place(dtype):
    check_one_pass(filled_by(lambda x, i, table: table.at[i // 2].add(x[i])), normal(LENGTH).astype(dtype))


def test_a_profile_still_times_the_kernels_of_a_loop():
    program = check(filled_by(under_a_branch), x := normal(LENGTH))
    assert all(kernel.seconds > 0 for kernel in program.profile(x).kernels)
