import torch
import transformers
from PIL import Image, ImageDraw

from engine_core import LLMEngine, SamplingParams
from engine_core.frontend.pipeline.images.processor import ImageProcessor
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.models.checkpoint import Checkpoint
from tests.tiny_vision import random_image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_a_real_smolvlm_gives_transformers_greedy_text():
    folder = Checkpoint.open(MODEL, None, with_weights=True).folder
    image = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(image).ellipse((90, 40, 210, 160), fill="red")
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe the image."}]
    messages = [{"role": "user", "content": parts}]
    one_tile = {"do_image_splitting": False}

    with LLMEngine.in_process(MODEL, max_num_batched_tokens=48) as engine:
        prompt = engine.render_chat(messages) | {"mm_processor_kwargs": one_tile}
        output = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=12))

    processor = transformers.AutoProcessor.from_pretrained(folder)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32
    )
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(images=[image], text=text, return_tensors="pt", **one_tile)
    [expected] = reference.generate(**inputs, do_sample=False, max_new_tokens=12).tolist()
    assert output.prompt_token_ids + output.outputs[0].token_ids == expected
    assert "red" in output.outputs[0].text

    # Encoding every tile takes long, but their ids and pixels are cheap to compare.
    files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    image = random_image(333, 222)
    split = processor(images=[image], text=text, do_rescale=False, do_normalize=False, do_pad=False)
    tokenizer = load_tokenizer(files)
    token_ids, features = ImageProcessor(files, tokenizer, 8192).expand(
        tokenizer.encode(text, add_special_tokens=False), image
    )
    assert token_ids == split["input_ids"][0]
    tiles = [tile.transpose(1, 2, 0).tobytes() for tile in split["pixel_values"][0]]
    assert [feature.data["pixels"].content for feature in features] == tiles
