"""The benchmarks, as far as they run without a GPU."""

import importlib
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import flex_attention

import te_softmax
from support import ROOT

BENCHMARKS = ROOT / "benchmarks"


def run(*arguments):
    return subprocess.run([sys.executable, BENCHMARKS, *arguments], capture_output=True, text=True)


def test_plot_shows_the_recorded_times(tmp_path):
    folder = shutil.copytree(BENCHMARKS / "results", tmp_path / "results")
    (folder / "speed.svg").unlink()
    times = {"ours": 100, "hand-built-gqa": 777}
    rows = [f"step fp16 batch 1,{what},{us},a GPU" for what, us in times.items()]
    (folder / "decode_step.csv").write_text("\n".join(["case,what,microseconds,machine", *rows]))
    assert run("plot", "--results", folder).returncode == 0
    drawing = (folder / "speed.svg").read_text()
    assert ">GPT-2 step, over a hand-built graph<" in drawing and drawing.count(">7.77<") == 1


def test_refusals(tmp_path):
    assert "no benchmark 'flash'; choose from attention" in run("flash").stderr
    assert "plot has no rows to choose" in run("plot", "--only", "bias").stderr
    result = run("plot", "--results", tmp_path)
    assert result.returncode == 1 and "run these first: attention" in result.stderr


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_a_failed_row_is_named_and_costs_no_other(module, monkeypatch, tmp_path, capsys):
    tables, path = module("harness.tables"), tmp_path / "times.csv"
    monkeypatch.setattr(module("harness.workers"), "MOST_WORKERS", 1)
    good, one = partial(dict, ours=1.0, peer=3.0), torch.ones(1)
    faulty = {
        "wrong": partial(module("harness.checks").assert_close, "ours", -one, one),
        "crash": partial(os._exit, 1),
        "good": good,
    }
    sound = {"also good": good, "not chosen": good}
    given = [tables.Table(rows, [("ours", "peer")]) for rows in (faulty, sound)]
    report = module("harness.report").Report("", "a GPU", arguments=Namespace(csv=path))
    assert tables.fill(report, given, only="wrong|crash|good") == ["wrong", "crash"]
    printed = capsys.readouterr().out
    assert "FAILED wrong: ours is wrong" in printed and "FAILED crash: its process died" in printed
    assert printed.count("ours over peer: mean 3.00") == 1
    kept = [line.split(",")[0] for line in path.read_text().splitlines()[1:]]
    assert kept == ["good"] * 2 + ["also good"] * 2
    with pytest.raises(SystemExit, match="no row matches 'bias'; the rows are"):
        tables.fill(report, given, only="bias")


@pytest.fixture
def variants(module, monkeypatch):
    """On the CPU, with peers that run there, and each call run once in place of being timed."""

    def once(calls):
        return {name: float(len(call())) for name, call in calls.items()}

    variants, flex = module("ops.variants"), module("peers.flex")
    monkeypatch.setattr(module("harness.tensors"), "DEVICE", "cpu")
    for name in ("harness.checks", "ops.variants", "ops.paging"):
        monkeypatch.setattr(module(name), "device_us", once)
    monkeypatch.setattr(variants, "SDPBackend", Namespace(CUDNN_ATTENTION=SDPBackend.MATH))
    monkeypatch.setattr(module("peers.flash_4"), "problem", lambda: "there is no GPU")
    monkeypatch.setattr(flex, "compiled", lambda: flex_attention)
    monkeypatch.setattr(flex, "TILES", {"flex": {}})
    monkeypatch.setattr(module("ops.masks"), "BLOCK", 8)
    torch.manual_seed(0)
    return variants


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_every_kind_of_variant_passes_its_checks(variants):
    shape, masks, paging = (2, 4, 2, 96, 16), variants.masks, variants.paging
    for kind, setting in (
        (masks.documents, 20),
        (masks.window, 10),
        *[(masks.blocks, pattern) for pattern in ("global", "strided", "selected")],
    ):
        assert 0 < masks.dense(kind(2, 96, setting), 2, 96).float().mean() < 0.75
        assert list(variants.sparse(kind, (*shape, setting), False)) == ["ours", "flex"]
    for backward in (False, True):
        for row in (variants.full_bias, variants.random_mask, partial(variants.wide, 8)):
            assert {"ours", "cudnn"} <= set(row(shape, backward))
    assert list(variants.long((*shape, True), True)) == ["ours", "cudnn"]
    assert list(variants.long_capped((*shape, 50.0), True)) == ["ours"]
    for keyword in variants.shapes.OVER_PLAIN:
        assert list(variants.over_plain(keyword, shape)) == ["ours", "plain"]
    for is_prompt in (False, True):
        assert list(paging.paged(shape, is_prompt, [16])) == ["contiguous", "pages-of-16"]
    assert list(paging.mixed((4, 2, 16), prompt=64, singles=3)) == ["one-call", "two-calls"]
    assert list(paging.in_8_bits(shape)) == ["16-bits", "8-bits"]
    assert list(paging.invariant(shape)) == ["default", "invariant"]
    assert min(len(table.rows) for table in variants.all_tables()) >= 3


@pytest.mark.parametrize("keyword", ["softcap", "alibi_slopes", "sinks"])
def test_a_kernel_that_ignores_its_keyword_is_not_timed(variants, monkeypatch, keyword):
    attention = te_softmax.attention
    monkeypatch.setattr(te_softmax, "attention", lambda *qkv, **_: attention(*qkv, causal=True))
    with pytest.raises(AssertionError, match="ours is wrong"):
        variants.over_plain(keyword, (1, 4, 2, 512, 16))
