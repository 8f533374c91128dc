"""Seeded random programs, of the operators and the awkward shapes on which the passes interact."""

import math
import random

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 31, 33)
LARGE = (48, 64, 67, 130, 257)
MOST_ELEMENTS = 60_000


class RandomProgram(torch.nn.Module):
    """Each step is a function of an earlier value, and perhaps of a second one or of new weights."""

    def __init__(self, seed, steps=10):
        super().__init__()
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.weights, self.steps = torch.nn.ParameterList(), []
        self.inputs = (torch.randn([self.size() for _ in range(self.random.choice((2, 3, 4, 4)))]),)
        while self.inputs[0].numel() > MOST_ELEMENTS:
            self.inputs = (self.inputs[0][0].clone(),)
        values = list(self.inputs)
        while len(self.steps) < steps:
            source = len(values) - 1 if self.random.random() < 0.8 else self.random.randrange(len(values))
            x = values[source]
            other = self.random.choice([n for n, value in enumerate(values) if value.shape == x.shape])
            step = self.random.choice(STEPS)(self, x)
            with torch.no_grad():
                result = step and step(x, values[other])
            if step and result.ndim and 0 < result.numel() <= MOST_ELEMENTS and 1e-2 < result.abs().max() < 1e3:
                self.steps.append((step, source, other))
                values.append(result)
        self.results = sorted({len(values) - 1, self.random.randrange(len(values))})

    def forward(self, x):
        values = [x]
        for step, source, other in self.steps:
            values.append(step(values[source], values[other]))
        return tuple(values[number] for number in self.results)

    def size(self):
        return self.random.choice(LARGE if self.random.random() < 0.12 else SIZES)

    def weight(self, *shape, fan=1):
        self.weights.append(torch.randn(shape) / math.sqrt(fan))
        number = len(self.weights) - 1
        return lambda: self.weights[number]

    def dim(self, x):
        return self.random.randrange(x.ndim)


def _unary(p, x):
    function = p.random.choice(
        (F.relu, F.gelu, F.silu, torch.tanh, torch.sigmoid, F.hardswish, lambda x: (x * x + 1).log())
    )
    return lambda x, y: function(x)


def _binary(p, x):
    return p.random.choice((torch.add, torch.mul, torch.maximum, lambda x, y: torch.where(x > 0, x, x * y)))


def _broadcast(p, x):
    w = p.weight(*(p.random.choice((1, size)) for size in x.shape))
    return lambda x, y: x * w() + 0.5


def _permute(p, x):
    order = p.random.sample(range(x.ndim), x.ndim)
    return lambda x, y: x.permute(order)


def _reshape(p, x):
    dim = p.dim(x)
    if p.random.random() < 0.5 or x.ndim > 4:
        return lambda x, y: x.flatten(max(dim - 1, 0), dim)
    factor = p.random.choice([n for n in range(1, x.shape[dim] + 1) if x.shape[dim] % n == 0])
    return lambda x, y: x.unflatten(dim, (factor, -1))


def _slice(p, x):
    dim = p.dim(x)
    start, step = p.random.randrange(x.shape[dim]), p.random.choice((1, 1, 2, 3))
    part = slice(start // 2, p.random.choice((None, start + 1, -1)), step)
    return lambda x, y: x[(slice(None),) * dim + (part,)]


def _rearrange(p, x):
    dim, amounts = (
        p.dim(x),
        [p.random.randrange(-1, 4) if size > 2 else 1 for size in x.shape[:-3:-1] for _ in range(2)],
    )
    indices = torch.randint(x.shape[dim], (p.size(),))
    return p.random.choice(
        (
            lambda x, y: torch.cat([x, -y, x * y], dim),
            lambda x, y: torch.stack([x, y], dim),
            lambda x, y: F.pad(x, amounts, value=0.25),
            lambda x, y: F.pad(x, amounts),
            lambda x, y: x.flip(dim),
            lambda x, y: x.roll(2, dim),
            lambda x, y: x.index_select(dim, indices),
            lambda x, y: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
        )
    )


def _reduce(p, x):
    dims, keep = sorted({p.dim(x), p.dim(x)}), p.random.random() < 0.5
    return p.random.choice(
        (
            lambda x, y: x.mean(dims, keep) + x.amax(dims, keep),
            lambda x, y: x - x.amin(dims, True),
            lambda x, y: (x * y).abs().sum(dims, keep),
            lambda x, y: x.softmax(dims[0]),
            lambda x, y: x.log_softmax(-1),
            lambda x, y: x.abs().cumsum(dims[0]),
            lambda x, y: F.layer_norm(x, x.shape[dims[0] :], eps=0.1),
        )
    )


def _linear(p, x):
    size = p.size()
    w, b = p.weight(size, x.shape[-1], fan=x.shape[-1]), p.weight(size)
    return lambda x, y: F.linear(x, w(), b())


def _products(p, x):
    if x.ndim > 1:
        return p.random.choice((lambda x, y: x @ y.mT / x.shape[-1], lambda x, y: x.mT @ y / x.shape[-2]))
    return None


def _convolution(p, x):
    if not 3 <= x.ndim <= 5:
        return None
    choose, channels = p.random.choice, x.shape[1]
    groups = choose([1, channels, choose([n for n in range(1, channels + 1) if channels % n == 0])])
    outputs = groups * (p.size() if groups == 1 else choose((1, 1, 2, 5)))
    window, stride, dilation = (
        [choose(options) for _ in x.shape[2:]] for options in ((1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 1, 2))
    )
    padding = [
        max(choose((0, 1, 2)), (d * (k - 1) + 2 - size) // 2) for k, d, size in zip(window, dilation, x.shape[2:])
    ]
    w, b = p.weight(outputs, channels // groups, *window, fan=channels // groups * math.prod(window)), p.weight(outputs)
    return lambda x, y: (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](x, w(), b(), stride, padding, dilation, groups)


def _pool(p, x):
    if x.ndim != 4 or min(x.shape[2:]) < 3:
        return None
    choose = p.random.choice
    window, stride, padding, ceil, count, size = (
        choose((2, 3)),
        choose((1, 2)),
        choose((0, 1)),
        choose((False, True)),
        choose((False, True)),
        p.size(),
    )
    return choose(
        (
            lambda x, y: F.max_pool2d(x, window, stride, padding, ceil_mode=ceil),
            lambda x, y: F.avg_pool2d(x, window, stride, padding, ceil, count),
            lambda x, y: F.adaptive_avg_pool2d(x, (size, 2)),
            lambda x, y: F.interpolate(x, scale_factor=2),
        )
    )


STEPS = (
    _unary,
    _binary,
    _broadcast,
    _permute,
    _reshape,
    _reshape,
    _slice,
    _rearrange,
    _rearrange,
    _reduce,
    _linear,
    _products,
    _convolution,
    _convolution,
    _pool,
)
