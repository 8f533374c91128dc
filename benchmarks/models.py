"""The benchmark models, each as a module that returns one tensor, with its inputs at batch 1."""

import torch

TOKENS = 128


class _Field(torch.nn.Module):
    """Call a transformers model by position, and keep one field of its output."""

    def __init__(self, model, names, field, **fixed):
        super().__init__()
        self.model, self.names, self.field, self.fixed = model, names, field, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.fixed)[self.field]


def _image():
    return (torch.randn(1, 3, 224, 224),)


def _timm(name, pretrained):
    import timm

    model = timm.create_model(name, pretrained=pretrained)
    if not pretrained:
        # Statistics of real activations, as training would leave them: not the identity, and nothing vanishes.
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = None
                norm.weight.data.uniform_(0.5, 1.5)
                norm.bias.data.uniform_(-0.5, 1.5)
        with torch.no_grad():
            model.train()(torch.randn(8, 3, 224, 224))
    return model, _image()


def _minilm(pretrained):
    from transformers import BertConfig, BertModel

    if pretrained:
        model = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    else:
        model = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536))
    ids = torch.randint(1000, 30000, (1, TOKENS))
    mask = (torch.arange(TOKENS) < TOKENS - 8).long()[None]
    return _Field(model, ("input_ids", "attention_mask"), "last_hidden_state"), (ids, mask)


def _distilgpt2(pretrained):
    from transformers import GPT2Config, GPT2LMHeadModel

    if pretrained:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    else:
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    return _Field(model, ("input_ids",), "logits", use_cache=False), (torch.randint(0, 50000, (1, TOKENS)),)


def _vit(pretrained):
    from transformers import ViTConfig, ViTForImageClassification

    if pretrained:
        model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    else:
        model = ViTForImageClassification(ViTConfig(num_labels=1000))
    return _Field(model, ("pixel_values",), "logits"), _image()


MODELS = {
    "resnet18": lambda pretrained: _timm("resnet18.a1_in1k", pretrained),
    "resnet50": lambda pretrained: _timm("resnet50.a1_in1k", pretrained),
    "mobilenetv2": lambda pretrained: _timm("mobilenetv2_100", pretrained=False),
    "minilm": _minilm,
    "distilgpt2": _distilgpt2,
    "vit": _vit,
}


def load(name, pretrained=True):
    """One of `MODELS`, or else any timm architecture with random weights. Every process gets the same numbers."""
    torch.manual_seed(0)
    model, inputs = MODELS[name](pretrained) if name in MODELS else _timm(name, pretrained=False)
    return model.eval(), inputs
