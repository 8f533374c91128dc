"""Compile MiniLM and T5 to files that `serve.py` runs where no framework is installed: `python ship.py FOLDER`."""

import sys
from pathlib import Path

import torch
import transformers

import stepwell

OPEN = torch.export.Dim.DYNAMIC
TOKENS = {0: OPEN, 1: OPEN}  # any batch and any length


class Embed(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((states * attention_mask[..., None]).sum(1), dim=-1)


def ship_embeddings(encoder, folder):
    ids = torch.ones(2, 9, dtype=torch.long)
    stepwell.compile(Embed(encoder).eval(), (ids, ids), dynamic_shapes=(TOKENS, TOKENS)).save(folder / "embed.stepwell")


def ship_t5(model, folder):
    """One program reads the prompt and starts the cache. The other takes the cache, and returns it one token longer."""
    ids, token = torch.ones(2, 9, dtype=torch.long), torch.zeros(2, 1, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": ids, "decoder_input_ids": token}
    shapes = {"input_ids": TOKENS, "attention_mask": TOKENS, "decoder_input_ids": {0: OPEN}}
    stepwell.compile(model, inputs, dynamic_shapes=shapes).save(folder / "start.stepwell")

    with torch.no_grad():
        started = model(ids, ids, token.repeat(1, 3))
    del inputs["input_ids"], shapes["input_ids"]
    inputs |= {"encoder_outputs": (started.encoder_last_hidden_state,), "cache": started.cache}
    shapes |= {"encoder_outputs": (TOKENS,), "cache": {0: OPEN, 2: OPEN}}
    stepwell.compile(model, inputs, dynamic_shapes=shapes).save(folder / "step.stepwell")


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    ship_embeddings(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), folder)
    ship_t5(transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").eval(), folder)
