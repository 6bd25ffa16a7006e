"""Turns a conversation into a prompt with the model's chat template, as transformers does."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from onnx_ops.artifact.manifest import Manifest

Message = Mapping[str, Any]


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(manifest: Manifest, messages: Sequence[Message]) -> str:
    """Ends where the assistant's answer starts."""
    if manifest.chat_template is None:
        raise ValueError("this model has no chat template; pass a text, or export a chat model")
    for message in messages:
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise ValueError(f"a message is {message!r}; expected a dict with a role and content")
    # The template came with the checkpoint, so it must not be able to run code.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    # This tag only marks the answers for training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", manifest.chat_template)
    try:
        return environment.from_string(source).render(
            manifest.special_tokens,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.datetime.now().strftime(form),
        )
    except jinja2.TemplateError as error:
        raise ValueError(f"the model's chat template refuses this conversation: {error}") from None
