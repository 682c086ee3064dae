"""The engines of a race, and how each is started. docs/bench.md says how to set the peers up."""

import argparse
import contextlib
import math
import os
import shlex
import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Protocol

from engine_core.proto.errors import ConfigError
from engine_core.tools.bench.http_target import HttpTarget
from engine_core.tools.bench.target import BenchError, Target
from engine_core.tools.bench.workloads import Workload
from scripts.harness import COMMAND
from scripts.peers.comparison import OURS, WEIGHTS, Weights
from scripts.peers.distance import Sample, Sampler
from scripts.peers.openvino_target import OpenVinoTarget
from scripts.peers.roofline import Shape
from scripts.peers.servers import HOST, list_models, serving

LLAMA_FLAGS = "-np 16 -c 40960 -fa on"
"""A slot for each stream of `batch`, each long enough for `deep`, and flash attention."""

LLAMA_FLAGS_FOR_TURNS = "-np 1 -c 16384 -fa on"
"""One long slot. An answer's text may make more tokens than the model wrote."""

KV_GIB = 4
"""For the peers that take their KV cache's size in bytes."""

SEE_DOCS = "docs/bench.md says how to set the peers up, and make their files."


class Running(Target, Sampler, Protocol):
    """An engine that has loaded the model."""


class Engine(Protocol):
    name: str

    def format_for(self, weights: Weights) -> str | None:
        """Its own format that stands against these weights of ours, if it has one."""

    def model_in(self, format: str) -> str:
        """The name or the path that it loads. A missing file is a ConfigError."""

    def start(
        self, format: str, workload: Workload, shape: Shape
    ) -> AbstractAsyncContextManager[Running]: ...


class Server(HttpTarget):
    sampling: ClassVar[dict[str, Any]] = {"ignore_eos": True, "return_token_ids": True}

    async def sample(self, prompt: list[int], output_len: int, seed: int) -> Sample:
        body = {"prompt": prompt, "max_tokens": output_len, "seed": seed, "logprobs": 1}
        body |= {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, **self.sampling}
        async with self._exchange("POST", "/completions", body) as response:
            answer = await response.json()
        [choice] = answer["choices"]
        if (tokens := choice["logprobs"].get("content")) is None:
            return Sample(choice["token_ids"], choice["logprobs"]["token_logprobs"])
        if len(tokens) != answer["usage"]["completion_tokens"]:
            raise BenchError("The server left out a token that ends inside a character.")
        return Sample([each["id"] for each in tokens], [self.logprob_of(each) for each in tokens])

    def logprob_of(self, token: dict[str, Any]) -> float:
        """Of a token as llama.cpp lists it."""
        return float(token["logprob"])


class IkServer(Server):
    sampling: ClassVar = {}  # its logprobs would show the ban of `ignore_eos`

    def logprob_of(self, token: dict[str, Any]) -> float:
        """At commit 8337e4c, its softmax counts all but the likeliest token twice."""
        likeliest = math.exp(token["top_logprobs"][0]["logprob"])
        return super().logprob_of(token) + math.log(2 / (1 + likeliest))


@contextlib.asynccontextmanager
async def served(
    command: list[str], shape: Shape, kind: type[Server] = Server
) -> AsyncIterator[Running]:
    with serving(command) as port:
        # MODEL and GGUF are named apart, so it is easy to change only one of them.
        width = list_models(port)[0].get("meta", {}).get("n_embd", shape.hidden_size)
        if width != shape.hidden_size:
            raise ConfigError(
                f"The GGUF file is of another model: its hidden size is {width}, and the "
                f"model's is {shape.hidden_size}."
            )
        async with kind(f"http://{HOST}:{port}", vocab_size=shape.vocab_size) as target:
            yield target


def path_of(pattern: str, format: str, option: str) -> str:
    """The file or folder that a pattern such as `360M-{}.gguf` names for a format."""
    if "{}" not in pattern:
        raise ConfigError(f"Give {option}, with {{}} in place of a type like {format}. {SEE_DOCS}")
    if not os.path.exists(path := os.path.expanduser(pattern.replace("{}", format))):
        raise ConfigError(f"There is no {path}, which {option} names. {SEE_DOCS}")
    return path


