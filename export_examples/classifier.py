"""Labels texts with a sequence classifier's own head."""

import argparse
import json
import tempfile

import numpy as np

import onnx_ops
import te_softmax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", nargs="*", default=["A joy to watch.", "Two hours that I want back."])
parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    folder = te_softmax.export_pretrained(args.model, scratch, task="sequence-classification")
    # Nothing from here on needs torch or transformers.
    session = onnx_ops.session(folder / "model.onnx")
    tokenizer = onnx_ops.load_tokenizer(folder, pad=True, truncate=True)
    manifest = json.loads((folder / "te_softmax.json").read_text())

encoded = tokenizer.encode_batch(args.texts)
fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
feeds = {
    argument.name: np.array([getattr(e, fields[argument.name]) for e in encoded])
    for argument in session.get_inputs()
}
for logits, text in zip(session.run(["logits"], feeds)[0], args.texts, strict=True):
    probability = 1 / np.exp(logits - logits.max()).sum()
    print(f"{manifest['labels'][logits.argmax()]} {probability:.2f} {text}")
