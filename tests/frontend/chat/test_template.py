import json

from engine_core.frontend.chat.template import ChatTemplate

PARTS_ONLY = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
)


def files(source):
    return {
        "chat_template.json": json.dumps({"chat_template": source}).encode(),
        "tokenizer_config.json": json.dumps({"chat_template": "the tokenizer's"}).encode(),
    }


def test_a_processors_template_ranks_between_the_jinja_file_and_the_tokenizers():
    assert ChatTemplate(files("the processor's")).source() == "the processor's"
    assert ChatTemplate(files("the processor's") | {"chat_template.jinja": b"a"}).source() == "a"


def test_a_template_that_takes_only_parts_loses_no_text():
    messages = [
        {"role": "system", "content": "Look."},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]},
    ]
    assert ChatTemplate(files(PARTS_ONLY)).render(messages) == "Look.;<image>What?;"
