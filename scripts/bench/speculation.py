"""What speculation gains and costs, as a ratio to the same requests without it.

    python -m scripts.bench.speculation edit
    python -m scripts.bench.speculation chat --questions mt_bench.jsonl [--streams 64]
    python -m scripts.bench.speculation chat --questions mt_bench.jsonl --model X --draft-model Y

Two cores take turns on each group of prompts, and their tokens must be equal. `decode_ratio` covers
the time from the first token to the last, and `whole_ratio` also covers the prompt.
"""

import json
import time
from pathlib import Path
from typing import NamedTuple

from engine_core import LLM, SamplingParams
from scripts.harness import SMOLLM2_360M, new_parser, positive
from scripts.rounds import alternate

CODE = '''def load_orders(path):
    """Read one order a line, and skip the lines that are blank."""
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            customer, item, quantity = line.rstrip().split(",")
            if int(quantity) <= 0:
                raise ValueError(f"line {number}: the quantity must be positive")
            orders.append({"customer": customer, "item": item, "quantity": int(quantity)})
    return orders
'''
PROSE = (
    "The harbour was dredged in the spring, and for the first time in forty years the larger "
    "ferries could reach the old stone quay. Shopkeepers who had moved up the hill came back to "
    "the waterfront, and the council recieved more applications for market stalls than it had "
    "places to offer. Not everyone was pleased. The fishermen complained that the wash from the "
    "ferries strained their moorings, and asked for a speed limit inside the breakwater."
)
EDITS = [
    f"Rename the variable `orders` to `rows` in this function, and print all of it.\n\n{CODE}",
    f"Add type annotations to this function, and print all of it.\n\n{CODE}",
    f"Correct the spelling in this text, and change nothing else.\n\n{PROSE}",
    f"Quote this text word for word.\n\n{PROSE}",
]


class Run(NamedTuple):
    whole: float  # seconds
    decode: float
    token_ids: list[list[int]]


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_360M)
    parser.add_argument("workload", choices=["edit", "chat"])
    parser.add_argument("--questions", type=Path, help="MT-Bench's questions, one a line")
    parser.add_argument("--every", type=positive, default=1, help="take every Nth question")
    parser.add_argument("--streams", type=positive, default=1)
    parser.add_argument("--max-tokens", type=positive, default=160)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--draft-model")
    args = parser.parse_args()
    if args.workload == "chat" and not args.questions:
        parser.error("chat needs --questions")
    texts = EDITS
    if args.workload == "chat":
        lines = args.questions.read_text("utf-8-sig").splitlines()
        texts = [json.loads(line)["turns"][0] for line in lines if line.strip()][:: args.every]
    params = SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens, seed=0)
    options = {"max_num_seqs": args.streams, "enable_prefix_caching": False}
    groups = [texts[first : first + args.streams] for first in range(0, len(texts), args.streams)]
    with (
        LLM(args.model, num_speculative_tokens=0, **options) as off,
        LLM(args.model, draft_model=args.draft_model, **options) as on,
    ):

        def measure(llm: LLM, number: int) -> Run:
            prompts = [llm.render_chat([{"role": "user", "content": t}]) for t in groups[number]]
            started = time.time()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            ended = time.time()
            first = min(each.metrics.first_token_time or ended for each in outputs)
            return Run(ended - started, ended - first, [o.outputs[0].token_ids for o in outputs])

        runs = alternate((off, on), len(groups), measure)
    tokens = 0
    for number, (plain, guessed) in enumerate(zip(runs[off], runs[on], strict=True)):
        if plain.token_ids != guessed.token_ids:
            raise SystemExit(f"Speculation changed an output in group {number}.")
        tokens += (count := sum(map(len, plain.token_ids)))
        print(f"{count} tokens, decoded {plain.decode / guessed.decode:.2f} times as fast")
    ratios = {}
    for part in ("decode", "whole"):
        slow, fast = (sum(getattr(run, part) for run in runs[llm]) for llm in (off, on))
        ratios[f"{part}_ratio"] = round(slow / fast, 3)
    print(json.dumps({"prompts": len(texts), "tokens": tokens} | ratios))


if __name__ == "__main__":
    main()
