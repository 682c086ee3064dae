from engine_core import LLM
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
