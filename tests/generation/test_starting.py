"""Equal layers are traced once, and a model that was traced before is not traced again, unless anything has changed."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_same, file_check, run_script
from language_models import eager_logits, small_model, some_ids

import stepwell
from stepwell.frontends.pytorch.language.step import for_inference
from stepwell.frontends.pytorch.language.tracing import StepTracer
from stepwell.options import Options

LONGEST_PLAIN = 5


class Settings:
    margin = 1


def tracer_of(model, context=32, precision="source"):
    with for_inference(model):
        return StepTracer(model, context, Options(precision=precision))


def shared_kinds(model):
    """For each layer, a number that its equals have too, or None if it is traced alone."""
    shared = tracer_of(model)._finder.shared_layers()
    return [shared[layer].kind if layer in shared else None for layer in model.model.layers]


def assert_right(model, **options):
    generator = stepwell.compile_generator(model, context=32, **options)
    assert_same(torch.from_numpy(generator.logits(some_ids(9))), eager_logits(model, some_ids(9)))


def test_equal_layers_are_one_function_until_their_kernels_are_formed(tmp_path):
    model = small_model("llama", num_hidden_layers=3)
    model.model.layers[2].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    assert_right(model, dump_dir=tmp_path)
    (linalg,), (kernels,) = tmp_path.glob("*linalg.mlir"), tmp_path.glob("*kernels.mlir")
    file_check(linalg.read_text(), "CHECK-COUNT-3: callee = @layer_0\nCHECK: func.func @layer_0\nCHECK-NOT: @layer_1")
    assert "@layer_0" not in kernels.read_text()


def test_layers_that_differ_are_not_taken_for_equal():
    model, outside = small_model("llama", num_hidden_layers=6), []
    layers = model.model.layers
    layers[1].mlp.act_fn = torch.nn.ReLU()
    layers[2].mlp.register_forward_hook(lambda module, inputs, output: output * 2)
    layers[3].self_attn.limit = 9  # nothing that was recorded reads it, but a longer prompt might
    assert shared_kinds(model) == [0, None, None, None, 0, 0]
    layers[5].mlp.register_forward_hook(lambda module, inputs, output: outside.append(output))
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + outside.pop())
    assert shared_kinds(model) == [0, None, None, None, 0, None]


def test_a_second_start_does_not_trace_and_takes_the_new_weights(monkeypatch):
    model = small_model("gemma", head_dim=16)
    assert_right(model)
    monkeypatch.setattr(torch.export, "export", None)
    for weight in model.parameters():
        weight.mul_(1.5)
    assert_right(model)


def doubled_if_long(module, inputs, output):
    return output * 2 if output.shape[1] > LONGEST_PLAIN + Settings.margin else output


def test_the_key_changes_with_all_that_a_trace_depends_on(monkeypatch):
    model, keys = small_model("llama"), []

    def note(**arguments):
        keys.append(tracer_of(model, **arguments).key)

    note()
    assert keys == [tracer_of(small_model("llama")).key]
    note(context=33)
    note(precision="int8")
    model.model.norm.variance_epsilon *= 2
    note()
    model.config.sliding_window = 7
    note()
    model.model.norm.register_forward_hook(doubled_if_long)
    note()
    monkeypatch.setitem(globals(), "LONGEST_PLAIN", 6)
    note()
    monkeypatch.setattr(Settings, "margin", 2)
    note()
    rotated = transformers.models.llama.modeling_llama.rotate_half
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", lambda x: -rotated(x))
    note()
    offsets = torch.zeros(64)
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output + offsets)
    note()
    offsets[3] = 1
    note()
    model.lm_head.weight.data = model.model.embed_tokens.weight.data
    note()
    assert None not in keys and len(set(keys)) == len(keys)


def test_the_key_is_the_same_in_another_process(tmp_path):
    script = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[1])!r})
        from language_models import small_model
        from stepwell.frontends.pytorch.language.step import for_inference
        from stepwell.frontends.pytorch.language.tracing import StepTracer
        from stepwell.options import Options
        with for_inference(model := small_model("mixtral")):
            print(StepTracer(model, 32, Options()).key.hex())
    """
    assert run_script(script, tmp_path).strip() == tracer_of(small_model("mixtral")).key.hex()


def test_a_context_past_the_trained_one_is_warned_of():
    with pytest.warns(UserWarning, match="beyond the 512"):
        assert tracer_of(small_model("llama"), context=600).limits.context == 600
    assert tracer_of(small_model("llama"), context=None).limits.context == 512
