"""Control codes in foreign text are shown as text on a terminal, and kept everywhere else."""

import contextlib
import json
import os
import pty
import shutil
import subprocess
import sys
import tty

import onnx
import onnx.parser
import pytest
import tokenizers

from onnx_ops.cli import terminal

RAW, SHOWN = "\x1b]0;title\x07\r\x9b2J\x7f", r"\x1b]0;title\x07\r\x9b2J\x7f"


def on_a_terminal(*arguments):
    """All that the command sends to it, on either stream."""
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    command, said = [sys.executable, "-m", "onnx_ops", *arguments], b""
    environment = os.environ | {"PYTHONUTF8": "1", "TQDM_DISABLE": "1"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(ours, 4096):
                said += chunk
    os.close(ours)
    return said.decode()


def assert_is_shown(said):
    assert SHOWN in said and not set(said) & set("\x1b\x07\x9b\x7f")


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def test_lines_tabs_and_other_scripts_are_left_alone():
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    with open(ours, "rb", 0) as screen, open(theirs, "w", encoding="utf-8") as stream:
        terminal.escaping(stream).write("a\tb\\n é 你好 👩\u200d💻\0\b\n")
        assert screen.read(99).decode() == "a\tb\\n é 你好 👩\u200d💻\\x00\\x08\n"


@pytest.mark.parametrize("prompts", [["a"], ["a", "b"]], ids=["streamed", "batch"])
def test_generated_text(prompts, copy, run):
    tokenizer = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.decoder = tokenizers.decoders.Replace(tokenizers.Regex(".+"), RAW)
    tokenizer.save(str(copy / "tokenizer.json"))
    command = ["generate", copy, "--max-new-tokens", "1", "--device", "cpu", "--prompt", *prompts]
    assert_is_shown(on_a_terminal(*command))
    assert run(*command).out.startswith(f"a{RAW}")
    assert json.loads(on_a_terminal(*command, "--json"))["results"][0]["text"] == RAW


def test_a_templates_error(copy, run):
    manifest = json.loads((copy / "te_softmax.json").read_text())
    manifest["chat_template"] = "{{ raise_exception(" + ascii(f"{RAW}!") + ") }}"
    (copy / "te_softmax.json").write_text(json.dumps(manifest))
    command = ["generate", copy, "--chat", "--prompt", "a", "--device", "cpu"]
    assert_is_shown(on_a_terminal(*command))
    printed = run(*command, "--json", status=1)
    assert RAW in printed.err and RAW in json.loads(printed.out)["error"]


def test_a_nodes_name_in_a_report(run, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 15]> g (float[2] x) => (float[2] y) { y = Softmax(x) }'
    )
    model.graph.node[0].name = RAW
    onnx.save(model, tmp_path / "in.onnx")
    command = ["fuse", tmp_path / "in.onnx", tmp_path / "out.onnx"]
    assert_is_shown(on_a_terminal(*command))
    assert RAW in run(*command).out


def test_the_name_of_a_node_that_fails(copy):
    model = onnx.load(copy / "model.onnx")
    node = next(
        node for node in model.graph.node if node.op_type == "Gather" and "wte" in node.input[0]
    )
    table = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[0])
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table)[:2], "short")
    )
    node.name, node.input[0] = RAW, "short"
    onnx.save(model, copy / "model.onnx")
    assert_is_shown(on_a_terminal("generate", copy, "--prompt", "z", "--device", "cpu"))
