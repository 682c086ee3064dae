"""The cuda backend on this machine's first GPU, with Llama-3.1-8B's shape in bfloat16.

    python -m scripts.bench.gpu [--toy] [--peer-seconds N]

It needs no network: the weights are random and the tokenizer is made on the spot. It prints one
line of JSON for each part, as that part ends. docs/gpu.md says what each figure means.
"""

import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models

from engine_core import LLM, EngineError
from scripts.harness import greedy, new_parser
from scripts.rounds import seconds

Figures = dict[str, Any]
Load = list[tuple[list[int], int]]  # each request's prompt, and how many tokens it asks for


@dataclass(frozen=True)
class Setup:
    device: str = "cuda"
    dtype: str = "bfloat16"
    layers: int = 32
    hidden: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128256
    requests: int = 256
    shortest: int = 100
    longest: int = 1024

    @property
    def layer_weights(self) -> int:
        kv_width = self.hidden // self.heads * self.kv_heads
        return self.layers * self.hidden * (2 * self.hidden + 2 * kv_width + 3 * self.inner)

    def load(self, count: int, prompt: int | None = None, output: int | None = None) -> Load:
        """Lengths that are not given are drawn evenly from shortest to longest."""

        def length(given: int | None) -> int:
            return given or random.randint(self.shortest, self.longest)

        tokens = range(self.vocab)
        return [(random.choices(tokens, k=length(prompt)), length(output)) for _ in range(count)]


TOY = Setup("cpu", "float32", 2, 64, 128, 4, 2, vocab=512, requests=6, shortest=4, longest=32)


def write_model(setup: Setup, folder: Path) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": setup.dtype,
        "num_hidden_layers": setup.layers,
        "hidden_size": setup.hidden,
        "intermediate_size": setup.inner,
        "num_attention_heads": setup.heads,
        "num_key_value_heads": setup.kv_heads,
        "vocab_size": setup.vocab,
        "max_position_embeddings": 8 * setup.longest,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{index}": index for index in range(setup.vocab)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))


def machine_limits(setup: Setup) -> Figures:
    def best_seconds(work: Callable[[], object]) -> float:
        def twenty_times() -> None:
            for _ in range(20):
                work()
            torch.get_device_module(setup.device).synchronize()

        return min(seconds(twenty_times) for _ in range(5)) / 20

    side = 2 * setup.hidden
    square = torch.randn(side, side, device=setup.device, dtype=getattr(torch, setup.dtype))
    large = torch.randn(16 * side * side, device=setup.device)
    return {
        "gpu": torch.cuda.get_device_name() if setup.device == "cuda" else None,
        "read_gb_s": large.nbytes / best_seconds(large.sum) / 1e9,
        "matmul_tflops": 2 * side**3 / best_seconds(lambda: square @ square.T) / 1e12,
    }


@contextmanager
def busy_percentages(setup: Setup) -> Iterator[list[int]]:
    """The driver's readings of how much of the time a kernel was running, five a second."""
    readings: list[int] = []
    if setup.device != "cuda":
        yield readings
        return
    uuid = torch.cuda.get_device_properties(0).uuid
    command = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=utilization.gpu", "--loop-ms=200"]
    command.append("--format=csv,noheader,nounits")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield readings
        finally:
            watcher.terminate()
        readings += [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]
    del readings[:5]  # a reading looks back by up to a second


