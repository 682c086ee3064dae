"""Programs written for vLLM run with only their import changed."""

import argparse
import asyncio
import dataclasses
import subprocess
import sys
import tomllib

import pytest

import engine_core
from engine_core import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    ConfigError,
    EngineArgs,
    EngineDeadError,
    InvalidRequestError,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from engine_core.proto.engine_args import split_options
from tests.processes import ROOT

GREEDY = SamplingParams(temperature=0, max_tokens=4)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def llm(tiny_core):
    with LLM.connect(tiny_core.address) as llm:
        yield llm


def test_an_engine_is_launched_from_its_args(tiny_model, llm):
    args = AsyncEngineArgs(model=tiny_model, enforce_eager=True, disable_log_stats=True)
    args.max_model_len = 48

    async def run():
        engine = AsyncLLMEngine.from_engine_args(args)
        try:
            stream = engine.generate(request_id="a", prompt="the cat", sampling_params=GREEDY)
            outputs = [output async for output in stream]
        finally:
            engine.shutdown()
        with pytest.raises(EngineDeadError):
            await engine.check_health()
        return engine.max_model_len, outputs[-1].outputs

    assert asyncio.run(run()) == (48, llm.generate("the cat", GREEDY)[0].outputs)


def test_args_unpack_to_the_keywords_that_made_them():
    guessing = {"method": "ngram", "num_speculative_tokens": 3}
    keywords = {"model": "m", "dtype": "half", "seed": 1, "speculative_config": guessing}
    args = dataclasses.replace(EngineArgs("m", seed=2), **keywords)
    assert split_options(**dataclasses.asdict(args)) == split_options(**keywords)
    assert repr(EngineArgs("m", seed=2)) == "EngineArgs(model='m', seed=2)"


def test_a_misspelt_or_unsupported_arg_is_named():
    with pytest.raises(TypeError, match="max_model_length"):
        EngineArgs(model="m", max_model_length=8)
    misspelt = EngineArgs(model="m")
    misspelt.max_model_length = 8
    for args, name in [
        (misspelt, "max_model_length"),
        (EngineArgs(model="m", pipeline_parallel_size=2), "pipeline_parallel_size"),
        (EngineArgs(), "model"),
    ]:
        with pytest.raises(ConfigError, match=name):
            LLM.from_engine_args(args)


def test_a_programs_own_parser_takes_the_engines_flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("--num-prompts", type=int)
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model="m")
    words = "--num-prompts 3 -tp 2 --max-model-len 4k --revision 123 --no-enable-prefix-caching"
    words += ' --enable-chunked-prefill --hf-overrides {"a":1} --allowed-media-domains a b'
    args = EngineArgs.from_cli_args(parser.parse_args(words.split()))
    assert split_options(**vars(args)) == split_options(
        model="m",
        tensor_parallel_size=2,
        max_model_len=4000,
        revision="123",
        enable_prefix_caching=False,
        hf_overrides={"a": 1},
        allowed_media_domains=["a", "b"],
    )
    assert "--max-model-len" in parser.format_help()


def test_a_chat_rendered_with_the_tokenizer_gets_the_same_answer(llm):
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    prompt = TokensPrompt(prompt_token_ids=tokenizer.encode(text, add_special_tokens=False))
    [by_hand] = llm.generate([prompt], sampling_params=GREEDY, priority=None)
    [chatted] = llm.chat(HELLO, GREEDY, priority=[1], chat_template_content_format="string")
    assert by_hand.prompt_token_ids == chatted.prompt_token_ids
    assert by_hand.outputs[0].token_ids == chatted.outputs[0].token_ids
    with pytest.raises(InvalidRequestError, match="chat_template_content_format"):
        llm.chat(HELLO, chat_template_content_format="openai")


def test_changing_the_tokenizer_does_not_change_the_engine(tiny_core):
    with LLM.connect(tiny_core.address) as llm:
        ids = llm.get_tokenizer().encode("the cat")
        llm.get_tokenizer().add_tokens(["the cat"])
        assert llm.get_tokenizer().encode("the cat") != ids
        assert llm.generate(TextPrompt(prompt="the cat"), GREEDY)[0].prompt_token_ids == ids


def test_pooling_takes_vllms_spellings(reranker_core):
    with LLM.connect(reranker_core.address) as llm:
        cut = {"truncate_prompt_tokens": 4}
        [ours] = llm.encode("the cat sat on", pooling_task="score", **cut)
        [theirs] = llm.encode("the cat sat on", pooling_task="classify", tokenization_kwargs=cut)
        assert (len(theirs.prompt_token_ids), theirs.outputs) == (4, ours.outputs)
        for bad in ({"tokenization_kwargs": {"padding": True}}, cut | {"tokenization_kwargs": cut}):
            with pytest.raises(InvalidRequestError, match="tokenization_kwargs"):
                llm.score("a", "b", **bad)


def test_the_version_is_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert engine_core.__version__ == project["version"]


def test_transformers_is_loaded_only_for_the_tokenizer_and_torch_never(tiny_core):
    program = f"""
import sys
from engine_core import LLM, EngineArgs
llm = LLM.connect({tiny_core.address!r})
assert "transformers" not in sys.modules
assert llm.get_tokenizer().apply_chat_template({HELLO!r})["input_ids"]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
