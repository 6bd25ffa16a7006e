"""Writes what this version exports, with the right results, to a new folder under fixtures/.

    python tests/make_fixtures.py 0.2.0

The results come from transformers, sentence-transformers and reference.py. Folders that exist are
never rewritten.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import onnx_ops
import te_softmax
from onnx_ops.artifact.manifest import Manifest
from onnx_ops.cli.program import main
from support import reference
from support.families import family
from support.models import CHAT_TEMPLATE, byte_tokenizer, greedy, tiny, tiny_gpt2
from support.paths import as_tuple, export
from support.problems import (
    Attention,
    CachedAttention,
    PackedAttention,
    PackedSoftmax,
    PagedAttention,
    Softmax,
)
from te_softmax.folders import proof

EXTRAS = {"mask": (2, 1, 1, 9), "bias": (4, 3, 9)}
BAND = {"scale": 0.7, "window": (4, 1), "align": "top_left"}
OPTIONS = {"sinks": True, "slopes": 0.3, "return_lse": True}
PROBLEMS = {
    "softmax": Softmax(2, 4, 3, 9, causal=True),
    "softmax-full": Softmax(2, 4, 3, 9, **BAND, **EXTRAS),
    "packed-softmax": PackedSoftmax(2, seqlens=[3, 0, 5], key_bias=True, scale=0.5),
    "attention": Attention(2, 4, 2, 3, 9, 8, causal=True),
    "attention-full": Attention(2, 4, 2, 3, 9, 8, softcap=2.0, **BAND, **EXTRAS),
    "cached": CachedAttention(2, 4, 2, 3, 9, 8, lengths=(0, 6), window=(3, 0), **EXTRAS),
    "packed": PackedAttention(4, 2, 8, sequences=((2, 5), (4, 4)), tail=1, causal=True),
    "attention-options": Attention(2, 4, 2, 3, 9, 8, invariant=True, **BAND, **EXTRAS, **OPTIONS),
    "cached-options": CachedAttention(2, 4, 2, 3, 9, 8, lengths=(0, 6), **OPTIONS),
    "packed-options": PackedAttention(4, 2, 8, sequences=((2, 5), (4, 4)), tail=1, **OPTIONS),
    "paged": PagedAttention(2, 1, 8, sequences=((15, 3), (4, 0), (35, 1)), tail=1, window=(9, 0)),
    "paged-options": PagedAttention(2, 1, 8, sequences=((15, 3), (0, 2)), **OPTIONS),
}


def write_operator(path, problem):
    inputs = problem.inputs(torch.float32)
    path.write_bytes(export(problem.function(te_softmax), inputs, fused=True))
    outputs = as_tuple(problem.function(reference)(*reference.in_float64(inputs)))
    tensors = {f"x{i}": t for i, t in enumerate(inputs)}
    np.savez(
        path.with_suffix(".npz"), **tensors, **{f"y{i}": t.float() for i, t in enumerate(outputs)}
    )


def write_decoder(folder, model):
    tokenizer, texts = byte_tokenizer(), ["Hi", "One that outgrows 40 tokens as it goes"]
    tokenizer.chat_template = CHAT_TEMPLATE
    te_softmax.export_pretrained(model, folder, tokenizer=tokenizer)
    asked = [{"role": "user", "content": texts[0]}]
    prompts = [*map(tokenizer.encode, texts)]
    prompts.append(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
    # Each alone, since in transformers longrope follows the longest row of a batch.
    tokens = [greedy(model, [prompt], 8)[0] for prompt in prompts]
    expected = {"prompts": [*texts, asked], "token_ids": tokens}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_quantised(folder, model):
    """No source gives these tokens. They come from the file's standard operators."""
    te_softmax.export_pretrained(model, folder, weights="int4", cache_dtype="int8")
    options, prompts = ort.SessionOptions(), [[5, 9, 20], list(range(30, 50))]
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    generator = onnx_ops.Generator(folder, device="cpu", fused=False, options=options)
    tokens = [result.token_ids for result in generator.generate(prompts, max_new_tokens=8)]
    (folder / "quantised.json").write_text(
        json.dumps({"prompts": prompts, "token_ids": tokens}) + "\n"
    )


def write_encoder(folder, model):
    te_softmax.export_pretrained(model, folder)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 0, 1]])
    inputs = {"input_ids": torch.randint(257, (3, 5)), "attention_mask": mask}
    inputs["token_type_ids"] = inputs["input_ids"] % 2
    np.savez(folder / "expected.npz", **inputs, y0=model(**inputs).logits.detach())


