"""What an image costs its own request, and a stream beside it.

    python -m scripts.bench.images [--longest-edge 1024] [--images 3]

Each image is new to the engine, and arrives as a JPEG in a data URL. The times run from the chat
messages to the first token, so they include preprocessing. The third question follows a new system
message: the prefix cache misses, and only the frontend's cache and the encoder's help. Last, other
images are sent while a text stream is running, with default deadlines.
"""

import asyncio
import base64
import contextlib
import io
import statistics
import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image

from engine_core import AsyncLLM
from scripts.harness import greedy, new_parser, positive

QUESTIONS = {
    "first question": (None, "What is in this picture?"),
    "second question": (None, "Which colour covers the most of it?"),
    "after another prefix": ("Answer in one word.", "Is it a photograph?"),
}


def new_image(seed: int) -> str:
    blots = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blots).resize((1024, 768)).save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


async def ask(
    llm: AsyncLLM, url: str, system: str | None, question: str, longest_edge: int | None
) -> tuple[float, int]:
    """The seconds to the first token, and the prompt's length."""
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    options = {"size": {"longest_edge": longest_edge}} if longest_edge else None
    start = time.perf_counter()
    messages = [*opening, {"role": "user", "content": parts}]
    prompt = llm.render_chat(messages, mm_processor_kwargs=options)
    [*_, output] = [each async for each in llm.generate(prompt, greedy(1))]
    return time.perf_counter() - start, len(output.prompt_token_ids)


async def beside_stream(llm: AsyncLLM, url: str, longest_edge: int | None) -> tuple[float, float]:
    """The seconds to the image's first token, and the stream's longest gap meanwhile."""
    times: list[float] = []
    asking = None
    async with contextlib.aclosing(llm.generate("Once upon a time", greedy(4000))) as stream:
        async for _ in stream:
            times.append(time.perf_counter())
            if len(times) == 20:
                asking = asyncio.create_task(ask(llm, url, None, "What is it?", longest_edge))
            if asking and asking.done():
                return asking.result()[0], max(b - a for a, b in pairwise(times[19:]))
    raise SystemExit("The stream ended before the image's first token.")


async def measure(model: str, images: int, longest_edge: int | None) -> None:
    results = defaultdict(list)
    async with AsyncLLM(model) as llm:
        await ask(llm, new_image(0), None, "Warm up.", 64)
        for url in map(new_image, range(1, images + 1)):
            for name, (system, question) in QUESTIONS.items():
                results[name].append(await ask(llm, url, system, question, longest_edge))
        others = map(new_image, range(images + 1, 2 * images + 1))
        beside = [await beside_stream(llm, url, longest_edge) for url in others]
    medians = {name: statistics.median(each[0] for each in results[name]) for name in results}
    print(f"{model}, the median of {images} images")
    for name, seconds in medians.items():
        ratio = medians["first question"] / seconds
        print(f"{name:22}{results[name][0][1]:6} tokens{seconds * 1000:9.0f} ms{ratio:8.1f}x")
    waits, gaps = zip(*beside, strict=True)
    print(f"{'first, beside a stream':35}{statistics.median(waits) * 1000:9.0f} ms")
    print(f"{'its longest gap, over all images':35}{max(gaps) * 1000:9.0f} ms")


def main() -> None:
    parser = new_parser(__doc__, "HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=positive, default=3)
    parser.add_argument("--longest-edge", type=int, help="resize to this, not the model's default")
    args = parser.parse_args()
    asyncio.run(measure(args.model, args.images, args.longest_edge))


if __name__ == "__main__":
    main()
