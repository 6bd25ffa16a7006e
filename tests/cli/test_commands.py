import inspect
import io
import json
import os
import re
import subprocess
import sys

import pytest

import onnx_ops
import te_softmax
from onnx_ops.cli.program import COMMANDS, main
from support.models import CHAT_TEMPLATE


def test_generate_exports_once_and_reports(checkpoint, run, device):
    command = [
        "generate",
        checkpoint,
        "--prompt",
        "Hello there",
        "--prompt",
        "Hi",
        "--max-new-tokens",
        9,
        "--device",
        device,
    ]
    first, second = run(*command), run(*command)
    assert "Exporting" in first.err and "Exporting" not in second.err
    (folder,) = (checkpoint.parent / "cache").iterdir()
    a, b = onnx_ops.Generator(folder, device=device).generate(
        ["Hello there", "Hi"], max_new_tokens=9
    )
    assert first.out == second.out == f"Hello there{a.text}\n\nHi{b.text}\n"
    assert re.search(
        rf"18 tokens in .* tokens/s.*\nprovider: {device.upper()}Exec.*\nkernels:  "
        rf"{device}_attention",
        second.err,
    )

    os.utime(checkpoint / "model.safetensors", (0, 0))
    assert "Exporting" in run(*command).err


def test_export_then_sample(checkpoint, run, tmp_path):
    run("export", checkpoint, tmp_path / "out", "--dtype", "fp16")
    command = [
        "generate",
        tmp_path / "out",
        "--prompt",
        "a",
        "--top-k",
        50,
        "--top-p",
        0.99,
        "--seed",
    ]
    assert run(*command, 1).out == run(*command, 1, "--temperature", 1).out != run(*command, 2).out
    assert "standard ONNX operators only" in run(*command, 1, "--no-fused").err
    assert "exported as float16" in run(*command, 1, "--dtype", "fp32", status=1).err


