"""Whatever a template's habits, nothing in a conversation is lost on the way in."""

import copy
import functools
import itertools
import json
import random
import re
from typing import Literal

import pydantic
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from engine_core.frontend.chat.control_tokens import Escaper
from engine_core.frontend.chat.conversation import plain_messages, with_parsed_calls
from engine_core.frontend.chat.history import HistoryRenderer
from engine_core.proto.errors import InvalidRequestError
from tests.frontend.chat.habits import HABITS, refuses, source, template_of

IMAGE = {"type": "image"}


@functools.cache
def renderer(habit):
    return HistoryRenderer(template_of(HABITS.get(habit, habit)), {})


def write_calls(calls):
    functions = (call["function"] for call in calls)
    return "".join(f"<written>{each['name']} {json.dumps(each['arguments'])}" for each in functions)


def render(habit, messages, tools=None, variables=None, continues=False):
    return renderer(habit).render(
        with_parsed_calls(plain_messages(messages)),
        tools=tools,
        variables=variables,
        add_generation_prompt=True,
        continue_final_message=continues,
        write_calls=write_calls,
    )


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


system, developer, user, assistant = (
    functools.partial(says, role) for role in ("system", "developer", "user", "assistant")
)


def calls(*names, text=None, arguments="{}", **fields):
    made = [
        {
            "id": f"call_{name}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for name in names
    ]
    return assistant(text, tool_calls=made, **fields)


def result(name, content=None):
    return says("tool", name.upper() if content is None else content, tool_call_id=f"call_{name}")


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def having(**properties):
    return {"type": "object", "properties": properties}


Q, F, G = user("Q"), result("f"), result("g")
PLAIN_TOOL = tool(description="Does.", parameters=having(x={"type": "string", "description": "X."}))

PROMPTS = [
    ("takes all", [developer("D"), Q], "<system>D<end><user>Q"),
    ("prints any role", [system("S"), developer("D"), Q], "<system>S<end><system>D<end><user>Q"),
    (
        "knows developer",
        [developer("D"), Q, developer("E")],
        "<developer>D<end><user>Q<end><developer>E",
    ),
    ("one system", [system("S"), developer("D"), Q], "<system>S\n\nD<end><user>Q"),
    ("one system", [Q, developer("D")], "<user>Q<end><user>D"),
    ("gathers systems", [system("S"), Q, system("T")], "S<user>Q<end><user>T"),
    ("takes all", [Q, says("critic", "C")], "<user>Q<end><user>C"),
    ("prints any role", [Q, says("critic", "C")], "<user>Q<end><critic>C"),
    ("alternates", [system("S"), Q, user("R")], "<user>S\n\nQ\n\nR"),
    ("alternates", [assistant("A"), assistant("B"), Q], "<user><end><assistant>A\n\nB<end><user>Q"),
    (
        "alternates",
        [Q, calls("f", "g"), F, G],
        "<user>Q<end><assistant><written>f {}<written>g {}<end>"
        "<user><tool_response>\nF\n</tool_response>\n\n<tool_response>\nG\n</tool_response>",
    ),
    (
        "alternates but for calls",
        [Q, assistant("A"), calls("f"), F, user("R")],
        "<user>Q<end><assistant>A<call>f {}</call><end><tool>F<end><assistant><end><user>R",
    ),
    ("needs a user", [system("S")], "<system>S<end><user>"),
    ("refuses empty", [user(""), assistant(None), Q], "<user> <end><assistant> <end><user>Q"),
    (
        "drops calls",
        [Q, calls("f", text="T"), F],
        "<user>Q<end><assistant>T\n<written>f {}<end><tool>F",
    ),
    ("drops stray results", [Q, F], "<user>Q<end><user><tool_response>\nF\n</tool_response>"),
    *(
        (
            habit,
            [Q, calls("f", "g", text="T"), G, F],
            "<user>Q<end><assistant>T<call>f {}</call><end><tool>F<end>"
            "<assistant><call>g {}</call><end><tool>G",
        )
        for habit in ("refuses two calls", "shows one call")
    ),
    (
        "drops text beside calls",
        [Q, calls("f", "g", text="T")],
        "<user>Q<end><assistant>T<call>f {}</call><call>g {}</call>",
    ),
    (
        "wraps answers",
        [Q, calls("f", text="T")],
        "<user><say>Q<end><assistant><say>T<end><assistant><call>f {}</call>",
    ),
    (
        "text or thought",
        [Q, calls("f", text="T", reasoning="H")],
        "<user>Q<end><assistant>H\n\nT<call>f {}</call>",
    ),
    ("calls need None", [Q, calls("f", text="")], "<user>Q<end><assistant><call>f {}</call>"),
    (
        "only ids",
        [Q, calls("f"), F, calls("g"), G],
        "<user>Q<end><assistant><call>functions.f:0 {}</call><end><tool>functions.f:0F<end>"
        "<assistant><call>functions.g:1 {}</call><end><tool>functions.g:1G",
    ),
    (
        "own ids",
        [Q, calls("f"), F, calls("g"), G],
        "<user>Q<end><assistant><call>functions.f:0 f {}</call><end><tool>functions.f:0F<end>"
        "<assistant><call>functions.g:0 g {}</call><end><tool>functions.g:0G",
    ),
    (
        "names results",
        [Q, calls("f", "g"), G, F],
        "<user>Q<end><assistant><call>f {}</call><call>g {}</call><end><tool>g: G<end><tool>f: F",
    ),
    (
        "prints arguments",
        [Q, calls("f", arguments='{"x": null}')],
        '<user>Q<end><assistant><call>f {"x": null}</call>',
    ),
    (
        "loops over arguments",
        [Q, calls("f", arguments='{"x": [1]}'), calls("g", arguments='{"x')],
        '<user>Q<end><assistant><call>f x=[1]</call><end><assistant><call>g arguments={"x</call>',
    ),
    *(
        (habit, [Q, assistant("A", **{key: "H"})], "<user>Q<end><assistant>(H)A")
        for habit in ("takes all", "reads reasoning", "thought as a part")
        for key in ("reasoning_content", "reasoning", "thinking")
    ),
    (
        "only the user's images",
        [Q, calls("f", "g"), result("f", [IMAGE, {"type": "text", "text": "F"}]), G],
        "<user>Q<end><assistant><call>f {}</call><call>g {}</call><end>"
        "<tool>F<end><tool>G<end><user><image>",
    ),
]


@pytest.mark.parametrize(
    ("habit", "messages", "expected"), PROMPTS, ids=[each[0] for each in PROMPTS]
)
def test_a_history_is_put_in_the_shape_that_the_template_takes(habit, messages, expected):
    assert render(habit, messages) == f"{expected}<end><assistant>"


def test_a_conversation_that_the_template_takes_gives_the_prompt_of_transformers():
    messages = [
        *(system("S"), system("T"), assistant("A"), Q, user(""), system("U")),
        *(calls("f", "g", text="T", arguments={"x": 1}, reasoning_content="H"), G, F, F),
    ]
    tools = [tool(), tool(parameters=Trip.model_json_schema())]
    [expected], _ = render_jinja_template(
        [messages], tools=tools, chat_template=HABITS["takes all"], add_generation_prompt=True
    )
    assert render("takes all", messages, tools) == expected
    assert render("cuts schemas", [Q], [PLAIN_TOOL]).startswith("f: Does. x X.;")


@pytest.mark.parametrize(
    ("habit", "shows_tools", "shows_calls"),
    [
        ("takes all", True, True),
        ("drops calls", True, False),
        ("tools in a message", True, False),
        ("lists no tools", False, True),
        ("prints any role", False, False),
        (source(tools="{{ 'tools' if tools }}", calls="m.tool_calls and ()"), False, False),
    ],
)
def test_what_a_template_shows_is_seen_in_its_prompts(habit, shows_tools, shows_calls):
    assert (renderer(habit).shows_tools, renderer(habit).shows_calls) == (shows_tools, shows_calls)


def test_tools_go_where_the_template_reads_them():
    text = json.dumps([PLAIN_TOOL["function"]])
    assert render("tools in a message", [Q], [PLAIN_TOOL]).startswith(f"<system><tools>{text}<end>")
    prompt = render("tools as text", [Q], [PLAIN_TOOL], {"datetime": "Monday"})
    assert prompt.startswith(f"Today is Monday. Use {text}<user>")
    assert re.match(r"Today is \d{4}-\d\d-\d\d\. Use <user>", render("tools as text", [Q]))


def test_tools_that_the_template_ignores_are_listed_with_a_call_in_the_models_format():
    prompt = render("lists no tools", [system("S"), Q], [PLAIN_TOOL])
    assert re.match(r"<system>You can call .*<written>.*\n\nS<end>", prompt, re.DOTALL)
    assert json.dumps(PLAIN_TOOL) in prompt


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    near: "Place | None" = None


class Trip(pydantic.BaseModel):
    start: Place = pydantic.Field(description="Where from.")
    seats: int | None = pydantic.Field(None, ge=3)
    type: str = pydantic.Field(description="By what.")


@pytest.mark.parametrize("habit", ["cuts schemas", "fails on schemas"])
def test_what_a_template_cuts_from_a_schema_is_in_the_description(habit):
    schema = Trip.model_json_schema()
    prompt = render(habit, [Q], [tool(description="Plans.", parameters=schema)])
    assert prompt.startswith("f: Plans. ")
    note, _ = json.JSONDecoder().raw_decode(prompt, prompt.index("{"))
    assert note["$defs"] == schema["$defs"]
    assert note["properties"]["seats"] == schema["properties"]["seats"]
    assert note["properties"]["start"] == {"$ref": "#/$defs/Place"}
    assert prompt.count("Where from.") == prompt.count("By what.") == 1


def test_a_type_list_is_kept_and_a_bare_tool_is_completed():
    tools = [tool(), tool("g", description="", parameters=having(x={"type": ["string", "null"]}))]
    for habit in ("cuts schemas", "fails on schemas"):
        prompt = render(habit, [Q], tools)
        assert prompt.startswith("f: ;g: ") and '["string", "null"]' in prompt


def test_ids_of_nine_characters_pair_each_result_with_its_call():
    fitting = calls("abcd")  # whose id has the length, but also an underscore
    fitting["tool_calls"].append({"id": "AbCdEfGh1", "function": {"name": "h", "arguments": {}}})
    messages = [Q, calls("f", "g"), G, F, calls("f"), F, fitting]
    prompt = render("nine ids", messages)
    made = re.findall(r"<call>([A-Za-z0-9]{9}) ", prompt)
    assert len(set(made)) == 5 and made[-1] == "AbCdEfGh1"
    assert re.findall(r"<tool>(.{9})", prompt) == [made[1], made[0], made[2]]


def test_a_system_message_that_shows_only_in_a_last_user_message_survives_a_tool_loop():
    habit = source(
        when="m.role != 'system'",
        thought="{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\\n\\n' }}{% endif %}",
    )
    asked = [system("S"), Q, assistant("A"), user("R")]
    assert render(habit, asked) == "<user>Q<end><assistant>A<end><user>S\n\nR<end><assistant>"
    assert render(habit, [*asked, calls("f"), F]).startswith(render(habit, asked))


def test_text_that_is_dropped_as_a_thought_once_the_turn_is_over_stays():
    habit = source(
        content="{% set later = messages[loop.index:] | rejectattr('tool_calls') %}"
        "{{ m.content if not m.tool_calls or 'assistant' not in later | map(attribute='role') }}"
    )
    loop = [Q, calls("f", text="T"), F]
    assert "<assistant>T<call>" in render(habit, loop)
    assert "<assistant>T<end><assistant><call>" in render(habit, [*loop, assistant("A"), Q])


def test_a_history_that_is_refused_by_an_unforeseen_rule_becomes_plain_turns():
    habit = source(check=refuses("m.tool_calls | length > 2"))
    assert render(habit, [Q, calls("f", "g")]).count("<call>") == 2
    assert render(habit, [Q, calls("f", "g", "h")]).count("<written>") == 3


@pytest.mark.parametrize("habit", ["takes all", "alternates", "refuses empty", "only parts"])
@pytest.mark.parametrize("start", ["", "Once"])
def test_a_final_message_can_be_continued(habit, start):
    prompt = render(habit, [developer("D"), Q, assistant(start)], continues=True)
    assert prompt.endswith(f"Q<end><assistant>{start}")


def test_what_cannot_be_rendered_is_refused_with_the_cause():
    with pytest.raises(InvalidRequestError, match="refused these messages: Not that"):
        render(source(check=refuses("m.role == 'critic'")), [Q, says("critic", "C")])
    with pytest.raises(InvalidRequestError, match="reserved names"):
        render("takes all", [Q], variables={"chat_template": "mine"})
    with pytest.raises(InvalidRequestError, match="64 different roles"):
        render("takes all", [says(f"role{number}", "") for number in range(65)])


class Agent:
    """A random session. Each of its texts is a sentinel that holds characters to be escaped."""

    def __init__(self, seed, images):
        self._draw, self._numbers, self._images = random.Random(seed), itertools.count(), images
        self.said, self.arguments, self.results, self.elsewhere, self.num_images = [], [], [], [], 0
        self.tools = [self._tool() for _ in range(self._draw.randrange(3))]
        opening = self._draw.choices([system, developer], k=self._draw.randrange(3))
        self.messages = [role(self._sentinel(self.said)) for role in opening]
        for _ in range(self._draw.randint(1, 7)):
            role = self._draw.choice([user, user, assistant, developer, None, None, None])
            self.messages += [role(self._content(self.said))] if role else self._step()

    def _sentinel(self, *kinds):
        text = f"<{next(self._numbers)}>~^"
        for kind in kinds:
            kind.append(text)
        return text

    def _content(self, *kinds):
        chance = self._draw.random()
        if chance < 0.15 and self._images:
            self.num_images += 1
            return [{"type": "text", "text": self._sentinel(*kinds)}, IMAGE]
        return self._sentinel(*kinds) if chance < 0.9 else ""

    def _tool(self):
        word = functools.partial(self._sentinel, self.elsewhere)
        parameters = self._draw.choice(
            [
                lambda: None,
                lambda: having(**{word(): {"type": "string", "description": word()}}),
                lambda: having(x={"anyOf": [{"enum": [word()]}, {"type": "null"}]}, y=True),
                lambda: having(x={"type": "array", "items": having(**{word(): {}})}),
                lambda: having(x={"$ref": "#/$defs/A"}) | {"$defs": {"A": {"const": word()}}},
            ]
        )()
        described = {"description": word()} if self._draw.random() < 0.7 else {}
        return tool(word(), **described, **({"parameters": parameters} if parameters else {}))

    def _step(self):
        message = assistant(self._sentinel(self.said) if self._draw.random() < 0.5 else None)
        ids = self._draw.choice([["call_0", "call_1", "call_2"], ["x", "x"], [None], ["abcdefghi"]])
        message["tool_calls"] = []
        for place, each in enumerate(ids):
            text = json.dumps({"x": self._sentinel(self.arguments, *[self.said][: not place])})
            arguments = text if self._draw.random() < 0.9 else text[:-2]
            function = {"name": self._sentinel(self.elsewhere), "arguments": arguments}
            message["tool_calls"].append({"id": each, "function": function})
        results = [
            says("tool", self._content(self.results, self.said), tool_call_id=i) for i in ids
        ]
        return [message, *results]


@pytest.mark.parametrize("habit", HABITS)
def test_every_text_of_a_random_session_reaches_the_prompt_in_order_and_survives_escaping(habit):
    escaper = Escaper(["<end>"])
    for seed in range(25):
        agent = Agent(seed, images=habit not in ("wraps answers", "gathers systems"))
        messages, tools = with_parsed_calls(plain_messages(agent.messages)), agent.tools
        before = copy.deepcopy((messages, tools))
        prompt = render(habit, messages, tools)
        assert (messages, tools) == before
        assert all(each in prompt for each in agent.elsewhere), seed
        for sentinels in (agent.said, agent.arguments, agent.results):
            assert sorted(sentinels, key=prompt.index) == sentinels, seed
        assert prompt.count("<image>") == agent.num_images, seed
        marked = render(habit, escaper.escape(messages), escaper.escape(tools))
        assert escaper.restore(marked) == prompt, seed
        assert marked.count("<end>") == prompt.count("<end>"), seed


@pytest.mark.parametrize("habit", HABITS)
def test_each_prompt_of_an_agents_loop_starts_with_the_one_before(habit):
    messages, before = [], ""
    for step in (
        [system("S"), developer("D"), Q],
        [calls("f", "g", text="T", reasoning="H"), F, G],
        [calls("f"), F, developer("E")],
        [assistant("A"), system("U"), Q],
    ):
        messages += step
        prompt = render(habit, messages, [PLAIN_TOOL])
        assert prompt.startswith(before)
        before = prompt
