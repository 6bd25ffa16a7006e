"""Conversations render as in transformers, and a template cannot run for ever."""

import dataclasses

import pytest

import te_softmax
from onnx_ops import Generator
from onnx_ops.artifact import chat
from support.models import byte_tokenizer, tiny_gpt2

TEMPLATE = """\
{% for message in messages %}
{{ loop.index }}/{{ loop.length }} {{ message.role }}: {{ message.content | trim }}
{%- for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}
{% if documents %}{{ documents[0].text }}{% endif %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}A{% if enable_thinking is false %} at once{% endif %}:{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "wetter", "description": "für <Städte>"}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "wetter", "arguments": {}}}]}
MESSAGES = [{"role": "user", "content": "Hi"}, CALL, {"role": "assistant", "content": "It is "}]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools | tojson }}" + TEMPLATE}
    return tokenizer


@pytest.fixture(scope="module")
def generator(tokenizer, tmp_path_factory):
    model, folder = tiny_gpt2(n_layer=1, n_positions=400), tmp_path_factory.mktemp("chat")
    return Generator(te_softmax.export_pretrained(model, folder, tokenizer=tokenizer), device="cpu")


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_thinking": False, "documents": [{"text": "A page"}]},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"chat_template": "tool_use"},
        {
            "chat_template": "{{ tools }}{{ messages[-1].content }}",
            "add_generation_prompt": False,
            "continue_final_message": True,
        },
    ],
)
def test_messages_render_as_in_transformers(tools, options, tokenizer, generator):
    keywords = {"add_generation_prompt": True} | options
    wanted = tokenizer.apply_chat_template(MESSAGES, tools=tools, **keywords)["input_ids"]
    assert generator.encode(MESSAGES, tools=tools, template_options=options) == wanted
    (result,) = generator.generate([MESSAGES], tools=tools, template_options=options)
    assert result.token_ids == generator.generate([wanted])[0].token_ids
    assert MESSAGES[-1]["content"] == "It is "


def test_an_option_that_the_template_never_reads_is_named(generator):
    with pytest.warns(UserWarning, match="never reads thinks"):
        generator.encode(MESSAGES, template_options={"thinks": False})
    with pytest.warns(UserWarning, match="never reads tools"):
        generator.encode(MESSAGES, tools=TOOLS, template_options={"chat_template": "default"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [len]}, "expected a list of JSON schemas"),
        ({"template_options": [1]}, "expected a dict"),
        ({"template_options": {"messages": []}}, "already gives"),
        (
            {"template_options": {"continue_final_message": True, "add_generation_prompt": True}},
            "not both",
        ),
    ],
)
def test_bad_options(options, message, generator):
    with pytest.raises(ValueError, match=message):
        generator.encode(MESSAGES, **options)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "runs for more",
        ),
        (
            "{% set s = 'a' * 99999 %}"
            "{% for a in s %}{% for b in s if b == 'b' %}{% endfor %}{% endfor %}",
            "runs for more",
        ),
        (
            "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}"
            "{{ m(60) }}",
            "runs for more",
        ),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "over 1,000,000 characters"),
        ("{{ 'a' + 1 }}", "refuses this conversation"),
    ],
)
def test_a_template_that_never_ends_is_stopped(template, message, generator, monkeypatch):
    monkeypatch.setattr(chat, "MOST_SECONDS", 0.2)
    with pytest.raises(ValueError, match=message):
        generator.encode(MESSAGES, template_options={"chat_template": template})


def test_reasoning_reaches_a_template_under_each_of_its_names(generator):
    template = "{{ messages[0].reasoning_content }} {{ messages[0].thinking }}"
    manifest = dataclasses.replace(generator.manifest, chat_template=template)
    assert chat.render(manifest, [{"role": "assistant", "reasoning": "Hm"}]) == "Hm Hm"


def test_fields_that_are_none_are_missing(generator):
    messages = [{"role": "assistant", "content": None}, MESSAGES[0] | {"tool_calls": None}]
    template = "{% for m in messages %}[{{ m.content }}{{ 'tool_calls' in m }}]{% endfor %}"
    rendered = chat.render(generator.manifest, messages, None, {"chat_template": template})
    assert rendered == "[False][HiFalse]"


def test_a_checkpoint_may_keep_control_tokens_for_its_template(tmp_path):
    tokenizer, model = byte_tokenizer(), tiny_gpt2(n_layer=1, vocab_size=260)
    tokenizer.add_tokens(["<turn>", "<word>"])
    tokenizer.chat_template = "{{ note }}{% for m in messages %}<turn>{{ m.content }}{% endfor %}"
    tokenizer.sanitize_control_tokens, tokenizer.chat_control_tokens = True, None
    generator = Generator(te_softmax.export_pretrained(model, tmp_path, tokenizer=tokenizer))
    assert generator.encode([{"role": "user", "content": "<word>"}]) == [257, 258]
    for content, note in (("a<turn>", ""), ([{"text": tokenizer.eos_token}], ""), ("a", "<turn>")):
        with pytest.raises(ValueError, match="spells the control token"):
            generator.encode(
                [{"role": "user", "content": content}], template_options={"note": note}
            )