def test_chat(checkpoint, run, tmp_path):
    command = ["generate", checkpoint, "--prompt", "Hi", "--device", "cpu"]
    assert "no chat template" in run(*command, "--chat", status=1).err
    (checkpoint / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    run("export", checkpoint, tmp_path / "out")
    messages = [{"role": "system", "content": "Rhyme"}, {"role": "user", "content": "Hi"}]
    both, alone = onnx_ops.Generator(tmp_path / "out", device="cpu").generate(
        [messages, messages[1:]]
    )
    assert run(*command, "--system", "Rhyme").out == both.text + "\n"
    assert run(*command, "--chat").out == alone.text + "\n"


def test_serving_needs_no_torch(checkpoint, run, tmp_path, device):
    run("export", checkpoint, tmp_path / "out")
    arguments = ["generate", str(tmp_path / "out"), "--prompt", "a", "--device", device]
    script = "import sys; sys.modules.update(torch=None, transformers=None); "
    script += "from onnx_ops.cli.program import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.decode() == run(*arguments).out


def in_new_process(*commands, before=""):
    """What these command lines printed, and the packages that were imported by the end."""
    script = f"""
import sys
{before}
from onnx_ops.cli.program import main
for arguments in {[list(map(str, command)) for command in commands]!r}:
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    print("status", status, file=sys.stderr)
print(*sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result, set(result.stdout.splitlines()[-1].split())


def test_help_imports_nothing_slow():
    names = [module.__name__.rpartition(".")[2] for module in COMMANDS]
    result, imported = in_new_process(["--help"], *([name, "--help"] for name in names))
    assert result.stderr == "status 0\n" * (1 + len(names))
    assert all(f"usage: te-softmax {name} " in result.stdout for name in names)
    assert not imported & {"torch", "transformers", "onnx", "onnxruntime", "numpy", "tokenizers"}


def test_generating_from_an_export_or_the_cache_imports_no_torch(checkpoint, exported, run):
    commands = [["generate", model, "--prompt", "a"] for model in (checkpoint, exported)]
    wanted = "".join(run(*command).out for command in commands)
    result, imported = in_new_process(*commands)
    assert result.stderr.count("status 0\n") == 2 and result.stdout.startswith(wanted)
    assert not imported & {"torch", "transformers", "te_softmax"}


@pytest.mark.parametrize("package", ["torch", "transformers"])
def test_a_missing_package_is_named(package, checkpoint, exported, run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    for command in (
        ["export", checkpoint, tmp_path / "out"],
        ["verify", exported],
        ["generate", checkpoint, "--prompt", "a"],
    ):
        assert f"needs {package}; run `pip install {package}`" in run(*command, status=1).err
    assert os.listdir(tmp_path) == ["checkpoint"]


def test_ctrl_c_while_torch_is_imported(exported):
    interrupt = (
        # A job in the background inherits an ignored Ctrl-C.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.addaudithook(lambda event, about: event == 'import' "
        "and about[0] == 'torch' and signal.raise_signal(signal.SIGINT))"
    )
    result, _ = in_new_process(["verify", exported], before=interrupt)
    assert result.stderr == "status 130\n"


def test_verify_has_the_functions_default_length(capsys):
    """The command cannot import it."""
    default = inspect.signature(te_softmax.verify_pretrained).parameters["max_length"].default
    with pytest.raises(SystemExit):
        main(["verify", "--help"])
    assert re.search(rf"input;\s+default:\s+{default}\s", capsys.readouterr().out)


PROMPTS = ["Hello there", "naïve\u2028café", "日本"]


@pytest.mark.parametrize(
    ("encoding", "between"),
    [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-8", "\r"),
        ("utf-8", " \n\n\t\n"),
        ("utf-8-sig", "\n\ufeff"),
        ("utf-16", "\r\n\r\n"),
    ],
)
def test_prompts_file(encoding, between, exported, run, tmp_path, monkeypatch):
    data, command = (between.join(PROMPTS) + between).encode(encoding), ["generate", exported]
    (file := tmp_path / "my prompts é.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    wanted = run(*command, "--prompt", *PROMPTS).out
    assert [run(*command, "--prompts-file", name).out for name in (file, "-")] == [wanted] * 2


def test_batch_size_does_not_change_the_results(exported, run):
    command = ["generate", exported, "--prompt", "a", "a", "bcd", "--top-k", 99, "--seed", 1]
    whole, cut = (
        json.loads(run(*command, "--json", "--max-batch", n).out)["results"] for n in (3, 1)
    )
    assert whole == cut and whole[0] != whole[1]


def test_json_in_folders_with_spaces_and_accents(checkpoint, run, tmp_path, device):
    source, folder = checkpoint.rename(tmp_path / "modèle un"), tmp_path / "año nuevo" / "日本 語"

    def answer(*arguments):
        printed = run(*arguments, "--json")
        assert json.loads(printed.out)["ok"] is True
        return json.loads(printed.out), printed.err

    exported, progress = answer("export", source, folder)
    assert (exported["folder"], exported["manifest"]["layers"]) == (str(folder), 2)
    assert re.search("(?s)Loading the model.*Writing the graph.*Checking the fused", progress)
    rows = answer("verify", folder, "--device", device)[0]["rows"]
    assert rows and all(row["ok"] and row["error"] <= row["allowed"] for row in rows)
    (wanted,) = onnx_ops.Generator(folder, device=device).generate(["é"])
    for model in (folder, source):
        assert answer("generate", model, "--prompt", "é", "--device", device)[0]["results"] == [
            {"prompt": "é", "text": wanted.text, "token_ids": wanted.token_ids}
            | {"finish_reason": "length", "reused_tokens": 0}
        ]
    assert answer("fuse", folder / "model.onnx", folder / "à b.onnx")[0]["nodes"] == []
    assert answer("info")[0]["library"] == onnx_ops.library_path()


def test_output_that_the_terminal_cannot_show(exported):
    command = [sys.executable, "-m", "onnx_ops", "generate", exported, "--prompt", "日"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert printed.startswith(rb"\u65e5")


def test_info(run):
    out = run("info").out
    assert onnx_ops.library_path() in out
    for name in ("torch", "onnxruntime", "providers", "GPU", "default device"):
        assert re.search(rf"^{name} +\S", out, re.MULTILINE)
