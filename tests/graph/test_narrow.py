"""`precision` reaches every large weight, and narrow weights stay narrow."""

import warnings

import pytest
import torch
import transformers
from helpers import Function, assert_same, check, kernels, relative_error
from torch import nn

import stepwell
from fuzz.variants import compiling_as

VARIANTS = ["x86-64-v3", "x86-64-v4-dot", "aarch64-dot", "aarch64"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def bits_of(program, inputs, count):
    """The bits that a program holds of each type, for each of `count` elements."""
    memory = program.memory(*inputs)
    assert sum(memory.by_type.values()) == memory.weights
    return {type: 8 * size / count for type, size in memory.by_type.items()}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (21, 96), (5, 83)])
def test_int4_is_exact_on_values_that_its_codes_can_hold(variant, rows, depth):
    """Each block has its own power of two as a scale, and an element at the end of the range."""
    codes, steps = torch.randint(-7, 8, (37, depth)).float(), torch.randint(-127, 128, (rows, depth)).float()
    codes[:, ::32], steps[:, ::32] = -8, 127
    weights = (
        codes * (2.0 ** torch.randint(-20, 20, (37, 1)) * torch.tensor([1, -2, 4])).repeat_interleave(32, 1)[:, :depth]
    )
    with compiling_as(variant):
        program = stepwell.compile(lambda x: x @ weights.T, (steps,), precision="int4")
    scale = weights.abs().amax(1)
    assert relative_error(program(steps) / scale, steps @ weights.T / scale) < 1e-3
    assert "int4" in program.memory(steps).by_type


def test_each_scale_has_less_error_than_the_one_that_just_fits_the_largest():
    weights, identity = torch.randn(64, 256), torch.eye(256)
    rounded = stepwell.compile(lambda x: x @ weights.T, (identity,), precision="int4")(identity).T
    blocks = weights.view(-1, 32)
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    plain = (blocks / scales).round().clamp(-8, 7) * scales
    assert relative_error(rounded, weights) < 0.96 * relative_error(plain, blocks)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_outlier_coarsens_only_its_own_block(variant):
    weights, x = torch.randint(-7, 8, (48, 256)).float(), torch.randn(6, 256)
    weights[:, ::32], weights[:, 1:32], x[:, 5] = -8, 0, 3000
    with compiling_as(variant):
        program = stepwell.compile(lambda x: x @ weights.T, (x,), precision="int4")
    x[:, 0] = 0
    assert relative_error(program(x), x @ weights.T) < 0.01


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_zeros_and_values_that_are_not_finite(precision):
    table, ids = torch.randn(40, 64), torch.arange(4)
    weights = torch.randn(48, 64)
    weights[0], weights[1, 3], weights[2, 40], table[0], table[1, 7] = 0, torch.nan, torch.inf, 0, torch.nan
    result = stepwell.compile(lambda ids: table[ids] @ weights.T, (ids,), precision=precision)(ids)
    assert not result[0, 3:].any() and not result[2:, 0].any()
    assert result[1].isnan().all() and not result[:, 1:3].isfinite().any() and result[2:, 3:].isfinite().all()


def language_model(name, **settings):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **sizes, **heads, **settings)
    )
    wrapped = Function(lambda ids: model(ids).logits)
    wrapped.model = model
    return wrapped.eval(), sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "settings", "dtype", "precision", "most_bits", "most_error"),
    [
        ("llama", {"tie_word_embeddings": True}, torch.float32, "bf16", 16.6, 0.01),
        ("llama", {"tie_word_embeddings": True}, torch.float32, "int8", 9, 0.03),
        ("llama", {"tie_word_embeddings": True}, torch.bfloat16, "int4", 5.8, 0.2),
        ("llama", {"tie_word_embeddings": True}, torch.float16, "source", 16.6, 0.01),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 4}, torch.float32, "int8", 9, 0.03),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 4}, torch.float32, "int4", 5.4, 0.2),
    ],
)
def test_embeddings_and_experts_are_narrowed_and_a_tied_weight_is_held_once(
    name, settings, dtype, precision, most_bits, most_error
):
    (model, count), ids = language_model(name, **settings), torch.randint(512, (1, 19))
    with compiling_as("x86-64-v3"):  # whose narrow panels leave little unused
        program = stepwell.compile(model.to(dtype), (ids,), precision=precision)
    assert sum(bits_of(program, [ids], count).values()) < most_bits
    assert relative_error(program(ids), model(ids)) < most_error


def test_a_tied_weight_is_held_once_where_bf16_is_multiplied():
    model, ids = nn.Sequential(nn.Embedding(960, 64), nn.Linear(64, 960, bias=False)), torch.randint(960, (19,))
    model[1].weight = model[0].weight
    with compiling_as("x86-64-v4-dot") as selected:
        program = stepwell.compile(model, (ids,), precision="bf16")
    assert selected and program.memory(ids).weights == 960 * 64 * 2
    assert relative_error(program(ids), model(ids)) < 0.01


def test_the_output_head_and_the_smallest_matrices_keep_8_bits():
    model = nn.Sequential(
        nn.Embedding(256, 64), nn.Linear(64, 1024), nn.Linear(1024, 192), nn.Linear(192, 64), nn.Linear(64, 256)
    )
    ids = torch.randint(256, (9,))
    held = stepwell.compile(model, (ids,), precision="int4").memory(ids).by_type
    assert 1 <= held["int8"] / (256 * 64 + 192 * 64) < 1.3
    assert held["int4"] >= 1024 * (64 + 192) // 2


