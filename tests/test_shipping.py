"""The examples of deployment: real jobs in a process that cannot import a framework, and a Dask cluster."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from distributed import Client, LocalCluster
from helpers import assert_same, run_script

import stepwell
from examples import dask_inference, ship

WITHOUT_FRAMEWORKS = f"""
    import sys
    sys.modules.update(dict.fromkeys(["torch", "transformers", "torch_mlir", "sympy"]))  # importing one now fails
    sys.path.append({str(Path(ship.__file__).parent)!r})
    import pathlib, numpy as np, serve, stepwell
    folder = pathlib.Path(__file__).parent
    batches = np.load(folder / "batches.npz").values()
"""
PRETRAINED = pytest.param(True, marks=pytest.mark.models)


def served(call, batches, folder):
    np.savez(folder / "batches.npz", *batches)
    run_script(f"{WITHOUT_FRAMEWORKS}    np.savez(folder / 'out.npz', *({call} for ids in batches))", folder)
    return list(map(torch.from_numpy, np.load(folder / "out.npz").values()))


def padded_batches():
    batches = [torch.randint(2, 90, shape) for shape in ((1, 1), (1, 23), (5, 2), (3, 40))]
    batches[-1][1, 17:] = 0
    return batches


@pytest.mark.parametrize("pretrained", [False, PRETRAINED])
@torch.no_grad()
def test_minilm_embeds_any_batch_and_length(tmp_path, pretrained):
    if pretrained:
        encoder = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    else:
        encoder = transformers.BertModel(
            transformers.BertConfig(
                vocab_size=99, hidden_size=24, num_hidden_layers=1, num_attention_heads=2, intermediate_size=40
            )
        )
    ship.ship_embeddings(encoder, tmp_path)
    batches = padded_batches()
    results = served("stepwell.load(folder / 'embed.stepwell')(ids, (ids > 0) * 1)", batches, tmp_path)
    assert_same(results, [ship.Embed(encoder)(ids, (ids > 0) * 1) for ids in batches])


@pytest.mark.parametrize("pretrained", [False, PRETRAINED])
def test_t5_decodes_with_a_cache_that_the_caller_owns(tmp_path, pretrained):
    if pretrained:
        model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    else:
        sizes = {"vocab_size": 99, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        model.lm_head.weight = torch.nn.Parameter(torch.randn(99, 16))  # tied, it would repeat one token
    ship.ship_t5(model.eval(), tmp_path)
    names = [spec.name for spec in stepwell.load(tmp_path / "step.stepwell").signature.inputs]
    assert "cache.self_attention_cache.layers.0.keys" in names
    batches = padded_batches()
    expected = [
        model.generate(ids, attention_mask=(ids > 0) * 1, max_new_tokens=12, do_sample=False) for ids in batches
    ]
    assert len(expected[-1].unique()) > 3
    assert_same(served("serve.decode(folder, ids, (ids > 0) * 1, 12)", batches, tmp_path), expected)


@torch.no_grad()
def test_a_static_cache_is_updated_in_place():
    config = transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(99, (2, 6))
    cache = model(ids[:, :3], cache=transformers.StaticCache(config, 9)).cache
    program, ours = stepwell.compile(model, {"input_ids": ids[:, :1], "cache": cache}), copy.deepcopy(cache)
    for token in ids[:, 3:].split(1, 1):
        assert_same(program(token, ours).logits, model(token, cache=cache).logits)
    assert_same(ours.layers[0].keys, cache.layers[0].keys)
    assert (len(program.signature.outputs), len(program._artifact.main.overwrites)) == (1, 2)
    ours.reset()
    for step in (program, copy.deepcopy(program)):
        assert step(ids[:, :1], ours).cache.layers[0].values is ours.layers[0].values


def test_dask_spreads_a_program_over_processes():
    model, rows = torch.nn.Sequential(torch.nn.Linear(19, 7), torch.nn.Softmax(-1)), torch.randn(301, 19)
    program = stepwell.compile(model, (rows,), dynamic_shapes=({0: torch.export.Dim("n")},))
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=2, **loopback) as cluster, Client(cluster) as client:
        result = dask_inference.predict(client, program, rows.numpy())
    assert_same(torch.from_numpy(result), model(rows).detach())
