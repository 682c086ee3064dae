"""The cuda backend on this machine's first GPU, with random weights of real models' shapes.

    python -m scripts.bench.gpu [--toy] [--seconds N] [PART ...]

It needs no network. It prints a line of JSON for each figure as that is measured, with its target
if it has one. Each part runs in a process of its own, so one that fails costs no other its figures.
docs/gpu-kernels.md says what each figure means.
"""

import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from engine_core import LLM, EngineError
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.config import make_config
from scripts.bench import gpu_models
from scripts.bench.gpu_models import LLAMA_8B, Config
from scripts.harness import greedy, new_parser, positive
from scripts.rounds import seconds

Load = list[tuple[list[int], int]]  # each request's prompt, and how many tokens it asks for


class Figure(NamedTuple):
    name: str
    value: Any
    at_least: float | None = None
    at_most: float | None = None


@dataclass
class Setup:
    toy: bool
    device: str = "cuda"
    requests: int = 256
    shortest: int = 100
    longest: int = 1024
    peer_seconds: float = 75
    measured: dict[str, dict[str, Any]] = field(default_factory=dict)  # by part and figure

    def sized(self, config: Config) -> Config:
        return gpu_models.as_toy(config) if self.toy else config

    def load(self, count: int, prompt: int | None = None, output: int | None = None) -> Load:
        """Lengths that are not given are drawn evenly from shortest to longest."""

        def length(given: int | None) -> int:
            return given or random.randint(self.shortest, self.longest)

        tokens = range(self.sized(LLAMA_8B)["vocab_size"])
        return [(random.choices(tokens, k=length(prompt)), length(output)) for _ in range(count)]

    def mixed_load(self) -> Load:
        """The same in every part."""
        random.seed(1)
        return self.load(self.requests)


class Engine:
    """A launched core, and the rates that it reaches."""

    def __init__(self, setup: Setup, folder: Path, llm: LLM, ready_seconds: float) -> None:
        self._setup, self._folder, self._llm = setup, folder, llm
        self.ready = Figure("ready_s", ready_seconds)

    @property
    def active_weights(self) -> int:
        config = make_config(model=str(self._folder), load_format="dummy")
        checkpoint = Checkpoint.open(config.model, None, with_weights=False)
        return open_model(checkpoint, config).num_weights

    def one_stream(self, after: int = 1, **params: Any) -> float:
        """The rate once it has made so many tokens."""
        prompt, steps = self._setup.shortest, self._setup.longest // 4
        whole, start = (self._median(1, prompt, n, **params) for n in (after + steps, after))
        return steps / (whole - start)

    def prefill(self) -> float:
        length = 2 * self._setup.longest
        return 16 * length / self._median(16, length, 1)

    def mixed(self) -> float:
        load = self._setup.mixed_load()
        return sum(n for _, n in load) / self._seconds(load)

    def _median(self, count: int, prompt: int, output: int, **params: Any) -> float:
        loads = (self._setup.load(count, prompt, output) for _ in range(3))
        return statistics.median(self._seconds(load, **params) for load in loads)

    def _seconds(self, load: Load, **changes: Any) -> float:
        params, started = [greedy(n).clone(**changes) for _, n in load], time.perf_counter()
        outputs = self._llm.generate([prompt for prompt, _ in load], params, use_tqdm=False)
        elapsed = time.perf_counter() - started
        assert [len(each.outputs[0].token_ids) for each in outputs] == [n for _, n in load]
        return elapsed


@contextmanager
def launched(
    setup: Setup, config: Config, *, four_bits: bool = False, **options: Any
) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as name:
        write = gpu_models.write_four_bit_llama if four_bits else gpu_models.write_description
        write(setup.sized(config), folder := Path(name))
        options |= {"load_format": "auto" if four_bits else "dummy", "weight_cache_bytes": 0}
        options.setdefault("num_speculative_tokens", 0)
        started = time.perf_counter()
        with LLM(folder, device=setup.device, **options) as llm:
            yield Engine(setup, folder, llm, time.perf_counter() - started)