@pytest.mark.parametrize("precision", ["source", "bf16", "int8", "int4"])
def test_a_source_of_4_bits_is_never_widened(precision):
    packed, scales = torch.randint(256, (640, 16, 16), dtype=torch.uint8), torch.rand(640, 16, 1).half()

    def product(x):
        codes = (packed[..., None] >> torch.arange(0, 8, 4, dtype=torch.uint8)) & 15
        return x @ ((codes.flatten(2).float() - 8) * scales).flatten(1).T

    x = torch.randn(20, 512)
    program = stepwell.compile(product, (x,), precision=precision)
    assert relative_error(program(x), product(x)) < (1e-6 if precision in ("source", "bf16") else 1e-2)
    assert sum(bits_of(program, [x], 640 * 512).values()) < 5
    assert program._artifact.prepare.live_bytes < 640 * 512 and kernels(program).count("contraction") == 1


def test_a_weight_that_is_cast_from_half_precision_stays_in_it():
    weights, x = torch.randn(80, 64).half(), torch.randn(3, 64)
    assert set(check(lambda x: x @ weights.float().T, x).memory(x).by_type) == {"float16"}


def test_a_saved_program_keeps_the_types(tmp_path):
    layer, x = nn.Linear(64, 80), torch.randn(3, 64)
    program = stepwell.compile(layer, (x,), precision="int4")
    program.save(tmp_path / "layer.stepwell")
    loaded = stepwell.load(tmp_path / "layer.stepwell")
    assert loaded.memory(x) == program.memory(x) and set(loaded.memory(x).by_type) == {"int4", "bfloat16", "float32"}
    assert_same(loaded(x), program(x))


class WithOffsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offsets = nn.Linear(512, 512), nn.Parameter(torch.randn(512, 512))

    def forward(self, x):
        return self.layer(x) + self.offsets


def test_a_warning_names_each_large_weight_that_stays_wide():
    model, x = WithOffsets(), torch.randn(512, 512)
    for _ in range(2):  # and again from the cache
        with pytest.warns(UserWarning, match=r"left large weights wide: 'offsets' \(512x512, in 32 bits\)\. "):
            stepwell.compile(model, (x,), precision="int8")
    with pytest.warns(UserWarning, match="'layer.weight'"):
        stepwell.compile(model, (x,), precision="bf16", opt_level=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        stepwell.compile(model.layer, (x,), precision="int4")
        stepwell.compile(model, (x,))


@pytest.mark.parametrize("formula", ["triangle", "padding row", "row number"])
def test_a_table_whose_formula_uses_the_number_of_its_row(formula):
    codes, scales, half = (
        torch.randint(-128, 128, (64, 64), dtype=torch.int8),
        torch.rand(64, 1),
        torch.randn(64, 64).half(),
    )
    tables = {
        "triangle": lambda: (codes.float() * scales).tril(),
        "padding row": lambda: torch.where(torch.arange(64)[:, None] == 1, 0, codes.float() * scales),
        "row number": lambda: half.float() + torch.arange(64)[:, None],
    }
    check(lambda ids: nn.functional.embedding(ids, tables[formula]()), torch.tensor([40, 1, 7]), levels=[2])


def test_a_products_weight_that_is_also_looked_up_along_either_dimension():
    codes, x = (torch.randint(-128, 128, (rows, 64), dtype=torch.int8) for rows in (64, 20))
    for matrix in (lambda: codes, codes.t):
        check(lambda x, ids: (torch._int_mm(x, matrix()), codes[ids]), x, torch.tensor([41, 2, 7]), levels=[2])


def test_codes_and_scales_of_64_bits():
    codes, scales, x = torch.randint(128, (64, 48)), torch.rand(48).double(), torch.randn(5, 64)
    check(lambda x: x @ ((codes & 15) + 2**40).double(), x.double(), levels=[2])
    model = Function(lambda x: x @ ((codes & 15).double() * scales).float())
    assert relative_error(stepwell.compile(model, (x,), precision="int8")(x), model(x)) < 0.02


def test_what_leads_to_no_product_is_not_rounded():
    layer, x = nn.Conv2d(16, 16, 1), torch.randn(1, 16, 40, 40)

    def peaks_and_variance(x):
        heat, shifted, pool = layer(x).sigmoid(), x + 100, nn.functional.avg_pool2d
        return (
            heat,
            nn.functional.max_pool2d(heat * 2, 3, 1, 1) == heat * 2,
            pool(shifted**2, 4) - pool(shifted, 4) ** 2,
        )

    heat, peaks, variance = stepwell.compile(peaks_and_variance, (x,), precision="int8")(x)
    assert torch.equal(peaks, nn.functional.max_pool2d(heat, 3, 1, 1) == heat)
    assert relative_error(variance, peaks_and_variance(x)[2]) < 0.01


def test_masks_indices_and_rotations_are_not_embeddings():
    mask, numbers, factors = (
        torch.full((64, 64), -torch.inf).triu(1),
        torch.randint(900, (64, 64)).float(),
        torch.randn(64, 64),
    )

    def function(ids, heads):
        return mask[ids].softmax(-1), numbers[ids].long(), heads * factors[ids]

    inputs = torch.tensor([3, 50]), torch.randn(4, 2, 64)
    (*exact, rotated), (*expected, reference) = (
        stepwell.compile(function, inputs, precision="int4")(*inputs),
        function(*inputs),
    )
    assert_same(exact, expected)
    assert relative_error(rotated, reference) < 0.005


def test_scales_are_no_wide_weights():
    codes, scales = torch.randint(256, (4096, 64, 16), dtype=torch.uint8), torch.rand(4096, 64, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        stepwell.compile(lambda ids: ((codes & 15) * scales).flatten(1)[ids], (torch.arange(3),), precision="int4")
