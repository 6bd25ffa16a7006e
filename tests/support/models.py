"""Small models and transformers' own greedy generation."""

import tokenizers
import torch
import transformers

CHAT_TEMPLATE = """\
{% for message in messages %}
  {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
  {% if message.role == "assistant" %}
    {% generation %}A: {{ message.content }}{% endgeneration %}
  {% else %}{{ message.role }}: {{ message.content | tojson }}{% endif %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}A: {% endif %}"""


def tiny_gpt2(**changes):
    """Its weights are large enough for every token to depend on the whole context."""
    torch.manual_seed(0)
    settings = {"n_layer": 2, "n_head": 4, "n_embd": 64, "n_positions": 192, "vocab_size": 257}
    settings |= {"initializer_range": 0.3, "bos_token_id": 256, "eos_token_id": 256}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings | changes)).eval()


def tiny(name, **changes):
    """A transformers class of any other family, likewise."""
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    settings = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 4, "intermediate_size": 48, "initializer_range": 0.3}
    settings |= {"max_position_embeddings": 70}
    if name.endswith("CausalLM"):
        settings |= {"num_key_value_heads": 2, "bos_token_id": 256, "eos_token_id": 256}
    if name.startswith("DistilBert"):
        settings["hidden_dim"] = settings.pop("intermediate_size")
    model = model_class(model_class.config_class(**settings | changes)).eval()
    for weight in model.parameters():  # biases start as zeros, which would hide their loss
        weight.data += 0.05 * torch.randn_like(weight)
    return model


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
