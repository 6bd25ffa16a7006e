import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime as ort
import pytest
import torch

import onnx_ops
import te_softmax
from support import ROOT
from support.models import CHAT_TEMPLATE, byte_tokenizer, greedy, tiny

EXAMPLES = ROOT / "export_examples"
COUNTS = "ONNX Runtime counts: 1 4 7 10 13 16 19 22 25 28 31 34 37"
RUNS = [
    ("cached_attention.py", [], "", "fused=False on"),
    ("train_packed_bert.py", ["--steps", "60"], "", "fused=False matches PyTorch"),
    ("own_gpt.py", [], "", "The model that you train is the model that you ship."),
    ("megatron_gpt.py", [], "", COUNTS),
    ("megatron_gpt.py", [], "64", COUNTS),
    ("megatron_gpt.py", ["--torchscript"], "", COUNTS),
    ("megatron_gpt.py", ["--torchscript"], "64", COUNTS),
]


def test_every_example_is_run():
    own_tests = {"train_gpt.py", "embeddings.py", "classifier.py", "chat.py", "split_keys.py"}
    assert {*own_tests, *(run[0] for run in RUNS)} == {path.name for path in EXAMPLES.glob("*.py")}


@pytest.mark.parametrize(("script", "arguments", "limit", "wanted"), RUNS)
def test_example(script, arguments, limit, wanted, monkeypatch, capsys):
    monkeypatch.setenv("NVTE_ONNX_KVCACHE_MAX_SEQ_LEN", limit)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert wanted in capsys.readouterr().out


def test_trained_gpt_follows_sdpa_and_ships(device, monkeypatch, capsys):
    steps = "60" if device == "cpu" else "300"
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--device", device, "--steps", steps])
    runpy.run_path(str(EXAMPLES / "train_gpt.py"), run_name="__main__")
    printed = capsys.readouterr().out
    curve = [(float(a), float(b)) for a, b in re.findall(r"ours (\S+), SDPA (\S+)", printed)]
    assert len(curve) == 10 and curve[-1][0] < 0.75 * curve[0][0]
    assert all(ours == pytest.approx(sdpa, rel=0.02) for ours, sdpa in curve)
    texts = re.findall(r"(?:PyTorch|library|stock ONNX Runtime): (.*)", printed)
    assert len(texts) == 3 and len(set(texts)) == 1


def test_two_ranks_with_half_of_the_keys_each():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "split_keys.py"], text=True)
    for rank in (0, 1):
        for causal in (False, True):
            assert f"rank {rank}, causal={causal}: the result and gradients match" in printed


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.download
def test_embeddings(run_example):
    assert run_example("embeddings.py").splitlines()[0].endswith("Reset it from the login page.")


def test_classifier(run_example, tmp_path):
    model, tokenizer = tiny("DistilBertForSequenceClassification", num_labels=5), byte_tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    texts = ["good", "rather bad"]
    logits = [model(torch.tensor([tokenizer.encode(text)])).logits for text in texts]
    wanted = [
        f"LABEL_{row.argmax()} {row.softmax(-1).max():.2f} {text}"
        for row, text in zip(logits, texts, strict=True)
    ]
    assert run_example("classifier.py", "--model", tmp_path, *texts).splitlines() == wanted


def test_chat(run_example, tmp_path, monkeypatch):
    model, tokenizer = tiny("LlamaForCausalLM", max_position_embeddings=400), byte_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "stdin", ["Hi\n", "And?\n"])
    messages, wanted = [], ""
    for question in ("Hi", "And?"):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.decode(greedy(model, [prompt], 9)[0], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        wanted += answer + "\n"
    assert run_example("chat.py", "--model", tmp_path, "--max-new-tokens", 9) == wanted


def built(name, tmp_path, compiler="c++"):
    headers = EXAMPLES.parent / "build/onnxruntime/include/onnxruntime/core/session"
    if not headers.is_dir() or not shutil.which(compiler):
        pytest.skip(f"it needs {compiler}, and ONNX Runtime's headers, which .ci/run fetches")
    (runtime,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    for file in runtime.parent.glob("libonnxruntime_providers_*"):
        (tmp_path / file.name).symlink_to(file)
    links = {"libonnxruntime.so": runtime, "libonnxruntime.so.1": runtime}
    for link, file in (links | {"libte_softmax.so": onnx_ops.library_path()}).items():
        (tmp_path / link).symlink_to(file)
    command = [compiler, "-std=c++17", f"-I{headers}", f"-I{ROOT}/csrc/include", f"-L{tmp_path}"]
    command += [EXAMPLES / f"{name}.cpp", "-lonnxruntime", "-lte_softmax", "-o", tmp_path / name]
    subprocess.run([*command, "-Xlinker", f"-rpath={tmp_path}"], check=True)
    return [tmp_path / name, onnx_ops.library_path()]


def test_server_in_cpp(tmp_path):
    program = built("serve", tmp_path)
    model = tiny("BertForSequenceClassification", num_labels=3)
    path = te_softmax.export_pretrained(model, tmp_path / "folder") / "model.onnx"
    printed = subprocess.check_output([*program, path], input="5 9 200\n7\n", text=True)
    actual = torch.tensor([list(map(float, line.split())) for line in printed.splitlines()])
    wanted = torch.cat([model(torch.tensor([ids])).logits for ids in ([5, 9, 200], [7])])
    torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=1e-4)


def test_generation_in_cpp(tmp_path):
    program, model = built("generate", tmp_path), tiny("LlamaForCausalLM", eos_token_id=None)
    path = te_softmax.export_pretrained(model, tmp_path / "folder") / "model.onnx"
    printed = subprocess.check_output([*program, path, "12"], input="5 9 200\n7\n", text=True)
    actual = [list(map(int, line.split())) for line in printed.splitlines()]
    assert actual == greedy(model, [[5, 9, 200], [7]], 12)


def test_generation_in_cpp_with_a_cuda_graph(device, run, tmp_path):
    program = built("generate_cuda", tmp_path, "nvcc")
    assert "usage" in subprocess.run(program, capture_output=True, text=True).stderr
    if device == "cuda":
        model = tiny("LlamaForCausalLM", eos_token_id=None, head_dim=16)
        run("tune", te_softmax.export_pretrained(model, tmp_path / "folder"), tmp_path / "t.onnx")
        command = [*program, tmp_path / "t.onnx", "12", "64"]
        printed = subprocess.check_output(command, input="5 9 200\n7\n", text=True)
        actual = [list(map(int, line.split())) for line in printed.splitlines()]
        assert actual == greedy(model, [[5, 9, 200], [7]], 12)
