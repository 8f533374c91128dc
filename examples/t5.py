"""Translate with T5, for batches of any size and length, with the encoder and every decoding step compiled."""

import torch
import transformers
from torch.fx.experimental import _config as shape_settings


def compile_t5(model):
    """Compile `model` in place, and return a function to call in place of its `generate`."""
    # With `fullgraph`, reaching Dynamo's recompile limit is an error. Without it, the model goes on in eager PyTorch.
    settings = {"backend": "stepwell", "dynamic": True, "fullgraph": True, "options": {"freeze": True, "strict": True}}
    model.forward = torch.compile(model.forward, **settings)
    model.encoder.forward = torch.compile(model.encoder.forward, **settings)  # `generate` calls it directly

    def generate(input_ids, attention_mask, **options):
        # Dynamo traces a length of 1 apart, so pad it.
        padding = (0, max(2 - input_ids.shape[1], 0))
        input_ids = torch.nn.functional.pad(input_ids, padding, value=model.config.pad_token_id)
        attention_mask = torch.nn.functional.pad(attention_mask, padding)
        # By default, sizes that happen to be equal in the first call are assumed to be equal in all.
        with shape_settings.patch(use_duck_shape=False):
            return model.generate(input_ids=input_ids, attention_mask=attention_mask, **options)

    return generate


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    generate = compile_t5(transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").eval())
    for sentences in (
        ["The house is small.", "Good morning!"],
        ["Where is the station?"],
        ["Yes.", "No.", "Thank you."],
    ):
        prompts = [f"translate English to German: {sentence}" for sentence in sentences]
        tokens = generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=30)
        print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")


if __name__ == "__main__":
    main()