def limits(setup: Setup) -> Iterator[Figure]:
    import torch

    if not (setup.toy or torch.cuda.is_available()):
        raise EngineError(f"torch {torch.__version__} sees no GPU. --toy runs without one.")

    def best_seconds(work: Callable[[], object]) -> float:
        def twenty_times() -> None:
            for _ in range(20):
                work()
            torch.get_device_module(setup.device).synchronize()

        return min(seconds(twenty_times) for _ in range(5)) / 20

    side = 2 * setup.sized(LLAMA_8B)["hidden_size"]
    dtype = torch.float32 if setup.toy else torch.bfloat16
    square = torch.randn(side, side, device=setup.device, dtype=dtype)
    large = torch.randn(16 * side * side, device=setup.device)
    yield Figure("gpu", None if setup.toy else torch.cuda.get_device_name())
    yield Figure("uuid", None if setup.toy else str(torch.cuda.get_device_properties(0).uuid))
    yield Figure("read_gb_s", large.nbytes / best_seconds(large.sum) / 1e9)
    yield Figure("matmul_tflops", 2 * side**3 / best_seconds(lambda: square @ square.T) / 1e12)


def one_stream(setup: Setup, engine: Engine, target: float) -> Iterator[Figure]:
    """Of a model in 16 bits."""
    yield engine.ready
    yield Figure("one_stream_tok_s", rate := engine.one_stream())
    limit = setup.measured["limits"]["read_gb_s"] * 1e9 / (2 * engine.active_weights)
    yield Figure("share_of_bandwidth", rate / limit, at_least=target)


def llama(setup: Setup) -> Iterator[Figure]:
    config = setup.sized(LLAMA_8B)
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    with launched(setup, LLAMA_8B) as engine:
        yield from one_stream(setup, engine, 0.85)
        yield Figure("prefill_tok_s", rate := engine.prefill())
        of_layer = (engine.active_weights - config["vocab_size"] * hidden) / layers
        # A prompt skips most of the last layer.
        flops = (layers - 1) * 2 * (of_layer + hidden * 2 * setup.longest)
        peak = setup.measured["limits"]["matmul_tflops"] * 1e12
        yield Figure("share_of_matmul_peak", rate * flops / peak, at_least=0.65)
        with busy_percentages(setup.measured["limits"]["uuid"]) as busy:
            rate = engine.mixed()
        yield Figure("mixed_tok_s", rate)
        yield Figure("busy_percent", statistics.mean(busy) if busy else None, at_least=95)


def four_bits(setup: Setup) -> Iterator[Figure]:
    with launched(setup, LLAMA_8B, four_bits=True) as engine:
        yield engine.ready
        for name, target in ("one_stream", 2), ("prefill", None), ("mixed", None):
            yield Figure(f"{name}_tok_s", rate := getattr(engine, name)())
            if of_bfloat16 := setup.measured.get("llama", {}).get(f"{name}_tok_s"):
                yield Figure(f"{name}_over_bfloat16", rate / of_bfloat16, at_least=target)


def hybrid(setup: Setup) -> Iterator[Figure]:
    with launched(setup, gpu_models.QWEN3_5_9B) as engine:
        yield from one_stream(setup, engine, 0.7)


def experts(setup: Setup) -> Iterator[Figure]:
    with launched(setup, gpu_models.QWEN3_30B_A3B) as engine:
        yield from one_stream(setup, engine, 0.5)


