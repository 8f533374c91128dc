"""Run the files of `ship.py` with NumPy and `tokenizers` alone: `python serve.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np

import stepwell

PAD, END = 0, 1  # T5's tokens; it also starts from PAD


def decode(folder, input_ids, attention_mask, most=30):
    """T5's greedy tokens. The cache belongs to this call, so others may use the programs at the same time."""
    start, step = stepwell.load(folder / "start.stepwell"), stepwell.load(folder / "step.stepwell")
    tokens = np.full((len(input_ids), 1), PAD)
    result = start(input_ids, attention_mask, tokens)
    encoded = (result.encoder_last_hidden_state,)
    while True:
        ended = (tokens == END).any(1, keepdims=True)
        tokens = np.hstack([tokens, np.where(ended, PAD, result.logits.argmax(-1))])
        if tokens.shape[1] > most or (tokens == END).any(1).all():
            return tokens
        result = step(attention_mask, tokens[:, -1:], encoded, result.cache)


def tokenize(name, texts):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(name)
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(texts)
    return tokenizer, np.array([text.ids for text in encoded]), np.array([text.attention_mask for text in encoded])


if __name__ == "__main__":
    folder, texts = Path(sys.argv[1]), ["The house is small.", "It is a tiny home.", "Where is the station?"]
    _, *inputs = tokenize("sentence-transformers/all-MiniLM-L6-v2", texts)
    embeddings = stepwell.load(folder / "embed.stepwell")(*inputs)
    print(np.round(embeddings @ embeddings.T, 2))
    tokenizer, *inputs = tokenize("google-t5/t5-small", [f"translate English to German: {text}" for text in texts])
    print(*tokenizer.decode_batch(decode(folder, *inputs).tolist()), sep="\n")
