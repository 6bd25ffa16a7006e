"""Small GPT-2 models and transformers' own greedy generation."""

import tokenizers
import torch
import transformers


def tiny_gpt2(**changes):
    """Its weights are large enough for every token to depend on the whole context."""
    torch.manual_seed(0)
    settings = {"n_layer": 2, "n_head": 4, "n_embd": 64, "n_positions": 192, "vocab_size": 257}
    settings |= {"initializer_range": 0.3, "bos_token_id": 256, "eos_token_id": 256}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings | changes)).eval()


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>"
    )


def greedy(model, prompts, count, **keywords):
    """The new tokens of a left-padded batch, each cut after its end-of-text token."""
    width, eos = max(map(len, prompts)), model.generation_config.eos_token_id
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor(
        [[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device
    )
    rows = model.generate(
        ids, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0, **keywords
    )
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows[:, width:].tolist()]
