"""A small instance of each architecture in transformers, made by shrinking the sizes in its default configuration."""

import inspect
import itertools

import torch
import transformers
from transformers.models.auto import modeling_auto

from conformance.zoo.instances import enliven, first_that_runs, require_small

VOCABULARY = 256
# The size that each setting is lowered to, under the names that architectures give it.
_SMALL = {
    64: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim projection_dim hidden_dim
        word_embed_proj_dim output_hidden_size pooler_hidden_size true_hidden_size intra_bottleneck_size d_embed
        attention_hidden_size lru_width mamba_d_ssm encoder_hidden_size cross_attention_hidden_size out_hidden_size
        input_embedding_size output_embedding_size entity_emb_size""",
    96: """intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff mlp_dim
        moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size feed_forward_size
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size dim_feedforward
        expert_ffn_hidden_size""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads num_key_value_heads""",
    2: """num_experts_per_tok num_experts_per_token moe_topk moe_k linear_num_key_heads encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    8: "mamba_n_heads mamba_num_heads chunk_size mamba_chunk_size",
    16: """head_dim d_kv d_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim kv_lora_rank q_lora_rank
        linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_state ssm_state_size state_size rotary_dim
        num_conv_pos_embeddings num_queries global_head_dim hidden_size_per_layer_input""",
    VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size
        vocab_size_per_layer_input""",
    32: "max_source_positions",
    224: "image_size",
    1024: "max_position_embeddings",
}
SMALL = {name: size for size, names in _SMALL.items() for name in names.split()}
NEEDED = {name: size for name, size in SMALL.items() if "exp" in name or "moe" in name} | {
    "n_shared_experts": 1,
    "top_k_experts": 2,
    "index_n_heads": 4,
    "index_kv_heads": 1,
    "index_head_dim": 16,
    "index_topk": 8,
    "default_language": "en_XX",
}
DEPTHS = "num_hidden_layers num_layers n_layer n_layers depth".split()
LAYER_LISTS = "layer_types layers_block_type mlp_layer_types".split()
LAYERS = 2


def _classes():
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_MAPPING_NAMES


def names():
    return sorted(_classes())


def _sizes(settings, widths):
    """The sizes to lower a configuration to. `widths` is "small", or "heads" to keep their size, or "kept"."""
    if widths == "small":
        return SMALL
    sizes = {name: size for name, size in SMALL.items() if size in (VOCABULARY, 96, 2) or "experts" in name}
    hidden, heads = settings.get("hidden_size"), settings.get("num_attention_heads") or settings.get("num_heads")
    if widths == "heads" and type(hidden) is int and type(heads) is int:
        sizes |= {
            "hidden_size": 2 * hidden // heads,
            "num_attention_heads": 2,
            "num_heads": 2,
            "num_key_value_heads": 1,
        }
    return sizes


def _shrink(config, widths):
    settings = vars(config)
    sizes = _sizes(settings, widths)
    for name, value in list(settings.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, widths)
        elif name in DEPTHS and type(value) is int:
            settings[name] = min(value, LAYERS)
        elif name in LAYER_LISTS and isinstance(value, list) and value:
            settings[name] = (list(dict.fromkeys(value)) * LAYERS)[: min(len(value), LAYERS)]
        elif name == "depths" and isinstance(value, list | tuple):
            settings[name] = [min(depth, LAYERS) if type(depth) is int else depth for depth in value]
        elif name == "conv_dim" and isinstance(value, list | tuple):
            settings[name] = [32] * len(value)
        elif name in sizes and type(value) is int:
            settings[name] = min(value, sizes[name])
        elif name.endswith(("token_id", "token_index", "pad_index")) and type(value) is int:
            settings[name] = value if value < VOCABULARY else VOCABULARY - 1 - value % 8
    if settings.get("head_dim", 0) is None and settings.get("num_attention_heads"):
        settings["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
    if settings.get("num_key_value_heads", 0) is None:
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
    if "num_kv_shared_layers" in settings:  # too few layers are left to share
        settings["num_kv_shared_layers"] = 0
    if "use_cache" in settings:
        config.use_cache = False


def _complete(config):
    """Give values to the settings that a default configuration leaves out, or that do not fit its lowered sizes."""
    settings = vars(config)
    for name, value in list(settings.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _complete(value)
        elif value is None and name in NEEDED:
            settings[name] = NEEDED[name]
    rotation = settings.get("rope_parameters")
    if isinstance(rotation, dict) and "rope_type" in rotation:  # the shares of its angles for time, height and width
        head = settings.get("head_dim") or settings.get("hidden_size", 0) // settings.get("num_attention_heads", 1)
        angles = int(head * rotation.get("partial_rotary_factor", 1)) // 2
        rotation["mrope_section"] = [angles - 2 * (angles // 3), angles // 3, angles // 3]


def _setting(config, name, default):
    """A setting of a model or of any of its parts."""
    parts = (value for value in vars(config).values() if isinstance(value, transformers.PreTrainedConfig))
    return next((vars(part)[name] for part in (config, *parts) if vars(part).get(name)), default)


def _makers(config):
    """For each argument that the zoo can give, the ways to make it, from 0 for the first size or 1 for the second."""
    size = _setting(getattr(config, "vision_config", None) or config, "image_size", 64)
    size = tuple(size[:2]) if isinstance(size, list | tuple) else (size, size)
    channels, frames = _setting(config, "num_channels", 3), _setting(config, "num_frames", 2)
    bins = _setting(config, "num_mel_bins", _setting(config, "feature_projection_input_dim", 80))
    steps = 2 * _setting(config, "max_source_positions", 32)

    def tokens(length):
        return lambda n: torch.randint(5, min(_setting(config, "vocab_size", 99), 99), (2 + n, length + 8 * n))

    def noise(*shape, grows=()):
        return lambda n: torch.randn(2 + n, *(s + 32 * n * (dim in grows) for dim, s in enumerate(shape)))

    images = [noise(channels, 64, 64, grows=(1, 2)), noise(channels, *size), noise(frames, channels, *size)]
    stacked = [noise(64, width, grows=(0,)) for width in (128, 160, 320)]  # several frames of a spectrum in each row
    return {
        "input_ids": [tokens(24), tokens(7)],
        "decoder_input_ids": [tokens(9)],
        "pixel_values": images,
        "pixel_values_videos": images[2:],
        "input_features": [noise(64, bins, grows=(0,)), noise(bins, 64, grows=(1,)), noise(bins, steps), *stacked],
        "input_values": [
            noise(4000, grows=(0,)),
            noise(1, 4000, grows=(1,)),
            noise(_setting(config, "max_length", 64), bins),
        ],
    }


def _candidates(model):
    """Yield pairs of sets of inputs, starting with those that give the most arguments."""
    parameters = inspect.signature(model.forward).parameters
    makers = {name: ways for name, ways in _makers(model.config).items() if name in parameters}
    for count in range(len(makers), 0, -1):
        for chosen in itertools.combinations(makers, count):
            for ways in itertools.product(*map(makers.get, chosen)):
                pair = [{name: make(n) for name, make in zip(chosen, ways)} for n in range(2)]
                if "attention_mask" in parameters and "input_ids" in chosen:
                    yield [inputs | {"attention_mask": _padding(inputs["input_ids"])} for inputs in pair]
                yield pair


def _padding(ids):
    mask = torch.ones_like(ids)
    mask[1, -5:] = 0
    return mask


def _instance(name, widths, completes):
    transformers.logging.set_verbosity_error()
    title = _classes()[name]
    kind, config = (
        getattr(transformers, title if isinstance(title, str) else title[0]),
        transformers.AutoConfig.for_model(name),
    )
    _shrink(config, widths)
    if completes:
        _complete(config)
    require_small(lambda: kind(config))
    model = enliven(kind(config).float())
    return first_that_runs(model, _candidates(model))


def instance(name):
    errors = []
    # Some widths are tied to others that are not known here.
    for widths, completes in itertools.product(("small", "heads", "kept"), (False, True)):
        try:
            return _instance(name, widths, completes)
        except Exception as error:
            errors.append(error)
    raise errors[0]
