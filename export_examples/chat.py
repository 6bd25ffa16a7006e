"""Chats with SmolLM2: each line of standard input is your turn. Ctrl-D ends it."""

import argparse
import sys
import tempfile

import onnx_ops
import te_softmax
from onnx_ops.cli import terminal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--max-new-tokens", type=int, default=200)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    generator = onnx_ops.Generator(te_softmax.export_pretrained(args.model, scratch))
    print("Ask away.", file=sys.stderr)
    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        answer = ""
        for token in generator.stream([messages], max_new_tokens=args.max_new_tokens):
            answer += token.text or ""
            print(token.text, end="", file=terminal.escaping(sys.stdout), flush=True)
        print()
        messages.append({"role": "assistant", "content": answer})