def gguf_path(args: argparse.Namespace, gguf_type: str) -> str:
    return path_of(args.gguf, gguf_type, "GGUF (--gguf)")


class EngineCore:
    name = OURS

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args

    def format_for(self, weights: Weights) -> str:
        return weights.name

    def model_in(self, format: str) -> str:
        args, weights = self._args, WEIGHTS[format]
        return gguf_path(args, weights.gguf_type) if weights.same_file else str(args.model)

    def start(
        self, format: str, workload: Workload, shape: Shape
    ) -> AbstractAsyncContextManager[Running]:
        command = [COMMAND, "serve", "--model", self.model_in(format)]
        command += ["--threads", str(self._args.threads), "--num-speculative-tokens", "0"]
        for name, value in WEIGHTS[format].options.items():
            command += [f"--{name}", value]
        return served(command, shape)


class LlamaServer:
    """llama.cpp, or a fork that takes the same files and flags."""

    def __init__(
        self, args: argparse.Namespace, name: str, command: list[str], kind: type[Server]
    ) -> None:
        if not shutil.which(command[0]):
            raise ConfigError(
                f"There is no program {command[0]!r}. Give llama-server's path as "
                f"LLAMA_SERVER to make, or as --llama-server. {SEE_DOCS}"
            )
        self.name, self._args, self._command, self._kind = name, args, command, kind

    def format_for(self, weights: Weights) -> str:
        return weights.gguf_type

    def model_in(self, format: str) -> str:
        return gguf_path(self._args, format)

    def start(
        self, format: str, workload: Workload, shape: Shape
    ) -> AbstractAsyncContextManager[Running]:
        args, usual = self._args, LLAMA_FLAGS_FOR_TURNS if workload.takes_turns else LLAMA_FLAGS
        flags = shlex.split(usual if args.llama_flags is None else args.llama_flags)
        flags += ["-t", str(args.threads), "-m", self.model_in(format)]
        return served([*self._command, *flags], shape, self._kind)


class OpenVino:
    name = "OpenVINO"

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args

    def format_for(self, weights: Weights) -> str | None:
        return weights.openvino_type

    def model_in(self, format: str) -> str:
        return path_of(self._args.openvino, format, "--openvino")

    def start(
        self, format: str, workload: Workload, shape: Shape
    ) -> AbstractAsyncContextManager[Running]:
        return OpenVinoTarget(self.model_in(format), shape.vocab_size, self._args.threads, KV_GIB)


class Vllm:
    name = "vLLM"

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args

    def format_for(self, weights: Weights) -> str | None:
        return self._args.vllm_dtype if weights.gguf_type == "F16" else None

    def model_in(self, format: str) -> str:
        return str(self._args.model)

    def start(
        self, format: str, workload: Workload, shape: Shape
    ) -> AbstractAsyncContextManager[Running]:
        """Left alone, it idles a CPU, reports usage, and listens where others can reach it."""
        args = self._args
        cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[: args.threads]))
        command = ["env", f"VLLM_CPU_OMP_THREADS_BIND={cpus}", f"VLLM_CPU_KVCACHE_SPACE={KV_GIB}"]
        command += ["VLLM_NO_USAGE_STATS=1", f"VLLM_HOST_IP={HOST}", "GLOO_SOCKET_IFNAME=lo"]
        command += [f"LD_PRELOAD={args.vllm_preload}", args.vllm]
        command += ["-m", "vllm.entrypoints.openai.api_server"]  # vllm-cpu's own command fails
        command += ["--model", self.model_in(format), "--dtype", format]
        return served([*command, "--max-model-len", str(max(4096, workload.context_len))], shape)


def chosen_engines(args: argparse.Namespace) -> list[Engine]:
    engines: list[Engine] = [EngineCore(args)]
    if args.llama_server:
        engines.append(LlamaServer(args, "llama.cpp", [args.llama_server, "--offline"], Server))
    if args.ik_llama_server:
        # It is faster with its weights repacked, and would leave a log in the working directory.
        command = [args.ik_llama_server, "--run-time-repack", "--log-disable"]
        engines.append(LlamaServer(args, "ik_llama.cpp", command, IkServer))
    if args.openvino:
        engines.append(OpenVino(args))
    if args.vllm:
        engines.append(Vllm(args))
    return engines
