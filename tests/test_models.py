import pytest
import torch
from helpers import strict

import stepwell
from benchmarks import models


def assert_close(actual, expected):
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.models
@pytest.mark.parametrize("name", models.MODELS)
@torch.no_grad()
def test_pretrained_model(name):
    model, inputs = models.load(name)
    expected = model(*inputs)
    program = stepwell.compile(model, inputs)
    for compiled in (program, strict(model), strict(model, freeze=True)):
        assert_close(compiled(*inputs), expected)
    # At level 2, Winograd's weights are larger. Scratch grows with the threads.
    program = stepwell.compile(model, inputs, opt_level=1, threads=2)
    memory = program.memory(*inputs)
    assert memory.weights <= 1.01 * sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert memory.arena + memory.scratch <= 1.3 * program._artifact.main.live_bytes


@torch.no_grad()
def test_residual_network():
    model, inputs = models.load("resnet10t")
    assert_close(strict(model, freeze=True)(*inputs), model(*inputs))


@pytest.mark.parametrize("architecture", ["bert", pytest.param("gpt2", marks=pytest.mark.slow)])
@torch.no_grad()
def test_transformer_by_name_with_open_sizes(architecture):
    import transformers

    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 301, "use_cache": False}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **sizes)).eval()

    def tokens(batch, length):
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
        return transformers.BatchEncoding({"attention_mask": mask, "input_ids": torch.randint(301, (batch, length))})

    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=500)}
    program = stepwell.compile(model, tokens(2, 9), dynamic_shapes={"input_ids": dims, "attention_mask": dims})
    assert list(program.signature) == ["input_ids", "attention_mask"]
    for given in (tokens(1, 1), tokens(3, 17), tokens(1, 130)):
        actual, expected = program(**given), model(**given)
        assert type(actual) is type(expected)
        assert_close(actual.last_hidden_state, expected.last_hidden_state)
