"""How long an update of the weights takes, and how much memory sleep returns.

    python -m scripts.bench.control [--model NAME] [--repeats 3] [--kv-tokens 1024]

An update is timed from the call to its return, on an idle core, with the checkpoint in the page
cache. The memory returned is compared with the checkpoint's size plus the KV cache of one prompt.
"""

import statistics
from collections.abc import Callable

import psutil
from safetensors.torch import load_file

from engine_core import LLM, SamplingParams
from engine_core.models.checkpoint import Checkpoint
from scripts.harness import SMOLLM2_360M, kv_bytes_per_token, new_parser, positive
from scripts.rounds import alternate, seconds


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_360M)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--kv-tokens", type=positive, default=1024)
    args = parser.parse_args()

    checkpoint = Checkpoint.open(args.model, None, with_weights=True)
    files = [checkpoint.folder / name for name in checkpoint.weight_files()]
    tensors = {name: each.clone() for file in files for name, each in load_file(file).items()}
    held = sum(each.nbytes for each in tensors.values())
    held += args.kv_tokens * kv_bytes_per_token(checkpoint)

    with LLM(args.model, device="cpu") as llm:
        core = psutil.Process(llm.get_cores()[0].pid)

        def answer(length: int = 16) -> object:
            params = SamplingParams(max_tokens=8, seed=0, logprobs=1)
            prompt = [100 + index % 1000 for index in range(length)]
            return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0].outputs

        before = answer()
        answer(args.kv_tokens)
        awake = core.memory_info().rss
        took, asleep = seconds(llm.sleep, 2), core.memory_info().rss
        print(
            f"sleep(2) took {took:.2f} s, and the core went from {awake / 1e6:.0f} to "
            f"{asleep / 1e6:.0f} MB: {(awake - asleep) / held:.0%} of its {held / 1e6:.0f} MB of "
            "weights and KV."
        )
        llm.wake_up()
        took = seconds(llm.update_weights, tensors)
        print(f"The first update after it took {took:.2f} s. Same bits: {answer() == before}.")

        updates: dict[str, Callable[[], object]] = {
            "a checkpoint's folder": lambda: llm.update_weights(checkpoint.folder),
            "tensors": lambda: llm.update_weights(tensors),
            "one tensor a call": lambda: [llm.update_weights([each]) for each in tensors.items()],
        }
        results = alternate(updates, args.repeats, lambda name, _: seconds(updates[name]))
        for name, times in results.items():
            print(f"From {name}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


if __name__ == "__main__":
    main()
