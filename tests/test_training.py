import copy
import warnings

import pytest
import torch
from helpers import assert_same, strict
from torch import nn
from torch.utils.checkpoint import checkpoint

BETAS = (0.5, 0.75)  # a traced Adam computes `1 - beta**step` in f32, which loses digits for the default 0.999


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(72, 5))


def encoder_layer(dropout=0):
    return nn.TransformerEncoderLayer(16, 2, 24, dropout, "gelu", batch_first=True)


def test_gradients_match_and_freeze_warns_once():
    model = encoder_layer()
    twin, x = copy.deepcopy(model), torch.randn(2, 5, 16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = strict(model, freeze=True)
        for _ in range(2):
            (compiled(x) * x).sum().backward()
            (twin(x) * x).sum().backward()
    assert sum("needs gradients" in str(warning.message) for warning in caught) == 1
    assert_same(gradients(model), gradients(twin))


@pytest.mark.parametrize("groups", [1, 4, 8])
def test_convolutional_network_trains_as_in_eager(groups):
    layers = [nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, 2, 2, 2, groups), nn.ConvTranspose2d(8, 5, 3, 2), nn.Flatten())
    twin, x, labels = copy.deepcopy(model), torch.randn(3, 3, 21, 19), torch.randint(50, (3,))
    for run in (
        strict(lambda x: nn.functional.cross_entropy(model(x), labels)),
        lambda x: nn.functional.cross_entropy(twin(x), labels),
    ):
        run(x).backward()
    assert_same(*([*(p.grad for p in m.parameters()), *m.buffers()] for m in (model, twin)))


def test_dropout_is_random_repeatable_and_consistent_with_its_gradient():
    drop, x = (
        strict(lambda x: [nn.functional.dropout(x, 0.25) for _ in range(2)]),
        torch.ones(300, 301, requires_grad=True),
    )
    torch.manual_seed(1)
    (first, second), (later, _) = drop(x), drop(x)
    torch.manual_seed(1)
    assert torch.equal(drop(x)[0], first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    for other in (second, later, first.roll(1, 0), first.roll(1, 1)):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.25**2, abs=0.004)
    first.sum().backward()
    assert_same(x.grad, first.detach())


def test_attention_drops_its_weights():
    query, key = (torch.randn(2, 3, 41, 8, requires_grad=True) for _ in range(2))
    value = torch.eye(41).expand(2, 3, 41, 41)  # so that the result is the weights
    attend = nn.functional.scaled_dot_product_attention
    dropped = strict(attend)(query, key, value, dropout_p=0.25)
    expected = attend(query, key, value) * (dropped != 0) / 0.75
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert_same(dropped, expected)
    assert_same(*(torch.autograd.grad(y.square().sum(), (query, key)) for y in (dropped, expected)))


