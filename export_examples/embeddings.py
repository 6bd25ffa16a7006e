"""Ranks answers by how near their sentence embeddings are to a question's."""

import tempfile

import numpy as np

import onnx_ops
import te_softmax

QUESTION = "I forgot my password. What now?"
ANSWERS = [
    "Parcels usually arrive within three working days, or five outside the country.",
    "Reset it from the login page.",
    "We are closed on Sundays.",
]

with tempfile.TemporaryDirectory() as scratch:
    folder = te_softmax.export_pretrained("sentence-transformers/all-MiniLM-L6-v2", scratch)
    # Nothing from here on needs torch or transformers.
    session = onnx_ops.session(folder / "model.onnx")
    tokenizer = onnx_ops.load_tokenizer(folder, pad=True, truncate=True)

encoded = tokenizer.encode_batch([QUESTION, *ANSWERS])
feeds = {
    "input_ids": np.array([e.ids for e in encoded]),
    "attention_mask": np.array([e.attention_mask for e in encoded]),
    "token_type_ids": np.array([e.type_ids for e in encoded]),
}
(hidden,) = session.run(["last_hidden_state"], feeds)
sums = hidden.sum(axis=1)  # padded positions hold zeros
question, *answers = sums / np.linalg.norm(sums, axis=1, keepdims=True)
for nearness, answer in sorted(zip(answers @ question, ANSWERS, strict=True), reverse=True):
    print(f"{nearness:5.2f}  {answer}")
