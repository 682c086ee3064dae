import transformers

from engine_core import LLMEngine, SamplingParams
from engine_core.models.checkpoint import Checkpoint

MODEL = "openai-community/gpt2"


def test_a_real_gpt2_gives_transformers_greedy_text():
    prompt = "The harbour was dredged in the spring, and for the first time in forty years"
    with LLMEngine.in_process(MODEL, max_num_batched_tokens=8) as engine:
        output = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=16))
    folder = Checkpoint.open(MODEL, None, with_weights=True).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    [expected] = reference.generate(**inputs, do_sample=False, max_new_tokens=16)
    assert prompt + output.outputs[0].text == tokenizer.decode(expected)
