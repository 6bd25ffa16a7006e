"""`generate` has the controls of `Generator`, an interactive chat, and limits on what it reads."""

import io
import json

import pytest

import te_softmax
from onnx_ops import Generator
from onnx_ops.cli import prompts
from support.models import byte_tokenizer, tiny_gpt2

TEMPLATE = "{{ tools or '' }}{{ mood }}{% for m in messages %}<{{ m.content }}>{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer, model = byte_tokenizer(), tiny_gpt2(eos_token_id=None)
    tokenizer.chat_template = TEMPLATE
    model.generation_config.update(do_sample=True, temperature=2.0)
    return te_softmax.export_pretrained(model, tmp_path_factory.mktemp("chat"), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--min-p 0.1 --seed 1", {"min_p": 0.1, "temperature": 1, "seed": 1}),
        ("--temp 2 --seed 1 --no-reuse --cache-tokens 64", {"temperature": 2, "seed": 1}),
        ("--checkpoint-sampling --top-k 9 --seed 1", {"temperature": 2, "top_k": 9, "seed": 1}),
        ("--checkpoint-sampling --temp 0 --presence-penalty 2", {"presence_penalty": 2}),
        ("--repetition-penalty 0.5", {"repetition_penalty": 0.5}),
        (
            "--presence-penalty 1 --frequency-penalty -2",
            {"presence_penalty": 1, "frequency_penalty": -2},
        ),
        ("--stop \ufffd --stop x --logprobs 2", {"stop": ["\ufffd", "x"], "logprobs": 2}),
        ("--logits-processor rules.py:flip", {"logits_processor": lambda _, logits: -logits}),
        (
            '--tools tools.json --template-options {"mood":1}',
            {"tools": [{}], "template_options": {"mood": 1}},
        ),
    ],
)
def test_flags_are_the_keywords(flags, keywords, folder, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules.py").write_text("def flip(new, logits): return -logits")
    (tmp_path / "tools.json").write_text("[{}]\r\n", "utf-16")
    (result,) = json.loads(run("generate", folder, "--prompt", "Hi", "--json", *flags.split()).out)[
        "results"
    ]
    generator = Generator(folder)
    prompt = [{"role": "user", "content": "Hi"}] if "tools" in keywords else "Hi"
    (wanted,) = generator.generate([prompt], **keywords)
    assert wanted != generator.generate([prompt])[0]
    assert (result["token_ids"], result["text"]) == (wanted.token_ids, wanted.text)
    assert result["finish_reason"] == wanted.finish_reason
    assert result.get("logprobs") == json.loads(json.dumps(wanted.logprobs))


def test_logprobs_go_beside_the_text(folder, run):
    printed = run("generate", folder, "--prompt", "Hi", "--logprobs", 1, "--max-new-tokens", 3)
    assert len(printed.err.split("\n\n")[0].splitlines()) == 3
    assert "finished: 0 by stop, 1 by length" in printed.err


def test_interactive_chat_keeps_and_reuses_its_history(folder, run, monkeypatch):
    said = ["a" * 40, "b" * 40, "c" * 40, "d" * 60]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(said)))
    printed = run("generate", folder, "--chat", "--json", "--max-new-tokens", 5, "--device", "cpu")
    results, messages = json.loads(printed.out)["results"], []
    for text, result in zip(said[:3], results, strict=False):
        messages.append({"role": "user", "content": text})
        assert Generator(folder).generate([messages], max_new_tokens=5)[0].text == result["text"]
        messages.append({"role": "assistant", "content": result["text"]})
    assert [result["reused_tokens"] > 0 for result in results] == [False, True, True, False]
    assert printed.err.count("no longer sees the oldest turn") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tools", "[{"], "--tools is not JSON"),
        (["--tools", "missing.json"], "missing.json: No such file"),
        (["--template-options", "[]"], "expected a dict"),
        (["--logits-processor", "no_such_module:f"], "cannot find no_such_module:f"),
        (["--stop", ""], "stop has ''"),
        (["--min-p", "7"], "min_p is 7"),
    ],
)
def test_bad_flags(flags, message, folder, run):
    assert message in run("generate", folder, "--prompt", "Hi", *flags, status=1).err


def test_files_past_the_limits_are_refused(folder, run, tmp_path):
    path = tmp_path / "prompts.txt"
    with path.open("wb") as file:
        file.truncate(3 * 10**9)
    assert "larger than 256 MiB" in run("generate", folder, "--prompts-file", path, status=1).err
    path.write_text("a\n" * (prompts.MOST_PROMPTS + 1))
    assert "over 1,000,000 prompts" in run("generate", folder, "--prompts-file", path, status=1).err
