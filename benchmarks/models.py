"""The benchmark models, each as a module that returns one tensor, with its inputs."""

import torch

TOKENS = 128


class Field(torch.nn.Module):
    """Call a transformers model by position, and keep one field of its output."""

    def __init__(self, model, names, field, **fixed):
        super().__init__()
        self.model, self.names, self.field, self.fixed = model, names, field, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.fixed)[self.field]


def _image(batch=1, side=224):
    return (torch.randn(batch, 3, side, side),)


def _timm(name, pretrained, batch=1, side=224):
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
    return model, _image(batch, side)


def _minilm(pretrained):
    from transformers import BertConfig, BertModel

    if pretrained:
        model = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    else:
        model = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536))
    ids = torch.randint(1000, 30000, (1, TOKENS))
    mask = (torch.arange(TOKENS) < TOKENS - 8).long()[None]
    return Field(model, ("input_ids", "attention_mask"), "last_hidden_state"), (ids, mask)


def _distilgpt2(pretrained):
    from transformers import GPT2Config, GPT2LMHeadModel

    if pretrained:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    else:
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    return Field(model, ("input_ids",), "logits", use_cache=False), (torch.randint(0, 50000, (1, TOKENS)),)


def _vit(pretrained):
    from transformers import ViTConfig, ViTForImageClassification

    if pretrained:
        model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    else:
        model = ViTForImageClassification(ViTConfig(num_labels=1000))
    return Field(model, ("pixel_values",), "logits"), _image()


def _transformer(kind, field, name, given, **settings):
    import transformers

    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, use_cache=False, **settings))
    return Field(model.get_encoder() if kind == "whisper" else model, (name,), field), (given,)


def _tokens(kind, **settings):
    return _transformer(kind, "last_hidden_state", "input_ids", torch.randint(1000, 30000, (1, 512)), **settings)


MODELS = {
    "resnet18": lambda pretrained: _timm("resnet18.a1_in1k", pretrained),
    "resnet50": lambda pretrained: _timm("resnet50.a1_in1k", pretrained),
    "mobilenetv2": lambda pretrained: _timm("mobilenetv2_100", pretrained=False),
    "minilm": _minilm,
    "distilgpt2": _distilgpt2,
    "vit": _vit,
}
# Other architectures and shapes, all with random weights.
OTHERS = {
    "resnet34-batch8": lambda: _timm("resnet34", False, batch=8),
    "resnet26d-299px": lambda: _timm("resnet26d", False, side=299),
    "efficientnet-b0-225px": lambda: _timm("efficientnet_b0", False, side=225),
    "mobilenetv3-batch8": lambda: _timm("mobilenetv3_large_100", False, batch=8),
    "regnety-008": lambda: _timm("regnety_008", False),
    "convnext-tiny": lambda: _timm("convnext_tiny", False),
    "deit-tiny-batch8": lambda: _timm("deit_tiny_patch16_224", False, batch=8),
    "bert-512": lambda: _tokens("bert", num_hidden_layers=6),
    "llama-512": lambda: _tokens(
        "llama",
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
    "whisper-tiny-encoder": lambda: _transformer(
        "whisper", "last_hidden_state", "input_features", torch.randn(1, 80, 3000)
    ),
}


def load(name, pretrained=True):
    """One of `MODELS` or `OTHERS`, or else any timm architecture with random weights. Each process gets the same."""
    torch.manual_seed(0)
    if name in OTHERS:
        model, inputs = OTHERS[name]()
    else:
        model, inputs = MODELS[name](pretrained) if name in MODELS else _timm(name, pretrained=False)
    return model.eval(), inputs
