"""The README's and the docs' snippets run as written, and their links and pictures are right.

Tiny checkpoints in folders with the models' names stand in for the downloads.
"""

import inspect
import re
import shlex
import shutil

import pytest
import torch

import onnx_ops
import te_softmax
from support import ROOT
from support.models import CHAT_TEMPLATE, byte_tokenizer, tiny, tiny_gpt2
from support.paths import export

PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """What the snippets take for granted."""
    folder, tokenizer = tmp_path_factory.mktemp("given"), byte_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    for name, model in {
        "distilbert/distilgpt2": tiny_gpt2(vocab_size=4000),
        "openai-community/gpt2": tiny_gpt2(),
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny("LlamaForCausalLM", max_position_embeddings=99),
        "sentence-transformers/all-MiniLM-L6-v2": tiny("BertModel"),
        "cross-encoder/ms-marco-MiniLM-L6-v2": tiny("BertForSequenceClassification", num_labels=1),
    }.items():
        for part in (model, tokenizer):
            part.save_pretrained(folder / name)
    for name in ("prompts.txt", "texts.txt"):
        (folder / name).write_text("One\nTwo\n")
    sdpa, qkv = torch.nn.functional.scaled_dot_product_attention, torch.randn(3, 2, 2, 5, 8)
    (folder / "theirs.onnx").write_bytes(export(sdpa, list(qkv), fused=False))
    return folder


def run_line(line, run):
    match shlex.split(line, comments=True):
        case ["scripts/run", "te-softmax", *arguments] | ["te-softmax", *arguments]:
            run(*arguments)
        case ["pip", "install", "."]:  # scripts/run has done so, to run this suite
            pass
        case ["pip", "install", *arguments]:  # that script carries these out
            listed = shlex.join(word for word in arguments if "*" not in word)
            assert listed in (ROOT / "scripts/compatibility").read_text()
        case words:  # this suite itself, and the benchmarks, which have a test of their own
            assert words == ["scripts/test"] or words[:3] == ["scripts/run", "python", "benchmarks"]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "sh", "cpp")])
def test_snippets(page, given, run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(given, tmp_path / "here"))
    monkeypatch.setenv("TE_SOFTMAX_CACHE", str(tmp_path / "cache"))
    names = {}
    for language, code in blocks(page, "python", "sh", "cpp"):
        if language == "python":
            exec(code, names)
        elif language == "cpp":
            assert code in (ROOT / "export_examples/serve.cpp").read_text()
        else:
            for line in code.splitlines():
                run_line(line, run)


@pytest.mark.download
def test_the_readme_teaches_the_real_model_its_sentence(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ((_, code),) = blocks("README.md", "python")
    before = onnx_ops.kernel_launches()["cpu_attention_backward"]
    exec(code, {})
    assert onnx_ops.kernel_launches()["cpu_attention_backward"] > before
    assert code.endswith(f'# "{capsys.readouterr().out.splitlines()[-1]}"\n')


def test_signatures():
    text = " ".join(blocks("operators.md", "text")[0][1].replace('"', "'").split())
    for name, listed in re.findall(r"te_softmax\.(\w+)(\(.*?\))", text):
        actual = inspect.signature(getattr(te_softmax, name)).parameters.values()
        assert listed == str(inspect.Signature([p.replace(annotation=p.empty) for p in actual]))
    assert text.count("te_softmax.") == 6


def test_pictures_of_masks():
    lines = blocks("operators.md", "text")[1][1].splitlines()
    starts = [match.start() for match in re.finditer(r"(?:^|(?<=   ))\S", lines[0])]
    assert len(starts) == 4
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        first, second, _, *rows = (line[start:end] for line in lines)
        weights = eval(f"te_softmax.softmax(torch.zeros(3, 5), {first} {second})")
        assert [[mark == "#" for mark in row.split()] for row in rows] == (weights > 0).tolist()


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    path = PAGES[page]
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    assert page == "README.md" or f"({path.relative_to(ROOT)})" in PAGES["README.md"].read_text()


@pytest.mark.parametrize("page", PAGES)
def test_paths_in_the_text_exist(page):
    folders = r"\.ci|benchmarks|csrc|export_examples|onnx_ops|scripts|te_softmax|tests"
    named = re.findall(rf"(?<=[` ])(?:{folders})/[\w./]*\w(?=[` \n])", PAGES[page].read_text())
    assert [name for name in named if not (ROOT / name).exists()] == []
