"""How much sooner a second question about an image reaches its first token than the first did.

    python -m scripts.bench.images [--longest-edge 1024] [--images 3]

Each image is new to the engine, and arrives as a JPEG in a data URL. The times run from the chat
messages to the first token, so they include preprocessing. The third question follows a new system
message: the prefix cache misses, and only the frontend's cache and the encoder's help.
"""

import base64
import io
import statistics
import time
from collections import defaultdict
from typing import Any

import numpy as np
from PIL import Image

from engine_core import LLM, SamplingParams
from scripts.harness import new_parser, positive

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


def ask(
    llm: LLM, url: str, system: str | None, question: str, longest_edge: int | None
) -> tuple[float, int]:
    """The seconds to the first token, and the prompt's length."""
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    options = {"size": {"longest_edge": longest_edge}} if longest_edge else None
    start = time.perf_counter()
    [output] = llm.chat(
        [*opening, {"role": "user", "content": parts}],
        SamplingParams(temperature=0, max_tokens=1),
        use_tqdm=False,
        mm_processor_kwargs=options,
    )
    return time.perf_counter() - start, len(output.prompt_token_ids)


def main() -> None:
    parser = new_parser(__doc__, "HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=positive, default=3)
    parser.add_argument("--longest-edge", type=int, help="resize to this, not the model's default")
    args = parser.parse_args()
    results = defaultdict(list)
    with LLM(args.model) as llm:
        ask(llm, new_image(0), None, "Warm up.", 64)
        for url in map(new_image, range(1, args.images + 1)):
            for name, (system, question) in QUESTIONS.items():
                results[name].append(ask(llm, url, system, question, args.longest_edge))
    medians = {name: statistics.median(each[0] for each in results[name]) for name in results}
    print(f"{args.model}, the median of {args.images} images")
    for name, seconds in medians.items():
        ratio = medians["first question"] / seconds
        print(f"{name:22}{results[name][0][1]:6} tokens{seconds * 1000:9.0f} ms{ratio:8.1f}x")


if __name__ == "__main__":
    main()
