"""The speed that no engine can pass on a workload, from a model's shape and a machine's limits.

A step reads every weight once, and each stream's keys and values. Its arithmetic is that of the
linear layers and of attention. Whichever takes longer bounds the work; all else counts as free.
"""

from typing import NamedTuple

import msgspec

from engine_core.tools.bench.workloads import Figures, Workload

KV_BYTES = 2  # float16


class Shape(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    query_width: int
    kv_width: int

    @property
    def layer_weights(self) -> int:
        widths = 2 * self.query_width + 2 * self.kv_width + 3 * self.intermediate_size
        return self.num_layers * self.hidden_size * widths

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size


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
    """The limit of each figure that is a rate. The workload's requests must all be alike."""
    if workload.streams is None:
        return {}
    prompt_len, output_len, _ = workload.requests[0]
    count, shared = len(workload.requests), workload.shared_len
    weight_bytes = (shape.layer_weights * bits.layers + shape.head_weights * bits.head) / 8
    kv_bytes = 2 * shape.num_layers * shape.kv_width * KV_BYTES

    def flops(start: int, end: int, sampled: int) -> float:
        """The operations for positions `start` to `end`, of which `sampled` need logits."""
        attention = 2 * shape.num_layers * shape.query_width * (start + end + 1) / 2
        whole = shape.layer_weights + attention
        # Unless a position is sampled, the last layer computes only its keys and values.
        spared = whole / shape.num_layers - 2 * shape.hidden_size * shape.kv_width
        return 2 * ((end - start) * (whole - spared) + sampled * (spared + shape.head_weights))

    def seconds(operations: float, bytes_read: float) -> float:
        return max(operations / machine.fma_gflop_per_s, bytes_read / machine.read_gb_per_s) / 1e9

    steps = output_len - 1  # the first token comes with the prompt
    reading = flops(shared, prompt_len, 1)
    writing = flops(prompt_len, prompt_len + steps, steps)
    # Streams in one step can share a read of the weights, and of a common prefix.
    common_bytes = (weight_bytes + shared * kv_bytes) / workload.streams
    writing_bytes = steps * (common_bytes + (prompt_len - shared + output_len / 2) * kv_bytes)

    if workload.streams > 1:
        operations = flops(0, shared, 0) + count * (reading + writing)
        return {"tok_s": count * output_len / seconds(operations, count * writing_bytes)}
    reading_speed = prompt_len / seconds(reading, weight_bytes)
    if not steps:
        return {"tok_s": reading_speed}
    return {"tok_s": steps / seconds(writing, writing_bytes), "prefill_tok_s": reading_speed}
