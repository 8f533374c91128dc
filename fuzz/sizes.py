"""The sizes that the sweep gives a family's dimensions: one is swept, and the seed picks the others."""

import math

from fuzz.variants import VARIANTS

FEW = ("batch", "heads")  # dimensions that stay small while another is swept
SIDES = ("height", "width", "side")  # of images. Each pixel costs a whole window, so on a GPU they stay short too.
LONGEST_SIDE = 20
GPU_TILES = (16, 32, 64, 128)
MOST_WORK = 1 << 20  # the product of a GPU case's sizes, which an emulator runs in about a second


def _largest_on_cpu(variant):
    """Just past two vectors."""
    return 2 * VARIANTS[variant].core.lanes("f32") + 2


def swept_on_cpu(variant):
    return tuple(range(1, _largest_on_cpu(variant) + 1))


def others_on_cpu(choose, dimensions, variant):
    most = _largest_on_cpu(variant)
    return {name: choose.randint(1, 3 if name in FEW else choose.choice((4, most, most))) for name in dimensions}


def _near(choose, tile):
    """A size at the edge of a tile. Steps of 8 keep rows aligned, which vector and asynchronous copies need."""
    return tile + choose.choice((-8, -1, 0, 0, 1, 1, 8))


def swept_on_gpu(choose):
    """A tiny size, one at the edge of each tile, and one beyond them all."""
    beyond = choose.randint(GPU_TILES[-1] + 9, 2 * GPU_TILES[-1] + 9)
    return (choose.randint(1, 7), *(_near(choose, tile) for tile in GPU_TILES), beyond)


def others_on_gpu(choose, dimensions, swept_size):
    """Sizes of every kind, of which the largest are then cut until the case is small enough to emulate."""

    def size_of(name):
        if name in FEW or name in SIDES:
            return choose.randint(1, 3 if name in FEW else LONGEST_SIDE)
        near = _near(choose, choose.choice(GPU_TILES))
        return choose.choice((choose.randint(1, 4), choose.randint(5, 40), 8 * choose.randint(1, 12), near, near))

    sizes = {name: size_of(name) for name in dimensions}
    while swept_size * math.prod(sizes.values()) > MOST_WORK and max(sizes.values(), default=1) > 1:
        largest = max(sizes, key=sizes.get)
        sizes[largest] = -(-sizes[largest] // 2)
    return sizes
