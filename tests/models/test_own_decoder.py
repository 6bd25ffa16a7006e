"""`export_decoder`, on models in plain PyTorch that know nothing of caches."""

import math
from unittest import mock

import onnx
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models
from torch import nn

import onnx_ops
import te_softmax
from support.models import byte_tokenizer
from te_softmax._runtime import private

CONTEXT, WIDTH = 90, 32
PROMPTS = [[5, 9, 200], list(range(10, 85)), [77]]


def band(tokens, window=CONTEXT):
    return torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - window)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def masked(mask):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(q.shape[2]))


class Attention(nn.Module):
    def __init__(self, attend=causal, kv_heads=4, size=8, value_size=8):
        super().__init__()
        self.attend, self.heads = attend, [(4, size), (kv_heads, size), (kv_heads, value_size)]
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, math.prod(shape)) for shape in self.heads)
        self.out = nn.Linear(4 * value_size, WIDTH)

    def forward(self, x):
        parts = zip(self.qkv, self.heads, strict=True)
        out = self.attend(*(f(x).view(*x.shape[:2], *shape).transpose(1, 2) for f, shape in parts))
        return x + self.out(out.transpose(1, 2).flatten(2))


class MultiHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, x):
        return x + self.attention(x, x, x, attn_mask=~band(x.shape[1]))[0]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(WIDTH, 4, 48), 2, None, False
        )

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.layers(x.transpose(0, 1), mask).transpose(0, 1)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class GPT(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(257, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(WIDTH, 257)

    def forward(self, input_ids, position_ids):
        return self.head(self.layers(self.tokens(input_ids) + self.positions(position_ids)))


class TiedAndCapped(GPT):
    def forward(self, input_ids, position_ids):
        hidden = self.layers(self.tokens(input_ids) + self.positions(position_ids))
        return 9 * torch.tanh(hidden @ self.tokens.weight.T / 30), None


class Keywords(GPT):
    def forward(self, input_ids, targets=None, position_ids=None):
        assert targets is None and input_ids.max() < 257
        return super().forward(input_ids, position_ids)


class Remembers(GPT):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.seen = [self.tokens(torch.tensor([1]))]


def ours(q, k, v):
    slopes, sinks = torch.tensor([0.5, 0.3, 0.1, 0.0]), torch.tensor([1.0, 0, -1, 2])
    options = {"window": (40, 0), "softcap": 1.0, "alibi_slopes": slopes, "sinks": sinks}
    return te_softmax.attention(q, k, v, **options)


def flash(q, k, v):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return te_softmax.flash_attn.flash_attn_func(q, k, v, causal=True).transpose(1, 2)


def turned(x):
    out = x.clone()
    out[..., :8] = x[..., 8:12].repeat_interleave(2, -1).expm1()
    return out


def late_window(q, k, v):
    tokens = q.shape[2]
    return causal(q, k, v) if tokens <= 50 else masked(lambda n: band(n, 50))(q, k, v)


MODELS = {
    "layers that differ": lambda: GPT(Attention(), Attention(causal, 2, 16, 8), Attention(flash)),
    "one layer twice": lambda: TiedAndCapped(*[Attention()] * 2),
    "a long window in a mask": lambda: GPT(Attention(masked(lambda n: band(n, 60)))),
    "a window that starts late": lambda: GPT(Attention(late_window)),
    "RMSNorm and writes in place": lambda: GPT(nn.RMSNorm(WIDTH), Attention(), Lambda(turned)),
    "other arguments": lambda: Keywords(Attention()),
    "a kept activation": lambda: Remembers(Attention()),
    "our attention": lambda: GPT(Attention(ours), Attention()),
    "MultiheadAttention": lambda: GPT(MultiHead(), MultiHead()),
    "TransformerEncoder": lambda: GPT(Stack()),
}


@torch.no_grad()
def assert_generates_as(model, generator):
    results = generator.generate(PROMPTS, max_new_tokens=8, logprobs=2)
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = torch.tensor([prompt + result.token_ids[:-1]])
        logits = model(ids, position_ids=torch.arange(ids.shape[1])[None])
        logits = (logits[0] if isinstance(logits, tuple) else logits)[0, len(prompt) - 1 :]
        assert result.token_ids == logits.argmax(-1).tolist()
        for found, wanted in zip(result.logprobs, logits.log_softmax(-1), strict=True):
            assert list(found.values()) == pytest.approx(wanted[list(found)].tolist(), abs=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_generates_as_the_model_does(name, device, tmp_path):
    model = MODELS[name]()
    before = {key: weight.clone() for key, weight in model.state_dict().items()}
    folder = te_softmax.export_decoder(model, tmp_path, max_positions=CONTEXT)
    assert model.training and all(weight.requires_grad for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for fused in (True, False):
        generator = onnx_ops.Generator(folder, device=device, fused=fused, prompt_chunk=33)
        assert_generates_as(model.eval(), generator)


def test_under_the_dynamo_exporter(tmp_path):
    model = GPT(Attention(), MultiHead()).eval()
    with mock.patch.object(private, "HAS_TORCHSCRIPT_EXPORTER", False):
        te_softmax.export_decoder(model, tmp_path, max_positions=CONTEXT)
    assert_generates_as(model, onnx_ops.Generator(tmp_path, device="cpu"))


def test_inside_the_replacement(tmp_path):
    model = GPT(MultiHead(), Stack()).eval()
    with te_softmax.replace_sdpa():
        te_softmax.export_decoder(model, tmp_path, max_positions=CONTEXT)
    assert_generates_as(model, onnx_ops.Generator(tmp_path, device="cpu"))


def test_the_folder(tmp_path):
    model = TiedAndCapped(Attention(), Attention(masked(lambda n: band(n, 7)), 1, 16, 24))
    options = {"tokenizer": byte_tokenizer(), "eos_token_ids": [256], "dtype": "float16"}
    folder = te_softmax.export_decoder(model, tmp_path, max_positions=CONTEXT, **options)
    assert model.head.weight.dtype == torch.float32
    generator = onnx_ops.Generator(folder, device="cpu")
    assert isinstance(generator.generate(["Hi"], max_new_tokens=2)[0].text, str)
    manifest = generator.manifest
    assert (manifest.eos_token_ids, manifest.dtype) == ([256], "float16")
    sizes = [(c.kv_heads, c.key_size, c.value_size, c.window) for c in manifest.caches]
    assert sizes == [(4, 8, 8, None), (1, 16, 24, 6)]
    assert generator.new_batch(2, 9).start([[1, 2], [3]]).shape == (2, 257)
    weights = onnx.load(folder / "model.onnx").graph.initializer
    assert sum(257 in weight.dims for weight in weights) == 1


class OwnPositions(GPT):
    def forward(self, input_ids, position_ids):
        return super().forward(input_ids, torch.arange(input_ids.shape[1])[None])


class HidesPadding(GPT):
    def forward(self, input_ids, position_ids):
        mask = band(input_ids.shape[1]) & (input_ids != 256)[:, None, None, :]
        self.layers[0].attend = masked(lambda _: mask)
        return super().forward(input_ids, position_ids)


class LastOnly(GPT):
    def forward(self, input_ids, position_ids):
        return super().forward(input_ids, position_ids)[:, -1:]


class BranchesOnPositions(GPT):
    def forward(self, input_ids, position_ids):
        return super().forward(input_ids, position_ids) * (2 if position_ids.max() > 70 else 1)


class BranchesOnTokens(GPT):
    def forward(self, input_ids, position_ids):
        return super().forward(input_ids, position_ids) * (2 if 7 in input_ids else 1)


class FirstRowsPositions(GPT):
    def forward(self, input_ids, position_ids):
        return super().forward(input_ids, position_ids[0])


class WideHead(GPT):
    def forward(self, input_ids, position_ids):
        return F.pad(super().forward(input_ids, position_ids), (0, 1))


def dropped(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)


def by_hand(q, k, v):
    return (q @ k.mT).masked_fill(~band(q.shape[2]), -math.inf).softmax(-1) @ v


def shifted(distance):
    return Lambda(lambda x: x + F.pad(x, (0, 0, distance, 0))[:, : x.shape[1]])


def in_chunks(tokens):
    chunk = torch.arange(tokens) // 40
    return band(tokens) & (chunk[:, None] == chunk)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: GPT(Attention(), shifted(1)), "depends on other tokens"),
        (lambda: GPT(shifted(60), Attention()), "depends on other tokens"),
        (lambda: GPT(Attention(), shifted(60)), "depends on other tokens"),
        (lambda: GPT(Attention(), Attention(by_hand)), "attention code of its own"),
        (lambda: GPT(Attention(by_hand)), "makes no attention call"),
        (lambda: GPT(Attention(F.scaled_dot_product_attention)), "not causal"),
        (lambda: GPT(Attention(masked(in_chunks))), "neither causal nor a sliding window"),
        (lambda: GPT(Attention(masked(lambda n: band(n).log() + 1))), "adds a bias"),
        (lambda: HidesPadding(Attention()), "mask depends on the tokens"),
        (lambda: OwnPositions(Attention()), "counts its tokens' positions itself"),
        (lambda: LastOnly(Attention()), r"expected logits \[batch, tokens, vocabulary\]"),
        (lambda: BranchesOnPositions(Attention()), "branch on"),
        (lambda: BranchesOnTokens(Attention()), "values of its tokens, at line .*own_decoder.py"),
        (lambda: FirstRowsPositions(Attention()), "one row's positions"),
        (lambda: WideHead(Attention()), "does not take token 257"),
        (lambda: GPT(Attention(dropped)), "even in eval mode its attention has dropout"),
    ],
)
def test_refused_with_the_reason(make, reason, tmp_path):
    with pytest.raises(ValueError, match=f"cannot export .*{reason}"):
        te_softmax.export_decoder(make(), tmp_path / "out", max_positions=CONTEXT)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (GPT(Attention()), {"max_positions": CONTEXT + 1}, "does not run on max_positions=91"),
        (GPT(Attention()), {"max_positions": 0}, "max_positions"),
        (GPT(Attention()), {"eos_token_ids": [257]}, "has 257 tokens"),
        (Attention(), {}, "must take input_ids and position_ids"),
        ("gpt2", {}, "expected a torch.nn.Module"),
    ],
)
def test_bad_arguments(model, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        te_softmax.export_decoder(model, tmp_path, **{"max_positions": CONTEXT} | options)


@torch.no_grad()
@pytest.mark.parametrize("vocabulary", [20, WIDTH, 3 * WIDTH])
@pytest.mark.parametrize("layer", [MultiHead, Stack])
def test_a_vocabulary_no_wider_than_the_layers(layer, vocabulary, tmp_path):
    model, ids = GPT(layer()).eval(), [5, 9, 2]
    model.head = nn.Linear(WIDTH, vocabulary)
    te_softmax.export_decoder(model, tmp_path, max_positions=CONTEXT)
    (result,) = onnx_ops.Generator(tmp_path, device="cpu").generate([ids], max_new_tokens=5)
    whole = torch.tensor([ids + result.token_ids])
    assert model(whole, torch.arange(8)[None])[0, 2:-1].argmax(1).tolist() == result.token_ids


def test_targets_are_not_taken_for_positions(tmp_path):
    class Nano(GPT):
        def forward(self, idx, targets=None):
            return super().forward(idx, torch.arange(idx.shape[1])), targets.view(-1)

    with pytest.raises(TypeError, match="must take input_ids and position_ids"):
        te_softmax.export_decoder(Nano(Attention()), tmp_path, max_positions=CONTEXT)


def test_another_models_tokenizer_is_pointed_out(tmp_path):
    tokenizer = Tokenizer(models.BPE({chr(n): n for n in range(300)}, []))
    with pytest.warns(UserWarning, match="has 300 tokens and the model only 257"):
        te_softmax.export_decoder(GPT(Attention()), tmp_path, max_positions=9, tokenizer=tokenizer)
