"""Cut the sweep into batches of cases that are compiled together, and run one."""

import functools
import random
import re
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepwell
from fuzz.bounds import SHARES, first_fault
from fuzz.draw import Draw
from fuzz.edits import editing_gpu_schedules, editing_schedules
from fuzz.families import FAMILIES
from fuzz.gpu_variants import GPU_VARIANTS, compiling_for
from fuzz.patterns import PATTERNS, fill
from fuzz.sizes import GPU_TILES, others_on_cpu, others_on_gpu, swept_on_cpu, swept_on_gpu
from fuzz.variants import VARIANTS, compiling_as, with_cores

MOST_CASES = 12  # in one compilation
EDITED_SHARE = 0.3
MANY_THREADS = 7
EXAMPLE = 7  # the size at which an open dimension is traced
# PyTorch takes an open dimension to be at least 2, also one that is a slice of another. It says so in two ways.
_RULED_OUT_BY_TRACING = re.compile(r"the model was traced for Ne\(|with s\d+ at least")


@dataclass(frozen=True)
class Batch:
    """Some sizes of one dimension. The seed picks all else anew for each size, unless the dimension is open."""

    variant: str
    family: str
    dimension: str
    is_open: bool
    seed: int
    sizes: tuple[int, ...]
    is_edited: bool = False  # whether its schedules are changed at random

    def __str__(self):
        sizes, kind = ",".join(map(str, self.sizes)), ("open" if self.is_open else "fixed") + "+edited" * self.is_edited
        return f"{self.variant}/{self.family}/{self.dimension}/{kind}/{self.seed}/{sizes}"

    @staticmethod
    def parse(text):
        variant, family, dimension, kind, seed, sizes = text.split("/")
        dimensions = FAMILIES[family].dimensions if family in FAMILIES else ()
        if variant not in VARIANTS | GPU_VARIANTS or dimension not in dimensions:
            raise ValueError(text)
        sizes = tuple(map(int, sizes.split(",")))
        return Batch(variant, family, dimension, kind.startswith("open"), int(seed), sizes, kind.endswith("+edited"))

    def singles(self):
        return [replace(self, sizes=(size,)) for size in self.sizes]


def _batches_of(variant, family, seed):
    """On a CPU every size of every dimension, and on a GPU a sample of sizes around its tiles."""

    def swept(*purpose):
        if variant in VARIANTS:
            return swept_on_cpu(variant)
        return swept_on_gpu(random.Random(str((variant, family, seed, purpose))))

    for dimension in FAMILIES[family].dimensions:
        sizes = swept(dimension)
        for first in range(0, len(sizes), MOST_CASES):
            yield Batch(variant, family, dimension, False, seed, sizes[first : first + MOST_CASES])
    for dimension in FAMILIES[family].open_dimensions:
        yield Batch(variant, family, dimension, True, seed, swept(dimension, "open"))


def lap(seed, variants=VARIANTS, families=FAMILIES):
    """Every dimension of each family and variant, in an order that the seed picks.

    Some of the batches run once more, with their schedules edited.
    """
    batches = [batch for variant in variants for name in families for batch in _batches_of(variant, name, seed)]
    choose = random.Random(seed)
    batches += [replace(batch, is_edited=True) for batch in batches if choose.random() < EDITED_SHARE]
    choose.shuffle(batches)
    return batches


class _Case:
    def __init__(self, batch, size):
        self.family = FAMILIES[batch.family]
        self._seed = str(replace(batch, sizes=() if batch.is_open else (size,)))
        choose, dimensions = random.Random(f"sizes of {self._seed}"), self.family.dimensions
        if batch.variant in VARIANTS:
            others = others_on_cpu(choose, dimensions, batch.variant)
        else:  # all sizes of an open dimension must get the same others
            rest = [name for name in dimensions if name != batch.dimension]
            others = others_on_gpu(choose, rest, GPU_TILES[-1] if batch.is_open else size)
        self.sizes = others | {batch.dimension: size}
        draw = Draw(self._seed, is_reference=True, is_for_gpu=batch.variant in GPU_VARIANTS)
        self.family.function(draw, **self.sizes)
        self.operands, self.patterns = draw.operands, [name for name in PATTERNS if name not in draw.patterns_left_out]
        self.share = max(self.family.share, SHARES[draw.dtype])
        self.generator = torch.Generator().manual_seed(choose.getrandbits(32) + size)

    def results(self, values, is_reference=True):
        # PyTorch's fused attention on the CPU gives zeros for a short row of scores that are all NaN.
        with sdpa_kernel(SDPBackend.MATH) if is_reference else nullcontext():
            results = self.family.function(Draw(self._seed, values, is_reference), **self.sizes)
        return list(results) if isinstance(results, tuple) else [results]


class _Model(torch.nn.Module):
    """It takes a list of inputs for each case, and gives a list of results for each."""

    def __init__(self, cases, weights):
        """For each case, `weights` has the values of the operands that are compiled in, by their numbers."""
        super().__init__()
        self._cases, self._weights = cases, weights

    def forward(self, inputs):
        return [
            case.results(_merged(weights, given), is_reference=False)
            for case, weights, given in zip(self._cases, self._weights, inputs)
        ]