def write_embedder(folder, model):
    tokenizer, texts = byte_tokenizer(), ["Hi", "A longer one, past the window"]
    tokenizer.pad_token = tokenizer.eos_token
    with tempfile.TemporaryDirectory() as source:
        for part in (model, tokenizer):
            part.save_pretrained(source)
        parts = [modules.Transformer(source, max_seq_length=20), modules.Pooling(16, "cls")]
        parts += [modules.Dense(16, 4), modules.Normalize()]
        theirs = SentenceTransformer(modules=parts, device="cpu")
        theirs.save(f"{source}/saved", create_model_card=False)
        te_softmax.export_pretrained(f"{source}/saved", folder)
    manifest = folder / "te_softmax.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"source": None}) + "\n")
    expected = {"texts": texts, "vectors": theirs.encode(texts).tolist()}
    (folder / "vectors.json").write_text(json.dumps(expected) + "\n")


def write_tuned(folder, model, weights=None):
    """With the logits after a prompt, whose caches hold just that."""
    folder.mkdir()
    ids, is_decoder = torch.randint(128, (2, 5)), model.can_generate()
    inputs = {"input_ids": ids, "attention_mask": ids >= 0 if is_decoder else 0 * ids + 1}
    logits = model(ids).logits.detach()
    with tempfile.TemporaryDirectory() as source:
        manifest = Manifest.read(te_softmax.export_pretrained(model, source, weights=weights))
        main(["tune", source, str(folder / "tuned.onnx")])
        if is_decoder:
            logits = logits[:, -1]
            inputs |= {"position_ids": torch.arange(5).repeat(2, 1), "lengths": 0 * ids[:, 0]}
            for name, (heads, size) in manifest.cache_shapes("past").items():
                inputs[name] = torch.zeros(2, heads, 5, size)
        if weights:  # no source gives these, so they come from the export's standard operators
            run = proof.run_with(Path(source))
            logits = run({name: t.numpy() for name, t in inputs.items()})["logits"]
    np.savez(folder / "tuned.npz", **inputs, logits=logits)


def write_all_tuned(root):
    small = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2}
    small |= {"max_position_embeddings": 16, "num_key_value_heads": 1}
    write_tuned(root / "tuned-gemma3", family("gemma3_text", **small))
    write_tuned(root / "tuned-phi3", family("phi3", **small))
    sizes = {"n_embd": 32, "n_head": 1, "n_inner": 16, "rotary_dim": 16, "n_positions": 16}
    write_tuned(root / "tuned-gptj", family("gptj", **sizes))
    small |= {"num_hidden_layers": 1, "vocab_size": 128}
    write_tuned(root / "tuned-modernbert", family("modernbert", **small | {"layer_types": None}))
    small |= {"hidden_size": 64, "intermediate_size": 32, "tie_word_embeddings": True}
    small |= {"num_key_value_heads": 2}
    for weights in ("int8", "int4"):
        write_tuned(root / f"tuned-{weights}", family("llama", **small), weights)


if __name__ == "__main__":
    root = Path(__file__).resolve().parent / "fixtures" / sys.argv[1]
    root.mkdir()
    torch.manual_seed(0)
    for name, problem in PROBLEMS.items():
        write_operator(root / f"{name}.onnx", problem)
    write_decoder(root / "gpt2", tiny_gpt2(n_embd=16, n_head=2, n_positions=48))
    small = {"hidden_size": 16, "intermediate_size": 16}
    write_decoder(root / "mistral", tiny("MistralForCausalLM", **small, sliding_window=5))
    write_encoder(root / "bert", tiny("BertForSequenceClassification", **small))
    write_quantised(root / "int4", tiny("LlamaForCausalLM", **small, num_attention_heads=2))
    small |= {"vocab_size": 257, "num_attention_heads": 2}
    write_decoder(root / "gemma2", family("gemma2", **small, head_dim=8))
    write_decoder(
        root / "longrope",
        family("phi3 longrope", **small | {"num_attention_heads": 1}, num_key_value_heads=1),
    )
    write_decoder(root / "bloom", family("bloom", vocab_size=257, hidden_size=16, n_head=2))
    write_embedder(root / "embedder", family("modernbert", **small))
    write_all_tuned(root)
