"""What speculation gains and costs, as a ratio to the same requests without it.

    python scripts/bench_speculation.py edit
    python scripts/bench_speculation.py chat --questions mt_bench.jsonl [--streams 64]
    python scripts/bench_speculation.py chat --questions mt_bench.jsonl --model X --draft-model Y

Two cores take turns on each group of prompts, so both see the same machine. Their tokens must
be equal. Decoding runs from the first token to the last; the whole includes the prompt.
"""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path

from engine_core import LLM, SamplingParams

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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["edit", "chat"])
    parser.add_argument("--questions", type=Path, help="MT-Bench's questions, one a line")
    parser.add_argument("--every", type=int, default=1, help="take every Nth question")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model")
    args = parser.parse_args()
    if args.workload == "chat" and not args.questions:
        parser.error("chat needs --questions")
    return args


def main() -> None:
    args = parse_arguments()
    texts = EDITS
    if args.workload == "chat":
        lines = args.questions.read_text("utf-8-sig").splitlines()
        texts = [json.loads(line)["turns"][0] for line in lines if line.strip()][:: args.every]
    params = SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens, seed=0)
    options = {"max_num_seqs": args.streams, "enable_prefix_caching": False}
    seconds: defaultdict[str, float] = defaultdict(float)
    tokens = 0
    with (
        LLM(args.model, num_speculative_tokens=0, **options) as off,
        LLM(args.model, draft_model=args.draft_model, **options) as on,
    ):
        for turn, first in enumerate(range(0, len(texts), args.streams)):
            group = texts[first : first + args.streams]
            prompts = [off.render_chat([{"role": "user", "content": text}]) for text in group]
            made, decoding = {}, {}
            for name, llm in [("off", off), ("on", on)][:: -1 if turn % 2 else 1]:
                started = time.time()
                outputs = llm.generate(prompts, params, use_tqdm=False)
                ended = time.time()
                decoding[name] = ended - min(
                    out.metrics.first_token_time or ended for out in outputs
                )
                seconds[f"whole {name}"] += ended - started
                seconds[f"decode {name}"] += decoding[name]
                made[name] = [output.outputs[0].token_ids for output in outputs]
            if made["on"] != made["off"]:
                raise SystemExit(f"Speculation changed an output in group {turn}.")
            tokens += (count := sum(map(len, made["on"])))
            print(f"{count} tokens, decoded {decoding['off'] / decoding['on']:.2f} times as fast")
    ratios = {
        f"{part}_ratio": round(seconds[f"{part} off"] / seconds[f"{part} on"], 3)
        for part in ("decode", "whole")
    }
    print(json.dumps({"prompts": len(texts), "tokens": tokens} | ratios))


if __name__ == "__main__":
    main()
