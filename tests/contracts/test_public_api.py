"""Every call that public_api.txt allows goes on working.

After adding to the interface, run this file as a script to write it down.
"""

import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import io
import pkgutil
import re
from pathlib import Path

import pytest

from onnx_ops.cli import program
from onnx_ops.ops import table

PINNED = Path(__file__).with_name("public_api.txt")
# Each name is pinned by the path that users import it from, wherever it is defined.
MODULES = ["te_softmax", "te_softmax.megatron", "onnx_ops"]
RETURNED = [
    "onnx_ops.batch.Batch",
    "onnx_ops.fusion.outcome.Outcome",
    "te_softmax.verification.Report",
    "te_softmax.verification.Row",
]


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def entries(name, thing):
    if inspect.isclass(thing) and issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
    elif inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith(("te_", "onnx_ops"))]
        members = {key for base in ours for key in vars(base) if key[0] != "_" or key == "__init__"}
        fields = (
            {f.name for f in dataclasses.fields(thing)}
            if dataclasses.is_dataclass(thing)
            else set()
        )
        for key in sorted(members | fields):
            yield from entries(f"{name}.{key}", getattr(thing, key, None))
    else:
        yield name + (parameters(thing) if callable(thing) else "")


def options(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
        program.main([command, "--help"])
    return sorted(set(re.findall(r"^  (--[\w-]+)", text.getvalue(), re.MULTILINE)))


@functools.cache
def current():
    lines = []
    paths = [f"{m}.{name}" for m in MODULES for name in pkgutil.resolve_name(m).__all__]
    for path in paths + RETURNED:
        module, _, name = path.rpartition(".")
        lines += entries(path, pkgutil.resolve_name(f"{module}:{name}"))
    for command in sorted(module.__name__.rpartition(".")[2] for module in program.COMMANDS):
        lines += (f"te-softmax {command} {option}" for option in options(command))
    for name, (operator, *extras) in table.ALL_VARIANTS.items():
        parts = operator.input_names(*extras), operator.outputs, sorted(operator.neutral)
        lines.append(f"node {name}: " + "; ".join(map(" ".join, parts)))
    return lines


def parsed(line):
    """Its positional parameters, the defaults of the others, and whether it takes any more."""
    arguments = ast.parse(f"def f({line.partition('(')[2]}: pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults

    def paired(names, values):
        return [(a.arg, v and ast.dump(v)) for a, v in zip(names, values, strict=True)]

    keywords = dict(paired(arguments.kwonlyargs, arguments.kw_defaults))
    return (
        paired(arguments.args, defaults),
        keywords,
        {"*": arguments.vararg, "**": arguments.kwarg},
    )


def allows(new, old):
    if old.startswith("node "):  # which may gain attributes
        (tensors, now), (had_tensors, had) = (line.rsplit(";", 1) for line in (new, old))
        return tensors == had_tensors and set(had.split()) <= set(now.split())
    (positional, keywords, rest), (was_positional, was_keywords, was_rest) = (
        parsed(new),
        parsed(old),
    )
    added = dict(positional[len(was_positional) :]) | keywords
    return (
        positional[: len(was_positional)] == was_positional
        and was_keywords.items() <= added.items()
        and all(default for name, default in added.items() if name not in was_keywords)
        and all(rest[stars] for stars in rest if was_rest[stars])
    )


def name_in(line):
    return line.partition(":" if line.startswith("node ") else "(")[0]


def test_nothing_pinned_is_gone_or_changed():
    now = {name_in(line): line for line in current()}
    for old in PINNED.read_text().splitlines():
        new = now.get(name_in(old))
        assert new == old or (new and allows(new, old)), f"{old} is now {new}"


def test_everything_public_is_pinned():
    assert set(current()) <= set(PINNED.read_text().splitlines())


@pytest.mark.parametrize(
    ("new", "is_allowed"),
    [
        ("f(a, b=1, e=0, *, c=2, d=3)", True),
        ("f(b, a=1, *, c=2)", False),
        ("f(a, b=2, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=1)", False),
    ],
)
def test_what_counts_as_a_break(new, is_allowed):
    assert allows(new, "f(a, b=1, *, c=2)") == is_allowed


def test_a_node_may_only_gain_attributes():
    assert allows("node N: a b; out; x y", "node N: a b; out; y")
    assert not allows("node N: a b; out; x", "node N: a b; out; y")
    assert not allows("node N: b a; out; y", "node N: a b; out; y")


if __name__ == "__main__":
    if PINNED.exists():
        test_nothing_pinned_is_gone_or_changed()
    PINNED.write_text("\n".join(current()) + "\n")
