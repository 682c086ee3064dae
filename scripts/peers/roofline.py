"""The speed that no engine can pass on a workload, from a model's shape and a machine's limits.

A step reads once each weight that a token uses, and each stream's keys, values and states. Its
arithmetic is that of the linear layers, attention and the recurrences. Whichever takes longer
bounds the work; all else counts as free.
"""

from typing import NamedTuple

import msgspec

from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.latent_attention import LatentAttentionSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import ExpertsSpec, SideBySideSpec
from engine_core.models.layers.recurrent import GatedDeltaSpec, Mamba2Spec, ShortConvolutionSpec
from engine_core.models.spec import ModelSpec
from engine_core.tools.bench.workloads import Figures, Workload

KV_BYTES = 2  # float16
STATE_BYTES = 4  # float32


class Layer(msgspec.Struct, frozen=True, kw_only=True):
    weights: int  # that a token is multiplied by: of experts, only the chosen ones
    caching_weights: int  # those of them that make what later tokens need
    attention_products: int = 0  # for a query and one earlier token
    kv_values: int = 0  # that are read of one earlier token
    window: int | None = None
    state_values: int = 0

    def seen(self, start: int, end: int) -> int:
        """How many tokens the positions from `start` to `end` attend to, in all."""
        return sum(min(position + 1, self.window or end) for position in range(start, end))

    def products(self, start: int, end: int) -> int:
        """A state's value is at least updated and read out."""
        each = self.weights + 2 * self.state_values
        return (end - start) * each + self.attention_products * self.seen(start, end)


class Shape(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, spec: ModelSpec) -> "Shape":
        layers = tuple(_layer(layer, spec.hidden_size) for layer in spec.layers)
        return cls(vocab_size=spec.vocab_size, hidden_size=spec.hidden_size, layers=layers)

    @property
    def layer_weights(self) -> int:
        return sum(layer.weights for layer in self.layers)

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size


def _layer(spec: LayerSpec, hidden: int) -> Layer:
    weights = sum(part.num_weights(hidden, every_expert=False) for part in spec.parts)
    experts = spec.mlp.experts if isinstance(spec.mlp, SideBySideSpec) else spec.mlp
    if isinstance(experts, ExpertsSpec):
        weights += hidden * experts.shape.count  # the router
    match mixer := spec.mixer:
        case AttentionSpec():
            return Layer(
                weights=weights,
                caching_weights=hidden * mixer.kv_width * (2 - mixer.keys_as_values),
                attention_products=2 * mixer.query_width,
                kv_values=2 * mixer.kv_heads * mixer.head_dim,
                window=mixer.attention.window,
            )
        case LatentAttentionSpec():  # a prompt is cheapest with the latents expanded
            return Layer(
                weights=weights,
                caching_weights=hidden * mixer.cached_width,
                attention_products=mixer.query_width + mixer.heads * mixer.value_dim,
                kv_values=mixer.cached_width,
            )
        case GatedDeltaSpec():
            channels, matrices = mixer.channels, mixer.value_width * mixer.key_dim
        case Mamba2Spec():
            channels, matrices = mixer.channels, mixer.inner * mixer.state_size
        case ShortConvolutionSpec():
            channels, matrices = hidden, 0
        case _:
            return Layer(weights=weights, caching_weights=0)
    state = (mixer.taps - 1) * channels + matrices
    return Layer(weights=weights, caching_weights=hidden * channels, state_values=state)


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    instruction_set: str
    threads: int
    read_gb_per_s: float
    fma_gflop_per_s: float


class Bits(NamedTuple):
    """The bits of one weight, counting its share of the quantization scales."""

    layers: float
    head: float


def speed_limits(workload: Workload, shape: Shape, bits: Bits, machine: Machine) -> Figures:
    """The limit of each figure that is a rate. Requests must be alike, unless they are turns."""
    if workload.streams is None:
        return {}
    count, shared, streams = len(workload.requests), workload.shared_len, workload.streams
    weight_bytes = (shape.layer_weights * bits.layers + shape.head_weights * bits.head) / 8
    state_bytes = STATE_BYTES * sum(layer.state_values for layer in shape.layers)
    last = max(index for index, layer in enumerate(shape.layers) if layer.caching_weights)

    def flops(start: int, end: int, sampled: int) -> float:
        """The operations for positions `start` to `end`, whose last `sampled` need logits."""
        products = sum(layer.products(start, end) for layer in shape.layers[:last])
        # Any other position stops at the last layer that caches anything, and gives it only that.
        products += (end - start - sampled) * shape.layers[last].caching_weights
        products += sum(layer.products(end - sampled, end) for layer in shape.layers[last:])
        return 2 * (products + sampled * shape.head_weights)

    def seconds(operations: float, bytes_read: float) -> float:
        return max(operations / machine.fma_gflop_per_s, bytes_read / machine.read_gb_per_s) / 1e9

    def decoding(prompt_len: int, steps: int) -> tuple[float, float]:
        """The operations and the bytes for one stream."""
        # Streams in one step can share a read of the weights, and of a common prefix.
        bytes_read = steps * (weight_bytes / streams + state_bytes)
        for layer in shape.layers:
            seen = layer.seen(prompt_len, prompt_len + steps)
            common = min(steps * shared, seen)
            bytes_read += (seen - common + common / streams) * layer.kv_values * KV_BYTES
        return flops(prompt_len, prompt_len + steps, steps), bytes_read

    if workload.takes_turns:
        total, cached = 0.0, 0
        for prompt_len, output_len, _ in workload.requests:
            total += seconds(flops(cached, prompt_len, 1), weight_bytes)
            total += seconds(*decoding(prompt_len, output_len - 1))
            cached = prompt_len + output_len - 1
        return {"tok_s": sum(each.output_len for each in workload.requests) / total}

    prompt_len, output_len, _ = workload.requests[0]
    steps = output_len - 1  # the first token comes with the prompt
    reading = flops(shared, prompt_len, 1)
    writing, writing_bytes = decoding(prompt_len, steps)
    if streams > 1:
        operations = flops(0, shared, 0) + count * (reading + writing)
        return {"tok_s": count * output_len / seconds(operations, count * writing_bytes)}
    reading_speed = prompt_len / seconds(reading, weight_bytes)
    if not steps:
        return {"tok_s": reading_speed}
    return {"tok_s": steps / seconds(writing, writing_bytes), "prefill_tok_s": reading_speed}