def _merged(weights, inputs):
    rest = iter(inputs)
    return [weights[number] if number in weights else next(rest) for number in range(len(weights) + len(inputs))]


def _inputs(case, weights, pattern):
    operands = [operand for number, operand in enumerate(case.operands) if number not in weights]
    return fill(operands, pattern if pattern in case.patterns else "noise", case.generator)


def _weights(case, numbers):
    return dict(zip(numbers, fill([case.operands[number] for number in numbers], "noise", case.generator)))


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    cases: int = 0
    refused: int = 0  # open sizes that PyTorch's tracing ruled out, since they make some dimension 1
    reached: Counter = field(default_factory=Counter)  # kernel families, and dot-product and matrix instructions
    left_out: set[str] = field(default_factory=set)  # families whose options a target refuses, with the reason

    def add(self, other):
        self.faults += other.faults
        self.cases += other.cases
        self.refused += other.refused
        self.reached += other.reached
        self.left_out |= other.left_out


@functools.cache
def _refusal(variant, **options):
    """Why a GPU variant's target compiles nothing with some options, or None if it takes them."""
    try:
        with compiling_for(variant):
            stepwell.lower(torch.nn.ReLU(), (torch.ones(1),), variant.target, "kernels", **options)
    except stepwell.UnsupportedError as error:
        return str(error)
    return None


def _compile(batch, model, inputs, findings, **options):
    family, choose = FAMILIES[batch.family], random.Random(str(replace(batch, sizes=())))
    if gpu := GPU_VARIANTS.get(batch.variant):
        compiling, target = compiling_for(gpu), gpu.target
    else:
        compiling, target = compiling_as(batch.variant, has_small_caches=choose.random() < 0.3), "cpu"
    with compiling as selected, ExitStack() as patches:
        for name, value in family.constants.items():
            patches.enter_context(patch(name, value))
        if batch.is_edited:
            patches.enter_context((editing_gpu_schedules if gpu else editing_schedules)(choose))
        program = stepwell.compile(model, (inputs,), target, threads=1, **family.options, **options)
    findings.reached += selected
    findings.reached.update(launch.kernel.rpartition("_")[0] for launch in program._artifact.main.launches)
    return program


def _judge(program, singles, cases, weights, findings):
    faults, is_on_cpu = {}, singles[0].variant in VARIANTS
    for pattern in PATTERNS:
        inputs = [_inputs(case, compiled_in, pattern) for case, compiled_in in zip(cases, weights)]
        # One thread takes blocks, and a number that shares few counts evenly takes fine pieces.
        varies_threads = pattern == "noise" and is_on_cpu
        program.threads = MANY_THREADS if varies_threads else 1
        with with_cores(MANY_THREADS):
            outputs = program(inputs)
        program.threads = 1
        alone = program(inputs) if varies_threads else outputs
        for single, case, compiled_in, given, results, same in zip(singles, cases, weights, inputs, outputs, alone):
            if any(not torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(results, same)):
                faults.setdefault(single, f"{single} {case.sizes}: the results depend on the number of threads")
            if fault := first_fault(results, case.results, case.operands, _merged(compiled_in, given), case.share):
                faults.setdefault(single, f"{single} {case.sizes}, with {pattern}: {fault}")
    findings.faults += faults.values()
    findings.cases += len(cases)


def _run_fixed(batch, findings):
    cases = [_Case(batch, size) for size in batch.sizes]
    weights = [_weights(case, [n for n, operand in enumerate(case.operands) if operand.is_weight]) for case in cases]
    examples = [_inputs(case, compiled_in, "noise") for case, compiled_in in zip(cases, weights)]
    _judge(_compile(batch, _Model(cases, weights), examples, findings), batch.singles(), cases, weights, findings)


def _run_open(batch, findings):
    """A dimension of an operand is open if it differs between two sizes, and such an operand cannot be a weight."""
    example, other = _Case(batch, EXAMPLE), _Case(batch, 2 * EXAMPLE)
    open_dims = [
        {dim: torch.export.Dim.DYNAMIC for dim, (a, b) in enumerate(zip(first.shape, second.shape)) if a != b}
        for first, second in zip(example.operands, other.operands)
    ]
    weights = _weights(
        example, [n for n, operand in enumerate(example.operands) if operand.is_weight and not open_dims[n]]
    )
    shapes = ([[dims or None for number, dims in enumerate(open_dims) if number not in weights]],)
    model, inputs = _Model([example], [weights]), [_inputs(example, weights, "noise")]
    program = _compile(batch, model, inputs, findings, dynamic_shapes=shapes)
    for single in batch.singles():
        try:
            _judge(program, [single], [_Case(batch, *single.sizes)], [weights], findings)
        except stepwell.InputError as error:
            if not _RULED_OUT_BY_TRACING.search(str(error)):
                raise
            findings.refused += 1


def run(batch):
    """Compile a batch and check each of its cases on each pattern of values. An error of the compiler's is raised."""
    findings, gpu, options = Findings(), GPU_VARIANTS.get(batch.variant), FAMILIES[batch.family].options
    if gpu and options and (refusal := _refusal(gpu, **options)):
        return Findings(left_out={f"{batch.family} on {gpu.target}: {refusal}"})
    with torch.no_grad():
        (_run_open if batch.is_open else _run_fixed)(batch, findings)
    return findings
