"""The options of `generate` that become keywords of `Generator.stream`."""

import argparse
import pkgutil
import runpy
from typing import Any

from onnx_ops.cli.prompts import read_json

_FILTERS = "top_k", "top_p", "min_p"
_OF_SAMPLING = (
    *_FILTERS,
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_OTHERS = ("seed", "checkpoint_sampling", "stop", "logprobs", "skip_special_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("choosing tokens").add_argument
    add(
        "--temperature",
        type=float,
        help="default: 0 (greedy), or 1 with --top-k, --top-p or --min-p",
    )
    add("--temp", "--tem", "--te", dest="temperature", type=float, help=argparse.SUPPRESS)
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add(
        "--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P"
    )
    add("--min-p", type=float, metavar="P", help="and from none below P times the likeliest")
    add("--checkpoint-sampling", action="store_true", help="sample with the checkpoint's settings")
    add("--seed", type=int, help="makes sampling repeatable")
    add(
        "--repetition-penalty", type=float, metavar="X", help="1 is none; default: the checkpoint's"
    )
    add(
        "--presence-penalty", type=float, metavar="X", help="lowers each token of the answer so far"
    )
    add("--frequency-penalty", type=float, metavar="X", help="likewise, for each time it was used")
    add("--logits-processor", metavar="WHERE:NAME", help="a function in a module or a .py file")

    add = parser.add_argument_group("the answer").add_argument
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--logprobs", type=int, metavar="N", help="report each token's, and the N likeliest ones'")
    keep = "show special tokens in the text"
    add("--keep-special-tokens", dest="skip_special_tokens", action="store_false", help=keep)
    add("--tools", metavar="JSON", help="a list of schemas, or a file of it; implies --chat")
    add("--template-options", metavar="JSON", help="variables for the chat template; likewise")


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Checked here, before any download."""
    from onnx_ops.generation.answers import stop_texts
    from onnx_ops.generation.checks import whole_or_none
    from onnx_ops.generation.sampling import Sampling

    given = {name: value for name, value in vars(args).items() if value is not None}
    narrowed = not given.get("checkpoint_sampling") and bool(given.keys() & _FILTERS)
    settings: dict[str, Any] = {
        "temperature": given.get("temperature", float(narrowed)),
        "top_k": None,
        "top_p": None,
    }
    settings |= {name: given[name] for name in _OF_SAMPLING if name in given}
    Sampling(**settings)
    if given.get("checkpoint_sampling") and "temperature" not in given:
        del settings["temperature"]
    settings |= {"seed": None} | {name: given[name] for name in _OTHERS if name in given}
    stop_texts(given.get("stop"))
    for name in ("seed", "logprobs"):
        whole_or_none(name, given.get(name), 0)
    for name in given.keys() & {"tools", "template_options"}:
        settings[name] = read_json(f"--{name.replace('_', '-')}", given[name])
    if "logits_processor" in given:
        settings["logits_processor"] = _function(given["logits_processor"])
    return settings


def _function(given: str) -> Any:
    where, _, name = given.rpartition(":")
    try:
        return runpy.run_path(where)[name] if where.endswith(".py") else pkgutil.resolve_name(given)
    except (ImportError, AttributeError, KeyError, ValueError) as error:
        raise ValueError(
            f"--logits-processor cannot find {given} ({error}); give MODULE:NAME or FILE.py:NAME"
        ) from None