def test_bert_learns_with_dropout():
    import transformers

    config = transformers.BertConfig(
        vocab_size=37, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24
    )
    model = transformers.BertForSequenceClassification(config).train()
    batch = {"input_ids": torch.randint(37, (4, 7)), "attention_mask": torch.ones(4, 7).tril(3).long()}
    compiled, optimizer, losses = strict(model), torch.optim.AdamW(model.parameters(), lr=0.02), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(compiled(**batch, labels=torch.arange(4) % 2).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.1 * losses[0]


@pytest.mark.parametrize(("make", "shape"), [(network, (4, 3, 5, 5)), (encoder_layer, (2, 5, 16))])
def test_autocast_is_as_accurate_as_in_eager(make, shape):
    model, x = make(), torch.randn(shape)
    twin, exact = copy.deepcopy(model), copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = strict(model)(x), twin(x)
    results, slope = (actual, expected, exact(x)), torch.randn(expected.shape)
    for y in results:
        (y * slope).sum().backward()
    assert actual.dtype == expected.dtype
    for ours, eager, truth in (results, map(gradients, (model, twin, exact))):
        assert 0 < (ours - truth).norm() <= 1.5 * (eager - truth).norm()


def test_gradients_accumulate_over_batches_of_any_size():
    model, batches = network(), [torch.randn(size, 3, 5, 5) for size in (4, 7, 2)]
    twin = copy.deepcopy(model)
    for run in (strict(model, dynamic=True), twin):
        run(batches[0]).square().mean().backward()
        with torch.compiler.set_stance("fail_on_recompile"):
            sum(run(x).square().mean() for x in batches[1:]).backward()  # two forward passes before a backward one
    assert_same(*([gradients(m), *m.buffers()] for m in (model, twin)))


def test_checkpointing_gives_the_same_gradients():
    model, x = encoder_layer(), torch.randn(2, 5, 16)
    twin = copy.deepcopy(model)
    (strict(lambda x: checkpoint(model, x, use_reentrant=False))(x) * x).sum().backward()
    (twin(x) * x).sum().backward()
    assert_same(gradients(model), gradients(twin))


def test_checkpointing_draws_the_same_mask_again():
    def function(x):
        drop = nn.functional.dropout
        return checkpoint(lambda x: drop(drop(x.exp(), 0.5), 0.5), x, use_reentrant=False)

    x = torch.randn(33, 70, requires_grad=True)
    results = [strict(function)(x) for _ in range(2)]
    assert not torch.equal(*results)
    for y in results:
        assert (y != 0).float().mean() == pytest.approx(0.25, abs=0.04)
        assert_same(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda weights: torch.optim.AdamW(weights, 0.1, BETAS),
        lambda weights: torch.optim.Adam(weights, 0.1, BETAS, amsgrad=True, foreach=True),
    ],
    ids=["sgd", "adamw", "foreach"],
)
def test_compiled_optimizer_step(make):
    model, x = nn.Linear(9, 5), torch.randn(3, 9)
    twin, frozen = copy.deepcopy(model), strict(model, freeze=True)
    ours, eager = make(model.parameters()), make(twin.parameters())
    step = torch.compile(ours.step, backend="stepwell", options={"strict": True})
    for _ in range(4):
        for m in (model, twin):
            m.zero_grad()
            m(x).square().sum().backward()
        with torch.no_grad():
            frozen(x)
            step()
            eager.step()
            assert_same(frozen(x), twin(x))


def test_operators_on_lists():
    def function(xs, ys):
        torch._foreach_addcdiv_(ys, xs, torch._foreach_exp(xs), [0.5, -2])
        total = nn.utils.get_total_norm(ys, foreach=True)
        torch._foreach_mul_(ys, 1 / total)
        results = [torch._foreach_add(xs, ys, alpha=3), torch._foreach_pow(2.0, xs), torch._foreach_lerp(xs, ys, 0.25)]
        results += [torch._foreach_maximum(xs, 0.5), torch._foreach_minimum(xs, ys)]
        return [list(result) for result in (*results, torch._foreach_norm(xs, 1))]

    xs, ys = ([torch.randn(3, 5), torch.randn(7)] for _ in range(2))
    twins = copy.deepcopy(ys)
    assert_same((strict(function)(xs, ys), ys), (function(xs, twins), twins))


def test_frozen_evaluation_follows_compiled_training():
    model, x = network(), torch.randn(4, 3, 5, 5)
    twin = copy.deepcopy(model)
    runs = [
        (train, evaluate, torch.optim.SGD(train.parameters(), 0.1, momentum=0.9, fused=True))
        for train, evaluate in ((strict(model), strict(model, freeze=True)), (twin, twin))
    ]
    for _ in range(3):
        results = []
        for train, evaluate, optimizer in runs:
            optimizer.zero_grad()
            train.train()(x).square().mean().backward()
            with torch.no_grad():
                results.append([evaluate.eval()(x)])  # new statistics, and the old weights
                optimizer.step()
                results[-1].append(evaluate(x))
        assert_same(*results)
