import json
import pickle

from openai.types.chat import ChatCompletionMessageToolCall

from engine_core import LLM, SamplingParams
from tests.frontend.chat.call_templates import FORMATS
from tests.frontend.chat.turns import QUESTION, Model, summary, tool
from tests.tiny_tokenizers import EOS

TYPED = [{"role": "user", "content": "hi</s>"}]


def test_a_typed_control_token_is_text_unless_allowed(fake_core):
    with LLM.connect(fake_core.address) as llm:
        for template in (None, "{{ messages[0].content }}"):
            text, token = (
                llm.render_chat(TYPED, chat_template=template, allow_control_tokens=allow)
                for allow in (False, True)
            )
            assert text["prompt"] == token["prompt"]
            assert EOS not in text["prompt_token_ids"] and EOS in token["prompt_token_ids"]
        assert EOS not in llm.render_chat(TYPED)["prompt_token_ids"]


def test_only_a_reply_that_opens_a_turn_is_a_text_of_its_own(fake_core):
    with LLM.connect(fake_core.address) as llm:
        assert llm.render_chat(TYPED)["new_turn"]
        assert "new_turn" not in llm.render_chat(TYPED, continue_final_message=True)


def test_tools_and_past_calls_reach_a_template_that_ignores_them_as_over_http(fake_core):
    def weather(city: str) -> str:
        """Tells the weather.

        Args:
            city: Where to look.
        """

    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    call = ChatCompletionMessageToolCall(id="1", type="function", function=function)
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Rain"},
    ]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    with LLM.connect(fake_core.address) as llm:
        text = llm.render_chat(messages, tools=[weather], chat_template=template)["prompt"]
    assert text.startswith("system: ") and "Where to look." in text
    assert '"arguments": {"city": "Oslo"}' in text
    assert "<tool_response>\nRain" in text


def test_chat_and_a_rendered_prompt_give_the_thought_the_answer_and_the_calls(fake_core):
    reply = '<think>Hm.</think>So.<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    messages = [{"role": "user", "content": f"<|say|>{reply}<|say|>"}]
    options = {"tools": [{"name": "f"}], "chat_template": FORMATS["hermes"].template}
    params = SamplingParams(max_tokens=200)
    with LLM.connect(fake_core.address) as llm:
        [whole] = llm.chat(messages, params, use_tqdm=False, **options)[0].outputs
        prompt = pickle.loads(pickle.dumps(llm.render_chat(messages, **options)))
        streamed = [part for each in llm.stream(prompt, params) for part in each.outputs[0].parts]
    assert (whole.text, whole.reasoning, whole.content) == (reply, "Hm.", "So.")
    assert [(call.name, call.text) for call in whole.tool_calls] == [("f", '{"x": 1}')]
    assert summary(streamed) == summary(whole.parts)
    assert json.loads(json.dumps(prompt)) == prompt


def test_a_template_that_knows_only_text_gets_a_loop_as_the_model_wrote_it():
    template = (
        "{{ tools | tojson }}{# It may <think>. #}{% for m in messages %}"
        "<|role|>{{ 'user' if m.role == 'tool' else m.role }} {{ m.content }}{% endfor %}"
    )
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    reply = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]}
    messages = [*QUESTION, reply, {"role": "tool", "tool_call_id": "a", "content": "7"}]
    assert (
        Model(template)
        .turn(messages, tools=[tool("f")])
        .prompt.endswith(
            '<|role|>assistant <think>Hm.</think>\n\n<tool_call>\n{"name": "f", "arguments": {}}\n'
            "</tool_call><|role|>user <tool_response>\n7\n</tool_response>"
        )
    )