def speculation(setup: Setup) -> Iterator[Figure]:
    """Random weights write no real text, so this measures the best case and the worst."""
    guesses, plain = 11, setup.measured.get("llama", {}).get("one_stream_tok_s")
    with launched(setup, LLAMA_8B, num_speculative_tokens=guesses, async_scheduling=True) as engine:
        right = engine.one_stream(after=setup.longest // 4, allowed_token_ids=[1])
        yield Figure("right_guesses_tok_s", right)
        yield Figure("no_guess_tok_s", none := engine.one_stream(temperature=100))
    if plain:
        yield Figure("right_guesses_speedup", right / plain)
        yield Figure("guessing_step_extra_ms", 1000 * ((1 + guesses) / right - 1 / plain))
        yield Figure("no_guess_speedup", none / plain)


def invariance(setup: Setup) -> Iterator[Figure]:
    with launched(setup, LLAMA_8B, batch_invariant=False) as engine:
        yield engine.ready
        for name in "one_stream", "prefill", "mixed":
            yield Figure(f"{name}_tok_s_without", rate := getattr(engine, name)())
            if invariant := setup.measured.get("llama", {}).get(f"{name}_tok_s"):
                yield Figure(f"{name}_cost", 1 - invariant / rate, at_most=0.1)


def transformers(setup: Setup) -> Iterator[Figure]:
    """If it runs out of time, its rate is an upper bound: as if it had just finished."""
    import torch
    import transformers as module
    from transformers.utils.import_utils import is_flash_attn_2_available, is_flash_attn_3_available

    library: Any = module
    config, mixed = library.AutoConfig.for_model(**setup.sized(LLAMA_8B)), setup.mixed_load()
    with torch.device(setup.device):
        model = library.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
    # By default transformers would fetch flash attention from the hub.
    has_flash = is_flash_attn_2_available() or is_flash_attn_3_available()
    batching = library.ContinuousBatchingConfig(
        auto_switch_to_flash=has_flash, num_blocks=64 if setup.toy else None
    )
    generation = library.GenerationConfig(
        do_sample=False, eos_token_id=-1, max_new_tokens=setup.longest
    )
    with model.continuous_batching_context_manager(
        generation, continuous_batching_config=batching
    ) as manager:
        yield Figure("attention", model.config._attn_implementation)
        started = time.perf_counter()
        waiting = {manager.add_request(prompt, max_new_tokens=n): n for prompt, n in mixed}
        while waiting and time.perf_counter() - started < setup.peer_seconds:
            if (result := manager.get_result(timeout=1)) and result.is_finished():
                assert len(result.generated_tokens) == waiting.pop(result.request_id), result.error
            assert manager.is_running(), "transformers' loop has stopped"
        rate = sum(n for _, n in mixed) / (time.perf_counter() - started)
        yield Figure("finished", not waiting)
        yield Figure("mixed_tok_s", rate)
        if ours := setup.measured.get("llama", {}).get("mixed_tok_s"):
            yield Figure("our_speedup", ours / rate, at_least=3)
        if waiting:
            manager.stop(hard_stop=True)


PARTS = {
    part.__name__: part
    for part in (llama, four_bits, transformers, hybrid, experts, speculation, invariance)
}


@contextmanager
def busy_percentages(uuid: str | None) -> Iterator[list[int]]:
    """The driver's readings of how much of the time a kernel was running, five a second."""
    readings: list[int] = []
    if uuid is None:
        yield readings
        return
    command = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=utilization.gpu", "--loop-ms=200"]
    command.append("--format=csv,noheader,nounits")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield readings
        finally:
            watcher.terminate()
        readings += [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]
    del readings[:5]  # a reading looks back by up to a second


def report(part: str, figure: Figure) -> None:
    name, value, least, most = figure
    line = {"part": part, name: round(value, 3) if isinstance(value, float) else value}
    if least is not None:
        line |= {"target": f">= {least}", "met": None if value is None else value >= least}
    if most is not None:
        line |= {"target": f"<= {most}", "met": value <= most}
    print(json.dumps(line), flush=True)


def send_figures(part: Callable[[Setup], Iterator[Figure]], setup: Setup, pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that its core is closed
    random.seed(0)
    try:
        for figure in part(setup):
            pipe.send(figure)
    except EngineError as error:
        sys.exit(str(error))


def run_part(part: Callable[[Setup], Iterator[Figure]], setup: Setup, deadline: float) -> bool:
    """Whether it ran to its end."""
    context, name = multiprocessing.get_context("spawn"), part.__name__
    if time.monotonic() >= deadline:
        report(name, Figure("stopped", "no time was left"))
        return False
    figures, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_figures, args=(part, setup, sender))
    process.start()
    sender.close()
    try:
        while figures.poll(max(deadline - time.monotonic(), 0)):
            report(name, figure := figures.recv())
            setup.measured.setdefault(name, {})[figure.name] = figure.value
        cause = "time ran out"
        process.terminate()
    except EOFError:
        cause = "it failed"
    process.join(15)
    if process.exitcode != 0:
        process.kill()
        report(name, Figure("stopped", cause))
    return process.exitcode == 0


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"{', '.join(PARTS)} (default: all)")
    add("--toy", action="store_true", help="try this script on the CPU")
    add("--seconds", type=positive, default=570, help="for the whole run (default: %(default)s)")
    add("--peer-seconds", type=positive, default=75, help="for transformers (default: %(default)s)")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    setup = Setup(True, "cpu", requests=6, shortest=4, longest=64) if args.toy else Setup(False)
    setup.peer_seconds, deadline = args.peer_seconds, time.monotonic() + args.seconds
    if not run_part(limits, setup, deadline):
        sys.exit(1)
    ended = [run_part(PARTS[name], setup, deadline) for name in args.parts or PARTS]
    sys.exit(not all(ended))


if __name__ == "__main__":
    main()
