"""How each byte-level BPE tokenizer splits a text into words.

A GGUF file holds only a name for that, in tokenizer.ggml.pre. A wrong split gives ids that look
right and make the model worse, so a name that is not here is refused.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is a token, whatever the merges
    adds_bos: bool = False  # unless the file says


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _as_gpt4(number: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}|{others}|{_SPACES}"


def _as_gpt4o(number: str, ending: str = "") -> str:
    """A word also ends where a capital follows a small letter."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"

_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff]]"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_DEEPSEEK_CASED}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)

_GPT4 = (_as_gpt4(_THREE_DIGITS),)

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo gigachat mellum trillion granite-docling": PreTokenizer((_GPT2,)),
    # SmolLM2, Granite 3
    "smollm refact starcoder command-r exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    # Phi-4, Granite 4
    "dbrx chatglm-bpe": PreTokenizer(_GPT4),
    # SmolLM3 has Llama 3's vocabulary without its BOS, which a converter names smaug-bpe.
    "glm4 glm5 smaug-bpe": PreTokenizer(_GPT4, whole_words=True),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": PreTokenizer(
        _GPT4, whole_words=True, adds_bos=True
    ),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2": PreTokenizer((_as_gpt4(_DIGIT),)),
    "qwen35": PreTokenizer((_as_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    # gpt-oss, Phi-4-mini
    "gpt-4o llama4 kanana2": PreTokenizer((_as_gpt4o(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    # Mistral, Nemotron
    "tekken pixtral": PreTokenizer((_as_gpt4o(_DIGIT),), whole_words=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_as_gpt4o(_FROM_THE_RIGHT),), whole_words=True, adds_bos=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _as_gpt4(r"\p{N}+")), whole_words=True),
    "deepseek-v3 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}

PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