def measure_engine(
    setup: Setup, folder: Path, limits: Figures, mixed: Load, batch_invariant: bool
) -> Figures:
    def start() -> tuple[LLM, float]:
        started = time.perf_counter()
        options: dict[str, Any] = {"device": setup.device, "batch_invariant": batch_invariant}
        llm = LLM(folder, load_format="dummy", num_speculative_tokens=0, **options)
        return llm, time.perf_counter() - started

    def run(load: Load) -> float:
        params = [greedy(n) for _, n in load]
        started = time.perf_counter()
        outputs = llm.generate([prompt for prompt, _ in load], params, use_tqdm=False)
        elapsed = time.perf_counter() - started
        assert [len(each.outputs[0].token_ids) for each in outputs] == [n for _, n in load]
        return elapsed

    def median_seconds(count: int, prompt: int, output: int) -> float:
        return statistics.median(run(setup.load(count, prompt, output)) for _ in range(3))

    llm, first_ready = start()  # fills the kernel cache
    llm.close()
    llm, ready = start()
    with llm:
        steps, long = setup.longest // 4, 2 * setup.longest
        decoding = median_seconds(1, setup.shortest, 1 + steps) - median_seconds(
            1, setup.shortest, 1
        )
        prefill_rate = 16 * long / median_seconds(16, long, 1)
        with busy_percentages(setup) as busy:
            mixed_seconds = run(mixed)
    weights = setup.layer_weights + setup.vocab * setup.hidden
    step_bytes = weights * getattr(torch, setup.dtype).itemsize
    layer_flops = 2 * (setup.layer_weights / setup.layers + setup.hidden * long)
    token_flops = (setup.layers - 1) * layer_flops  # a prompt skips most of the last layer
    return {
        "first_ready_s": first_ready,
        "ready_s": ready,
        "one_stream_tok_s": steps / decoding,
        "share_of_bandwidth": steps / decoding * step_bytes / (limits["read_gb_s"] * 1e9),
        "prefill_tok_s": prefill_rate,
        "share_of_matmul_peak": prefill_rate * token_flops / (limits["matmul_tflops"] * 1e12),
        "mixed_tok_s": sum(n for _, n in mixed) / mixed_seconds,
        "busy_percent": statistics.mean(busy) if busy else None,
    }


def measure_transformers(setup: Setup, folder: Path, mixed: Load, most_seconds: float) -> Figures:
    """If transformers runs out of time, its rate is an upper bound: as if it had just finished."""
    import transformers
    from transformers.utils.import_utils import is_flash_attn_2_available, is_flash_attn_3_available

    library: Any = transformers
    config = library.AutoConfig.from_pretrained(folder)
    with torch.device(setup.device):
        model = library.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
    # By default transformers would fetch flash attention from the hub.
    has_flash = is_flash_attn_2_available() or is_flash_attn_3_available()
    batching = library.ContinuousBatchingConfig(
        auto_switch_to_flash=has_flash, num_blocks=None if setup.device == "cuda" else 64
    )
    generation = library.GenerationConfig(
        do_sample=False, eos_token_id=-1, max_new_tokens=setup.longest
    )
    with model.continuous_batching_context_manager(
        generation, continuous_batching_config=batching
    ) as manager:
        attention, started = model.config._attn_implementation, time.perf_counter()
        waiting = {manager.add_request(prompt, max_new_tokens=n): n for prompt, n in mixed}
        while waiting and time.perf_counter() - started < most_seconds:
            if (result := manager.get_result(timeout=1)) and result.is_finished():
                assert len(result.generated_tokens) == waiting.pop(result.request_id), result.error
            assert manager.is_running(), "transformers' loop has stopped"
        elapsed = time.perf_counter() - started
        if waiting:
            manager.stop(hard_stop=True)
    rate = sum(n for _, n in mixed) / elapsed
    return {"attention": attention, "mixed_tok_s": rate, "finished": not waiting}


def report(part: str, figures: Figures) -> Figures:
    rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps({"part": part} | rounded), flush=True)
    return figures


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--toy", action="store_true", help="try this script on the CPU")
    parser.add_argument("--peer-seconds", type=float, default=180, help="transformers' time limit")
    args = parser.parse_args()
    setup = TOY if args.toy else Setup()
    if not (args.toy or torch.cuda.is_available()):
        parser.exit(1, f"torch {torch.__version__} sees no GPU. --toy runs without one.\n")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    random.seed(0)
    mixed, limits = setup.load(setup.requests), report("limits", machine_limits(setup))
    torch.cuda.empty_cache()

    with tempfile.TemporaryDirectory() as name:
        write_model(setup, folder := Path(name))
        try:
            ours = report("invariant", measure_engine(setup, folder, limits, mixed, True))
            free = report("not invariant", measure_engine(setup, folder, limits, mixed, False))
        except EngineError as error:
            parser.exit(1, f"{error}\n")
        rates = [key for key in ours if key.endswith("_tok_s")]
        costs = {key.removesuffix("_tok_s"): 1 - ours[key] / free[key] for key in rates}
        report("cost of invariance", costs)
        peer = measure_transformers(setup, folder, mixed, args.peer_seconds)
        report("transformers", peer | {"our_speedup": ours["mixed_tok_s"] / peer["mixed_tok_s"]})


if __name__ == "__main__":
    main()
