"""Turns a conversation into a prompt with the model's chat template, as transformers does."""

import contextvars
import datetime
import functools
import json
import re
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.nodes
import jinja2.sandbox

from onnx_ops.artifact.manifest import Manifest

Message = Mapping[str, Any]
MOST_SECONDS = 1.0  # of processor time for one conversation; a real template takes a thousandth

_DEADLINE: contextvars.ContextVar[float] = contextvars.ContextVar("deadline")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates differ in its name
_END_MARK = "te-softmax-continues-here "


def render(
    manifest: Manifest,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] | None = None,
    options: Mapping[str, Any] | None = None,
) -> str:
    """Ends where the assistant's answer starts. `options` are those of `apply_chat_template`."""
    return "".join(parts(manifest, messages, tools, options))


def parts(
    manifest: Manifest,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] | None,
    options: Mapping[str, Any] | None,
) -> Iterator[str]:
    """As `render`, but the caller can give up on a text that grows too long."""
    if not isinstance(options, Mapping | None):
        raise ValueError(f"template_options is {options!r:.80}; expected a dict")
    variables = {"tools": tools, "documents": None, **manifest.special_tokens, **(options or {})}
    if taken := {"messages", *(["tools"] if tools is not None else [])} & {*(options or ())}:
        raise ValueError(f"template_options has {min(taken)!r}, which the call already gives")
    tools = variables["tools"]
    are_schemas = isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)
    if tools is not None and not are_schemas:
        raise ValueError(
            f"tools is {tools!r:.80}; expected a list of JSON schemas, as dicts. "
            "transformers.utils.get_json_schema makes one from a function"
        )
    source = _source(manifest, variables.pop("chat_template", None), has_tools=tools is not None)
    for name in ("tools", *(options or ())):
        is_ours = name in ("continue_final_message", "add_generation_prompt")
        if variables.get(name) not in (None, []) and not is_ours and name not in source:
            warnings.warn(
                f"the chat template never reads {name}, so it has no effect", stacklevel=5
            )
    continues = variables.pop("continue_final_message", False)
    if variables.setdefault("add_generation_prompt", not continues) and continues:
        raise ValueError("give continue_final_message or add_generation_prompt, not both")
    variables["messages"] = copies = list(map(_copied, messages))
    if manifest.control_tokens:
        given = [variables.get(name) for name in ("messages", "tools", *(options or ()))]
        _refuse_control_tokens(manifest.control_tokens, given)
    if not continues:
        return _run(source, variables)
    if continues is not True or not isinstance(copies[-1].get("content"), str):
        raise ValueError(
            "continue_final_message takes True, and a last message whose content is a text"
        )
    copies[-1]["content"] += _END_MARK
    return _up_to_the_mark(_run(source, variables))


def _source(manifest: Manifest, chosen: object, *, has_tools: bool) -> str:
    named = manifest.named_chat_templates
    if chosen is not None:
        if not isinstance(chosen, str):
            raise ValueError(f"chat_template is {chosen!r:.80}; expected a template or its name")
        return named.get(chosen, chosen)
    source = named["tool_use"] if has_tools and "tool_use" in named else manifest.chat_template
    if source is None:
        raise ValueError("this model has no chat template; pass a text, or export a chat model")
    return source


def _refuse_control_tokens(tokens: Sequence[str], given: object) -> None:
    if isinstance(given, Mapping | list | tuple):
        for part in given.values() if isinstance(given, Mapping) else given:
            _refuse_control_tokens(tokens, part)
    elif isinstance(given, str) and (found := [token for token in tokens if token in given]):
        raise ValueError(
            f"the conversation spells the control token {found[0]!r}, which this checkpoint's "
            "sanitize_control_tokens keeps for its template; take it out"
        )


def _copied(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or "role" not in message:
        raise ValueError(f"a message is {message!r:.200}; expected a dict with a role")
    given = {name: value for name, value in message.items() if value is not None}
    for name in _REASONING:
        if name in given:
            return {"thinking": given[name], **given, "reasoning_content": given[name]}
    return given


def _up_to_the_mark(pieces: Iterator[str]) -> Iterator[str]:
    word = _END_MARK.strip()
    for piece in pieces:
        before, found, after = piece.partition(word)
        if found:
            yield before if after.startswith(" ") else before.rstrip()  # the template trims it
            return
        yield piece
    raise ValueError("the chat template leaves out the last message, so it cannot be continued")


def _run(source: str, variables: Mapping[str, Any]) -> Iterator[str]:
    _DEADLINE.set(time.thread_time() + MOST_SECONDS)
    try:
        yield from _compiled(source).generate(variables)
    except Exception as error:  # a template can raise whatever Python's operators do
        reason = str(error) or type(error).__name__
        raise ValueError(f"the model's chat template refuses this conversation: {reason}") from None


def _check_the_time() -> None:
    if time.thread_time() > _DEADLINE.get():
        _refuse(f"it runs for more than {MOST_SECONDS:g} s")


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_the_time()
        yield item


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """The template came with the checkpoint, so it may neither run code nor go on for ever."""

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        _check_the_time()
        return super().call(context, function, *arguments, **keywords)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(16)
def _compiled(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
        optimized=False,
    )
    environment.filters.update(tojson=_to_json, timed=_timed)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # This tag only marks the answers for training.
    tree = environment.parse(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))
    for loop in list(tree.find_all(jinja2.nodes.For)):
        loop.iter = jinja2.nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(environment)
    return environment.from_string(tree)
