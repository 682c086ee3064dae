"""One layer of the decoder: its weights, and its part of a forward pass."""

from dataclasses import dataclass
from typing import Generic

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Attention, HeadNorm, KvCache, Rotation, Tensor
from engine_core.models.spec import ModelSpec
from engine_core.models.weights import Linear, Weights


@dataclass(frozen=True)
class Activations(Generic[Tensor]):
    """The tensors of one pass, which its layers share."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    inner: Tensor
    router_logits: Tensor
    update: Tensor  # what is about to be normed and added to `hidden`


class Layer(Generic[Tensor]):
    def __init__(self, spec: ModelSpec, index: int, weights: Weights[Tensor]) -> None:
        self._backend, self._epsilon = weights.backend, spec.norm_epsilon
        self._attention = Attention(
            spec.attention_scale, spec.windows[index], spec.attention_softcap
        )
        hidden, inner = spec.hidden_size, spec.intermediate_size

        def name(module: str) -> str:
            return spec.names.layer.format(index) + spec.names.modules[module]

        def gain(module: str, size: int = hidden) -> Tensor:
            return weights.vector(f"{name(module)}.weight", size, spec.norm_offset)

        self._attention_norm = gain("attention_norm")
        widths = {"query": spec.query_width, "key": spec.kv_width, "value": spec.kv_width}
        qkv = [(name(module), width) for module, width in widths.items()]
        self._qkv = weights.linear(qkv, hidden, bias=spec.qkv_bias)
        self._head_norm = None
        if spec.head_norms:
            gains = gain("query_norm", spec.head_dim), gain("key_norm", spec.head_dim)
            self._head_norm = HeadNorm(*gains, spec.norm_epsilon)
        output = [(name("output"), hidden)]
        self._output = weights.linear(output, spec.query_width, bias=spec.output_bias)
        self._attention_output_norm = gain("attention_output_norm") if spec.output_norms else None

        self._mlp_norm = gain("mlp_norm")
        self._experts = None
        if experts := spec.experts[index]:
            self._router = weights.exact(name("router"), experts.count, hidden)
            modules = name("expert_gate"), name("expert_up"), name("expert_down")
            self._experts = weights.experts(experts, *modules)
        else:
            halves = [(name("gate"), inner), (name("up"), inner)]
            self._gate_and_up = weights.linear(
                halves, hidden, bias=spec.mlp_bias, gated=True, activation=spec.activation
            )
            self._down = weights.linear([(name("down"), hidden)], inner, bias=spec.mlp_bias)
            self._mlp_output_norm = gain("mlp_output_norm") if spec.output_norms else None

    def store(
        self,
        batch: Batch,
        adapted: Batch | None,
        cache: KvCache[Tensor],
        rotation: Rotation[Tensor],
        x: Activations[Tensor],
    ) -> None:
        """The start of `run`, which is all that later tokens need of it."""
        self._backend.rms_norm(x.hidden, self._attention_norm, self._epsilon, out=x.normed)
        self._qkv(x.normed, x.qkv, adapted)
        cache.rope_and_store(batch, x.qkv, rotation, self._head_norm)

    def run(
        self,
        batch: Batch,
        adapted: Batch | None,
        cache: KvCache[Tensor],
        rotation: Rotation[Tensor],
        x: Activations[Tensor],
    ) -> None:
        backend, epsilon = self._backend, self._epsilon

        def add(linear: Linear[Tensor], inputs: Tensor, gain: Tensor | None) -> None:
            if gain is None:
                linear(inputs, x.hidden, adapted, accumulate=True)
            else:
                linear(inputs, x.update, adapted)
                backend.rms_norm(x.update, gain, epsilon, out=x.hidden, accumulate=True)

        self.store(batch, adapted, cache, rotation, x)
        cache.attend(batch, x.qkv, self._attention, out=x.attended)
        add(self._output, x.attended, self._attention_output_norm)

        backend.rms_norm(x.hidden, self._mlp_norm, epsilon, out=x.normed)
        if self._experts is None:
            self._gate_and_up(x.normed, x.inner, adapted)
            add(self._down, x.inner, self._mlp_output_norm)
        else:
            self._router(x.normed, x.router_logits)
            self._experts.mix(x.normed, x.router_logits, out=x.hidden)
