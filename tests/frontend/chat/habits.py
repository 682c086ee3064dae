"""Small chat templates. Each has a habit of some real one, and otherwise shows everything."""

from engine_core.frontend.chat.template import ChatTemplate

_PIECES = {
    "start": "",
    "tools": "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}",
    "check": "",
    "when": "m.role in ('system', 'user', 'assistant', 'tool')",
    "thought": "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}",
    "content": (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or () %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    ),
    "calls": "m.tool_calls",
    "call": "{{ c.function.name }} {{ c.function.arguments | tojson }}",
}
_FRAME = (
    "{start}{tools}{{% for m in messages %}}{check}{{% if {when} %}}<{{{{ m.role }}}}>{thought}"
    "{content}{{% for c in {calls} or () %}}<call>{call}</call>{{% endfor %}}<end>{{% endif %}}"
    "{{% endfor %}}{{% if add_generation_prompt %}}<assistant>{{% endif %}}"
)


def source(**pieces):
    return _FRAME.format(**_PIECES | pieces)


def template_of(text):
    return ChatTemplate({"chat_template.jinja": text.encode()})


def refuses(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Not that.') }}}}{{% endif %}}"


def _with_ids(**pieces):
    return source(content="{{ m.tool_call_id }}" + _PIECES["content"], **pieces)


def _lists(parameter):
    return source(
        tools="{% for t in tools or () %}{{ t.function.name + ': ' + t.function.description }}"
        "{% for name, p in t.function.parameters.properties.items() %}"
        f"{parameter}{{% endfor %}};{{% endfor %}}"
    )


_NO_TOOLS = {"tools": "", "calls": "()"}
_UNLESS_CALLS = "{% if not m.tool_calls %}" + _PIECES["content"] + "{% endif %}"

HABITS = {
    "takes all": source(),
    "prints any role": source(**_NO_TOOLS, when="true"),
    "knows developer": source(when="m.role in 'system developer user assistant tool'.split()"),
    "tools in a message": source(
        **_NO_TOOLS, thought="{% if 'tools' in m %}{{ '<tools>' + m.tools }}{% endif %}"
    ),
    "tools as text": source(tools="{{ 'Today is ' + datetime + '. Use ' + functions }}"),
    "always loops over tools": source(tools="{% for t in tools %}{{ t | tojson }}{% endfor %}"),
    "lists no tools": source(tools=""),
    "cuts schemas": _lists("{% if name != 'type' %} {{ name }} {{ p.description }}{% endif %}"),
    "fails on schemas": _lists("{{ ' ' + name + ' ' + p.type + ' ' + p.description }}"),
    "drops calls": source(calls="()"),
    "drops results": source(when="m.role in ('system', 'user', 'assistant')"),
    "drops stray results": source(
        when="m.role in ('system', 'user', 'assistant') or m.role == 'tool' and not loop.first "
        "and (loop.previtem.tool_calls or loop.previtem.role == 'tool')"
    ),
    "one system": source(when="m.role in ('user', 'assistant', 'tool') or loop.first"),
    "gathers systems": source(
        start="{{ messages | selectattr('role', 'eq', 'system') | join('', 'content') }}",
        when="m.role in ('user', 'assistant', 'tool')",
    ),
    "alternates": source(
        **_NO_TOOLS, check=refuses("m.role != ('user', 'assistant')[loop.index0 % 2]")
    ),
    "alternates but for calls": source(
        start="{% set turn = namespace(of='user') %}",
        check="{% if not (m.tool_calls or m.role == 'tool' or loop.first and m.role == 'system') %}"
        + refuses("m.role != turn.of")
        + "{% set turn.of = 'user' if m.role == 'assistant' else 'assistant' %}{% endif %}",
        content=_UNLESS_CALLS,
    ),
    "needs a user": source(start=refuses("'user' not in messages | map(attribute='role')")),
    "refuses empty": source(
        check=refuses("m.role != 'system' and not (m.content or m.tool_calls)")
    ),
    "refuses two calls": source(check=refuses("m.tool_calls | length > 1")),
    "shows one call": source(calls="(m.tool_calls or [])[:1]"),
    "drops text beside calls": source(content=_UNLESS_CALLS),
    "wraps answers": source(content="{% if not m.tool_calls %}<say>{{ m.content }}{% endif %}"),
    "text or thought": source(check=refuses("m.tool_calls and m.content and m.reasoning_content")),
    "calls need None": source(calls="m.content is none and m.tool_calls"),
    "nine ids": _with_ids(
        call="{{ c.id }} " + _PIECES["call"] + refuses("c.id | length != 9"),
        check=refuses("m.role == 'tool' and m.tool_call_id | length != 9"),
    ),
    "only ids": _with_ids(call="{{ c.id }} {{ c.function.arguments | tojson }}"),
    "own ids": _with_ids(
        call="functions.{{ c.function.name }}:{{ loop.index0 }} " + _PIECES["call"]
    ),
    "names results": source(thought="{% if m.role == 'tool' %}{{ m.name + ': ' }}{% endif %}"),
    "prints arguments": source(call="{{ c.function.name }} {{ c.function.arguments }}"),
    "loops over arguments": source(
        call="{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        "{{ ' ' + k + '=' + v }}{% endfor %}"
    ),
    "flat calls": source(call="{{ c.name }} {{ c.arguments | tojson }}"),
    "reads reasoning": source(thought="{% if m.reasoning %}({{ m.reasoning }}){% endif %}"),
    "thought as a part": source(
        thought="{% for part in m.content if part.thinking %}({{ part.thinking }}){% endfor %}"
    ),
    "only parts": source(
        content="{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}"
        "{% endfor %}"
    ),
    "only the user's images": source(
        content="{% if m.role == 'user' %}" + _PIECES["content"] + "{% else %}"
        "{{ m.content if m.content is string }}{% endif %}"
    ),
}
