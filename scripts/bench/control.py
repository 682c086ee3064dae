"""How long an update of the weights takes, and how much memory sleep returns.

    python scripts/bench_control.py [--model NAME] [--repeats 3] [--kv-tokens 1024]

Updates run from the call to its return, on an idle core, with the checkpoint in the page cache.
The core's weights are the size of the checkpoint, and its KV is what a prompt has filled.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import psutil
from safetensors.torch import load_file

from engine_core import LLM, SamplingParams
from engine_core.models.checkpoint import Checkpoint


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kv-tokens", type=int, default=1024)
    args = parser.parse_args()

    checkpoint = Checkpoint.open(args.model, None, with_weights=True)
    files = [checkpoint.folder / name for name in checkpoint.weight_files()]
    tensors = {name: each.clone() for file in files for name, each in load_file(file).items()}
    config = checkpoint.read_json("config.json")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    token_bytes = 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim
    held = sum(each.nbytes for each in tensors.values()) + args.kv_tokens * token_bytes

    with LLM(args.model, device="cpu") as llm:
        core = psutil.Process(llm.get_cores()[0].pid)

        def answer(length: int = 16) -> object:
            params = SamplingParams(max_tokens=8, seed=0, logprobs=1)
            prompt = [100 + index % 1000 for index in range(length)]
            return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].outputs

        before = answer()
        answer(args.kv_tokens)
        awake = core.memory_info().rss
        took, asleep = seconds(lambda: llm.sleep(2)), core.memory_info().rss
        print(
            f"sleep(2) took {took:.2f} s, and the core went from {awake / 1e6:.0f} to "
            f"{asleep / 1e6:.0f} MB: {(awake - asleep) / held:.0%} of its {held / 1e6:.0f} MB of "
            "weights and KV."
        )
        llm.wake_up()
        took = seconds(lambda: llm.update_weights(tensors))
        print(f"The first update after it took {took:.2f} s. Same bits: {answer() == before}.")

        updates: dict[str, Callable[[], object]] = {
            "a checkpoint's folder": lambda: llm.update_weights(checkpoint.folder),
            "tensors": lambda: llm.update_weights(tensors),
            "one tensor a call": lambda: [llm.update_weights([each]) for each in tensors.items()],
        }
        for name, update in updates.items():
            times = [seconds(update) for _ in range(args.repeats)]
            print(f"From {name}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


if __name__ == "__main__":
    main()
