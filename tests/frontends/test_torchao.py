"""Models after torchao's `quantize_`, and the products of narrow weights that they call, against eager."""

import pytest
import torch
from helpers import assert_same, check, run_script, strict
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

import stepwell

aten = torch.ops.aten
GROUPS, ASYMMETRIC = ao.PerGroup(32), ao.MappingType.ASYMMETRIC
QUIET = {"set_inductor_config": False}  # or these configurations change PyTorch's global settings
CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig(**QUIET),
    "int8_groups": ao.Int8WeightOnlyConfig(granularity=GROUPS, **QUIET),
    "int8_dynamic": ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC, **QUIET),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, GROUPS, ASYMMETRIC),
    "int4_dynamic": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS),
    "int4_packed": PrototypeInt4WeightOnlyConfig(group_size=32, **QUIET),
}
FOR_EMBEDDINGS = ("int8", "int8_groups", "int4")


def quantized_model(name, dtype=torch.float32, words=23, width=96, columns=80):
    """An embedding and a linear layer, with each that the configuration of that name takes quantized."""
    model = nn.Sequential(nn.Embedding(words, width), nn.Linear(width, columns)).eval().to(dtype)
    kinds = (nn.Linear, nn.Embedding) if name in FOR_EMBEDDINGS else nn.Linear
    ao.quantize_(model, CONFIGS[name], lambda module, _: isinstance(module, kinds))
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", CONFIGS)
def test_whole_model(name):
    model = quantized_model(name)
    weight = model[1].weight
    program = stepwell.compile(model, (torch.randint(23, (2, 5)),), dynamic_shapes=({1: torch.export.Dim("n")},))
    assert model[1].weight is weight and type(weight) is not nn.Parameter
    for count in (1, 7):
        ids = torch.randint(23, (2, count))
        assert_same(program(ids), model(ids))


@pytest.mark.parametrize("name", ["int8_dynamic", "int4", "int4_packed"])
def test_bfloat16(name):
    check(quantized_model(name, torch.bfloat16), torch.randint(23, (7,)), levels=[2])


@pytest.mark.parametrize("name", CONFIGS)
def test_under_torch_compile(name):
    model, ids = quantized_model(name), torch.randint(23, (2, 5))
    compiled = strict(model, freeze=True)
    with torch.no_grad():
        assert_same(compiled(ids), model(ids))
        model.load_state_dict(quantized_model(name).state_dict())  # which the inner tensors' versions do not count
        assert_same(compiled(ids), model(ids))


def test_exported_program_is_left_as_it_was():
    model, ids = quantized_model("int4"), torch.randint(23, (7,))
    exported = torch.export.export(model, (ids,))
    assert_same(stepwell.compile(exported)(ids), model(ids))
    assert_same(exported.module()(ids), model(ids))
    assert str(stepwell.lower(exported, to="input")).count("torch.aten.clamp") == 2  # each shows a range of 4 bits


def test_dynamic_quantization_multiplies_integers():
    program = stepwell.compile(quantized_model("int8_dynamic"), (torch.randint(23, (7,)),), target="cpu:x86-64-v4-dot")
    assert "vpdpbusd" in [schedule.get("multiplier") for schedule in program.schedules.values()]


def test_products_of_bytes():
    def function(signed, unsigned, x, weight, scales):
        sums = [torch._int_mm(a, weight.t()) for a in (signed, unsigned)]
        return sums, aten._weight_int8pack_mm(x, weight, scales)

    signed, weight = (torch.randint(-128, 128, (rows, 48), dtype=torch.int8) for rows in (7, 19))
    check(function, signed, signed.view(torch.uint8), torch.randn(7, 48), weight, torch.rand(19))


@pytest.mark.parametrize("capability", [pytest.param("default", marks=pytest.mark.slow), "avx2"])
def test_layout_of_another_processor(capability, tmp_path):
    script = """
        import torch, stepwell
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (112, 64), dtype=torch.int32), 1)
        x, parameters = torch.randn(3, 64), torch.randn(2, 112, 2)
        def function(x):
            return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 32, parameters)
        print(stepwell.compile(function, (x,))(x).allclose(function(x), atol=1e-3))
    """
    assert run_script(script, tmp_path, ATEN_CPU_CAPABILITY=capability).split() == ["True"]


@pytest.mark.parametrize(
    ("packed", "parameters", "message"),
    [((16, 16), (2, 16, 2), "packed 4-bit weights of shape"), ((16, 32), (16, 2, 2), "scales and offsets of shape")],
)
def test_packed_weights_that_do_not_fit(packed, parameters, message):
    inputs = torch.randn(3, 64), torch.zeros(packed, dtype=torch.uint8), torch.randn(parameters)
    with pytest.raises(stepwell.CompileError, match=message):
        stepwell.compile(lambda x, w, s: aten._weight_int4pack_mm_for_cpu(x, w, 32, s), inputs)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_weights_stay_narrow(name):
    model, ids = quantized_model(name, words=4, width=256, columns=320), torch.randint(4, (20,))
    program, type, count = stepwell.compile(model, (ids,)), name[:4], 256 * 320
    assert_same(program(ids), model(ids))
    memory = program.memory(ids)
    assert memory.by_type[type] >= count * int(type[-1]) // 8 and memory.weights < count * (int(type[-1]) + 3) / 8
