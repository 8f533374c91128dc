"""llama.cpp as a peer: write a Llama of transformers as a GGUF file, quantize it, and run it by the C interface."""

import ctypes

import gguf
import llama_cpp
import numpy as np

FORMATS = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
_SILENCE = llama_cpp.llama_log_callback(lambda *message: None)
llama_cpp.llama_log_set(_SILENCE, None)


def write_gguf(model, path):
    """Write a model in f32, with no tokenizer."""
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("only a Llama with the plain rotation can be written for llama.cpp here")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, where transformers takes halves
            weight = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source, path, format):
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = FORMATS[format]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(parameters)):
        raise SystemExit(f"llama.cpp cannot quantize {source}")


class Peer:
    """A GGUF file, with the methods of a `stepwell.Generator` that the benchmark uses. It too reuses a prefix."""

    def __init__(self, path, context, threads, flash_attention):
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = context
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, parameters)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch, self._tokens = llama_cpp.llama_batch_init(context, 0, 1), []

    def _rewind(self, count):
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, count, -1)
        del self._tokens[count:]

    def _read(self, ids, every_row=False):
        batch = self._batch
        batch.n_tokens = len(ids)
        for number, token in enumerate(ids):
            batch.token[number], batch.pos[number] = token, len(self._tokens) + number
            batch.n_seq_id[number], batch.seq_id[number][0] = 1, 0
            batch.logits[number] = every_row or number == len(ids) - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise SystemExit("llama.cpp failed to decode")
        self._tokens += ids
        rows = len(ids) if every_row else 1
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (rows, self._vocabulary))

    def logits(self, ids):
        self._rewind(0)
        return self._read(ids, every_row=True).copy()

    def generate(self, ids, max_new_tokens, stop):
        shared = next((n for n, (a, b) in enumerate(zip(self._tokens, ids)) if a != b), len(self._tokens))
        self._rewind(min(shared, len(ids) - 1))
        unread = ids[len(self._tokens) :]
        for _ in range(max_new_tokens):
            unread = [int(self._read(unread).argmax())]
            yield unread[0]
