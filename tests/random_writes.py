"""Seeded programs that write to arrays through views, under branches and in loops, and read old values in between."""

import random

import jax
import jax.numpy as jnp
import torch
from jax import lax

SHAPE = (4, 6, 10)


def _random_view(choose, x):
    for _ in range(choose.randrange(4)):
        dim, kind = choose.randrange(x.ndim), choose.choice(["slice", "select", "permute", "flatten", "split"])
        size = x.shape[dim]
        if kind == "slice":
            start = choose.randrange(size)
            x = x[(slice(None),) * dim + (slice(start, choose.randint(start + 1, size), choose.choice([1, 1, 2])),)]
        elif kind == "select" and x.ndim > 1:
            x = x.select(dim, choose.randrange(-size, size))
        elif kind == "permute":
            x = x.permute(choose.sample(range(x.ndim), x.ndim))
        elif kind == "flatten" and dim and x.stride(dim - 1) == x.stride(dim) * size:
            x = x.flatten(dim - 1, dim)
        elif kind == "split" and size % 2 == 0:
            x = x.unflatten(dim, (2, size // 2))
    return x


def torch_program(seed):
    """A function of two arrays of `SHAPE` that it changes, and of some positions. Its arithmetic is exact."""

    def program(a, b, positions):
        choose, kept = random.Random(seed), []
        for step in range(4):
            view, other = (_random_view(choose, choose.choice([a, a, b])) for _ in range(2))
            dim, value = choose.randrange(view.ndim), other.sum() % 7 + step
            rows = (positions[0] + torch.arange(min(2, view.shape[dim]))) % view.shape[dim]
            kept.append(_random_view(choose, choose.choice([a, b])).clone())
            new = view.index_select(dim, rows).flip(dim) + value
            # PyTorch cannot trace the other kinds through a transposition of a whole array.
            kind = choose.randrange(6) if view.numel() < a.numel() else choose.choice([2, 5])
            if kind == 0:
                view.copy_(view.flip(dim) + value)
            elif kind == 1:
                view += value
            elif kind == 2:
                view[(slice(None),) * dim + (rows,)] = new
            elif kind == 3:
                view.index_add_(dim, rows // 2, new)
            elif kind == 4:
                view.scatter_add_(dim, new.long() % view.shape[dim], new)
            else:
                view[positions[1:] % view.shape[0]] = value
        return [old + _random_view(choose, a).sum() for old in choose.sample(kept, 2)]

    return program


def _read(choose, arrays, i):
    return choose.choice(arrays)[(i + choose.randrange(4)) % 4, (i * 3 + choose.randrange(6)) % 6]


def _block(seed, depth, arrays, i):
    """Some statements on a list of arrays. A seed of its own gives the same ones however often JAX traces them."""
    choose, arrays, old = random.Random(seed), list(arrays), arrays
    for _ in range(choose.randint(1, 2) + (depth == 2)):
        kind, number, seeds = choose.randrange(11 if depth else 6), choose.randrange(2), choose.sample(range(10**6), 3)
        row, target = _read(choose, choose.choice([arrays, old]), i), arrays[number]
        key = row.sum().astype(int)
        bodies = [lambda arrays, j=i, seed=seed: _block(seed, depth - 1, arrays, j) for seed in seeds]
        if kind == 0:
            arrays[number] = target.at[key % 5, i % 6].set(row % 9 + 1)  # one in five is out of range
        elif kind == 1:
            arrays[number] = target.at[i % 4, :, key % 10].add(row[:6] % 3)
        elif kind == 2:
            arrays[number] = lax.dynamic_update_slice(target, (row % 5).reshape(1, 2, 5), (i, key % 6, key % 7))
        elif kind == 3:
            flags = choose.choice([row[:4, None, None], row[:6, None], row]) % 2 == 0
            arrays[number] = jnp.where(flags, target.at[:, key % 6, 2:5].add(1), target)
        elif kind == 4:
            arrays[number] = choose.choice([(target + 1) % 11, old[0], arrays[1 - number]])
        elif kind == 5:
            arrays.reverse()
        elif kind in (6, 7):
            arrays = lax.cond(key % 2 == 0, bodies[0], choose.choice([bodies[1], lambda arrays: arrays]), arrays)
        elif kind == 8:
            arrays = lax.switch(key % 3, [bodies[0], lambda arrays: arrays, bodies[1]], arrays)
        else:
            arrays = lax.fori_loop(0, choose.choice([3, key % 3]), lambda j, x: bodies[0](x, i + j), arrays)
    return arrays


def jax_program(seed):
    """A function of two arrays of `SHAPE`, or with an odd seed of two batches of those."""

    def program(a, b):
        start = [a + 1, b]
        end = lax.fori_loop(0, 4, lambda i, arrays: _block(seed, 2, arrays, i), start)
        return end, _read(random.Random(seed), start, end[0][0, 0, 0].astype(int))

    return jax.vmap(program) if seed % 2 else program
