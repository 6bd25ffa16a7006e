"""Ranks answers by how near their sentence embeddings are to a question's."""

import tempfile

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
    encoder = onnx_ops.Encoder(folder)

question, *answers = encoder.embed([QUESTION, *ANSWERS])  # this model's vectors have length 1
for nearness, answer in sorted(zip(answers @ question, ANSWERS, strict=True), reverse=True):
    print(f"{nearness:5.2f}  {answer}")
