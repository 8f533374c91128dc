"""A small instance of each family in timm. A family is one of its modules."""

import copy
import inspect
import re

import timm
import torch
from torch import nn

from conformance.zoo.instances import enliven, first_that_runs, require_small

SMALL_WORDS = "test zepto atto femto pico nano xxs xs tiny mini _ti lite 0?(25|35|50)$ 0$ small _t _s base".split()
KEPT_BLOCKS = 2
SIDES = 96, 128
LARGEST_SIDE = 512  # a model that is made for larger images is made for half this side instead


def names():
    return sorted(timm.list_modules())


def _smallness(name):
    return next((rank for rank, word in enumerate(SMALL_WORDS) if re.search(word, name)), len(SMALL_WORDS))


def _shortened(model):
    """A copy of a model without the later blocks of each run of equal ones."""
    model = copy.deepcopy(model)
    for blocks in list(model.modules()):
        if isinstance(blocks, nn.Sequential | nn.ModuleList):
            shapes = [[parameter.shape for parameter in block.parameters()] for block in blocks]
            while len(blocks) > KEPT_BLOCKS and shapes[-1] and shapes[-1] == shapes[-2]:
                del blocks[-1], shapes[-1]
    return model


def instance(family):
    name = min(timm.list_models(module=family), key=_smallness)
    settings = timm.get_pretrained_cfg(name)
    (channels, *size), options = settings.input_size, {}
    if settings.fixed_input_size and max(size) > LARGEST_SIDE:
        size = options["img_size"] = (LARGEST_SIDE // 2,) * 2
    require_small(lambda: _shortened(timm.create_model(name, **options)))
    whole = enliven(timm.create_model(name, **options))
    argument = next(iter(inspect.signature(whole.forward).parameters))
    sizes = [(size, size)] if settings.fixed_input_size else [[(s, s) for s in SIDES], (size, size)]
    candidates = [[{argument: torch.randn(2 + n, channels, *each)} for n, each in enumerate(pair)] for pair in sizes]
    try:
        return first_that_runs(_shortened(whole), candidates)
    except Exception:  # its code counts its blocks
        return first_that_runs(whole, candidates)
