"""Python packs the C API's structs as the header lays them out."""

import struct
import subprocess
from pathlib import Path

import pytest

from te_softmax._ops import attention, cached_attention, softmax
from te_softmax._runtime import structs

INCLUDE = Path(__file__).parents[2] / "csrc" / "include"
LAYOUTS = {
    "TsSoftmax": structs.SOFTMAX,
    "TsSoftmaxBackward": structs.SOFTMAX_BACKWARD,
    "TsAttention": structs.ATTENTION,
    "TsAttentionBackward": structs.ATTENTION_BACKWARD,
}
C_TYPES = {"i": "int32_t", "q": "int64_t", "f": "float", structs.TENSOR: "TsTensor"}


def size(code):
    return struct.calcsize(code)


def claims(name, layout, path="", before=""):
    """Each field's offset and type. `before` is the format of what precedes this struct."""
    before += "0q"
    for field, kind in layout.fields.items():
        if isinstance(kind, structs.Layout):
            yield from claims(name, kind, f"{path}{field}.", before)
            before += kind.format
        else:
            before += kind
            yield f"offsetof({name}, {path}{field}) == {size(before) - size(kind)}"
            yield f"_Generic((({name}*)0)->{path}{field}, {C_TYPES[kind]}: 1, default: 0)"


def compile_claims(conditions, fields=()):
    """Listing every field in an initializer makes one that Python lacks an error too."""
    lines = ['#include "te_softmax.h"', *(f'_Static_assert({c}, "");' for c in conditions), *fields]
    flags = ["-std=c11", "-fsyntax-only", "-Werror=missing-field-initializers", f"-I{INCLUDE}"]
    source = "\n".join(lines)
    return subprocess.run(["cc", *flags, "-xc", "-"], input=source, capture_output=True, text=True)


def initializer(kind):
    if isinstance(kind, structs.Layout):
        return "{" + ", ".join(map(initializer, kind.fields.values())) + "}"
    return "{.rank = 1}" if kind == structs.TENSOR else "1"


def check(name, layout):
    conditions = [*claims(name, layout), f"sizeof({name}) == {size(layout.format)}"]
    return compile_claims(conditions, [f"{name} all = {initializer(layout)};"])


@pytest.mark.parametrize("name", LAYOUTS)
def test_calls(name):
    result = check(name, LAYOUTS[name])
    assert result.returncode == 0, result.stderr


def test_tensor_and_context():
    conditions = [
        f"TS_MAX_RANK == {structs.MAX_RANK}",
        *(f"sizeof(TsTensor) == {packer.size}" for packer in structs.TENSOR_BY_RANK),
        f"sizeof(TsContext) == {structs.CONTEXT.size}",
    ]
    tensor = structs.TENSOR_BY_RANK[1].pack(1, 2, 3, 4, 5)
    for value, field in enumerate(["data", "dtype", "rank", "shape", "strides"], 1):
        conditions.append(f"offsetof(TsTensor, {field}) == {tensor.index(value)}")
    context = structs.CONTEXT.pack(1, 2, 3, 4, 5, 6)
    fields = ["device", "cuda_device", "cuda_stream", "allocate", "parallel_for", "owner"]
    for value, field in enumerate(fields, 1):
        conditions.append(f"offsetof(TsContext, {field}) == {context.index(value)}")
    result = compile_claims(conditions)
    assert result.returncode == 0, result.stderr


def test_a_wrong_layout_is_found():
    fields = structs.ATTENTION.fields
    swapped = {{"q": "k", "k": "q"}.get(name, name): kind for name, kind in fields.items()}
    shorter = dict(list(fields.items())[:-1])  # its last field may hide in the padding
    for wrong in (swapped, shorter, fields | {"scale": structs.INT32}):
        assert check("TsAttention", structs.Layout(**wrong)).returncode != 0


@pytest.mark.parametrize(
    ("operator", "layout"),
    [
        (softmax.softmax_dropout, structs.SOFTMAX),
        (attention.attention, structs.ATTENTION),
        (cached_attention.CACHED[0].kernel, structs.ATTENTION),
        (cached_attention.PAGED[0].kernel, structs.PAGED_ATTENTION),
    ],
    ids=["softmax", "attention", "cached_attention", "paged_attention"],
)
def test_every_argument_reaches_the_library(operator, layout):
    assert set(operator.names) <= set(layout.kinds)
