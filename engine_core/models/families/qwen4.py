"""Qwen4: Qwen3.5 with several residual streams, indexed attention and n-gram embeddings."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, count, islice
from typing import Annotated

import msgspec

from engine_core.backends.interface import NgramHashing
from engine_core.models.families.llama import roots
from engine_core.models.families.qwen import HYBRID_NAMES, HYBRID_SIZES, Hybrid, with_rope_axes
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.indexed_attention import IndexedAttentionSpec
from engine_core.models.layers.interface import PartSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.ngrams import NgramSpec
from engine_core.models.layers.streams import StreamsSpec
from engine_core.models.settings import Config, Count, Size, Taps, check_multiple, text_half
from engine_core.models.spec import ModelSpec, StreamMtpSpec, WeightNames
from engine_core.proto.errors import ConfigError

_HASHES = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"
_NAMES = (
    replace(
        HYBRID_NAMES,
        final_norm="model.hyper_connection_mixer",
        renames=roots("embed_tokens", "hyper_connection_mixer"),
    )
    .ignoring(rf"\.ple_embedding\.({'|'.join(_HASHES)})$")
    .having(
        mixer_norm="attn_hyper_connection",
        mlp_norm="mlp_hyper_connection",
        stream_norm="hc_norm",
        stream_down="input_mix_weight_down",
        stream_up="input_mix_weight_up",
        stream_weights="block_inject_weight",
        index="self_attn.indexer.index_qk_proj",
        index_query_norm="self_attn.indexer.q_layernorm",
        index_key_norm="self_attn.indexer.k_layernorm",
        ngram_table="ple.ple_embedding.ngram_embedding.shard_{}",
        ngram_key="ple.key_proj",
        ngram_value="ple.value_proj",
        ngram_query_norm="ple.norm_query",
        ngram_key_norm="ple.norm_key",
        ngram_convolution_norm="ple.norm_conv",
        ngram_convolution="ple.conv1d",
    )
)
_SIZES = HYBRID_SIZES | {"num_hidden_layers": 40, "partial_rotary_factor": 1.0}
_EXPERTS = {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_INDEXED = "indexed_attention", "qwen_sparse_attention"  # and full_attention, on the hub

_LONGEST_CONVOLUTION = 16
_MOST_NGRAM_HEADS = 1024  # over all layers. Each needs a search for a prime.

TokenId = Annotated[int, msgspec.Meta(ge=0)]


class _Qwen4(Hybrid):
    hc_count: Annotated[int, msgspec.Meta(ge=2, le=64)] = 4
    hc_lowrank: Size = 320
    output_gate_type: str | None = None
    indexer_n_heads: Count | None = None
    indexer_kv_heads: Count | None = None
    indexer_head_dim: Count | None = None
    indexer_budget: Size | None = None
    indexer_compress_ratio: Count | None = None

    def indexed(self, plain: AttentionSpec) -> AttentionSpec:
        missing = [name for name in _INDEXER if getattr(self, name) is None]
        if len(missing) == len(_INDEXER):
            return plain
        if missing:
            raise ConfigError(f"it has settings of an indexer, but no {missing[0]}.")
        heads, dim, budget, group = (getattr(self, n) for n in _INDEXER if n != "indexer_kv_heads")
        self.expect("indexer_kv_heads", 1)
        if 16 % group:
            raise ConfigError(f"indexer_compress_ratio is {group}; it must be 1, 2, 4, 8 or 16.")
        check_multiple(self, "indexer_budget", "indexer_compress_ratio")
        if plain.rope and plain.rope.width > dim:
            raise ConfigError(
                f"indexer_head_dim is {dim}, less than the {plain.rope.width} values that rope "
                "turns."
            )
        return IndexedAttentionSpec(
            **vars(plain), index_heads=heads, index_dim=dim, group=group, chosen=budget // group
        )

    def streamed(self, mlp: PartSpec) -> ModelSpec:
        if (gate := self.output_gate_type or self.hidden_act) not in ("sigmoid", "silu"):
            raise ConfigError(f"output_gate_type is {gate!r}; it must be 'sigmoid' or 'silu'.")
        if self.layer_types:
            self.layer_types = ["full_attention" if t in _INDEXED else t for t in self.layer_types]
        streams = StreamsSpec(self.hc_count, self.hc_lowrank)
        delta = replace(self.delta(), gate="sigmoid" if gate == "sigmoid" else "silu")
        recurring = LayerSpec(delta, mlp, streams=streams)
        attending = replace(recurring, mixer=self.indexed(self.gated_attention()))
        layers = (recurring if each else attending for each in self.linear_layers())
        mtp = _mtp(attending) if self.mtp_num_hidden_layers else None
        return with_rope_axes(self.spec(_NAMES, layers, norm_offset=1.0, mtp=mtp), self.raw)


def _mtp(layer: LayerSpec) -> StreamMtpSpec:
    return StreamMtpSpec(
        layer=layer,
        layer_prefix="mtp.layers.0.",
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        embedding_projection="mtp.fc_embedding",
        projection="mtp.fc_hidden",
        final_norm="mtp.hyper_connection_mixer",
        stored=r"^mtp\.",
        ignored=(r"^mtp\.layers\.[1-9]",),
    )


class _WithNgrams(_Qwen4):
    ple_layer_ids: list[int] | None = None  # counted from 1
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Taps = 4
    ngram_size: Taps = 3
    heads_per_ngram: Count = 8
    ngram_vocab_size_base: Size = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    split_ngram_parts: Count = 512
    seed: int = 1234
    eos_token_id: TokenId | list[TokenId] | None = None

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def ngram_width(self) -> int:
        return self.ple_embed_dim or self.hidden_size

    def with_ngrams(self, spec: ModelSpec) -> ModelSpec:
        if not (numbers := sorted(set(self.ple_layer_ids or ()))):
            return spec
        self._check_ngrams(numbers)
        layers, names, primes = list(spec.layers), spec.names, _primes(self.ngram_vocab_size_base)
        for place, number in enumerate(numbers):
            ngrams = self._ngrams(place, tuple(islice(primes, self.ngram_heads)))
            layers[number - 1] = replace(layers[number - 1], ngrams=ngrams)
            names = _with_table(names, number - 1, ngrams)
        return replace(spec, layers=tuple(layers), names=names)

    def _check_ngrams(self, numbers: list[int]) -> None:
        linear, heads = self.linear_layers(), self.ngram_heads
        if wrong := [n for n in numbers if not (1 <= n <= len(linear) and linear[n - 1])]:
            raise ConfigError(
                f"ple_layer_ids holds {wrong[0]}, which is no linear_attention layer. They are "
                "counted from 1."
            )
        if self.ngram_width % heads:
            raise ConfigError(
                f"ple_embed_dim ({self.ngram_width}) is not a multiple of the {heads} heads that "
                "ngram_size and heads_per_ngram give."
            )
        if heads * len(numbers) > _MOST_NGRAM_HEADS:
            raise ConfigError(
                f"heads_per_ngram gives {heads * len(numbers)} heads over all layers, and at most "
                f"{_MOST_NGRAM_HEADS} are supported."
            )
        if (span := (self.ple_conv_kernel_size - 1) * self.ngram_size + 1) > _LONGEST_CONVOLUTION:
            raise ConfigError(
                f"ple_conv_kernel_size and ngram_size give a convolution over {span} tokens, and "
                f"at most {_LONGEST_CONVOLUTION} are supported."
            )
        if self.vocab_size > 2**24:
            raise ConfigError(f"vocab_size is {self.vocab_size}; n-grams allow at most {2**24}.")

    def _ngrams(self, place: int, sizes: tuple[int, ...]) -> NgramSpec:
        """For the layer at that place among those that have n-grams."""
        ids = self.eos_token_id
        separator = next(iter(ids), None) if isinstance(ids, list) else ids
        if separator is None or separator >= self.vocab_size:
            raise ConfigError(f"eos_token_id is {ids}, and n-grams need one within the vocabulary.")
        rows = sum(sizes) + -sum(sizes) % self.make_ngram_vocab_size_divisible_by
        if rows > 2**30:
            raise ConfigError(
                f"ngram_vocab_size_base gives a table of {rows} rows, and at most {2**30} are "
                "supported."
            )
        each, seed = math.ceil(rows / self.split_ngram_parts), self.seed + 10007 * place
        odd_numbers = (2**63 - 1) // self.vocab_size // 2  # by which no id overflows
        draws = islice(_splitmix64(seed), 1, 1 + self.ngram_size)
        multipliers = tuple(2 * (draw % odd_numbers) + 1 for draw in draws)
        return NgramSpec(
            hashing=NgramHashing(multipliers, sizes, separator),
            shards=tuple(min(each, rows - first) for first in range(0, rows, each)),
            head_dim=self.ngram_width // len(sizes),
            streams=self.hc_count,
            taps=self.ple_conv_kernel_size,
            dilation=self.ngram_size,
        )


def _with_table(names: WeightNames, layer: int, ngrams: NgramSpec) -> WeightNames:
    """The hub holds a table in shards, and transformers holds it whole."""
    module = f"{names.layer.format(layer)}ple.ple_embedding"
    multipliers, sizes, _ = ngrams.hashing
    values = multipliers, sizes, tuple(accumulate(sizes[:-1], initial=0))
    constants = {f"{module}.{name}": own for name, own in zip(_HASHES, values, strict=True)}
    shard = f"{names.layer.format(layer)}{names.modules['ngram_table']}.weight"
    shards = {shard.format(index): rows for index, rows in enumerate(ngrams.shards)}
    return replace(
        names,
        constants={**names.constants, **constants},
        shards={**names.shards, f"{module}.ngram_embedding.weight": shards},
    )


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _splitmix64(seed: int) -> Iterator[int]:
    """The numbers of Vigna's generator."""
    for state in count(seed + 0x9E3779B97F4A7C15, 0x9E3779B97F4A7C15):
        bits = state % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            bits = (bits ^ bits >> shift) * factor % 2**64
        yield bits


def qwen4_text(raw: Config) -> ModelSpec:
    config = _Qwen4.read(
        raw, **_SIZES | _INDEXER | {"indexer_n_heads": 16}, intermediate_size=12288
    )
    return config.streamed(config.mlp())


def qwen4_exp_text(raw: Config) -> ModelSpec:
    config = _WithNgrams.read(raw, **_SIZES | _EXPERTS)
    experts = config.shared_experts(normalize=config.norm_topk_prob)
    return config.with_ngrams(config.streamed(experts))


def qwen4_moe_text(raw: Config) -> ModelSpec:
    return qwen4_exp_text(_INDEXER | raw)


def qwen4(raw: Config) -> ModelSpec:
    return qwen4_text(text_half(raw, tied=False))


def qwen4_exp(raw: Config) -> ModelSpec:
    return qwen4_exp_text(text_half(raw, tied=False))


def qwen4_moe(raw: Config) -> ModelSpec:
    return qwen4_moe_text(text_half(raw, tied=False))


FAMILIES = qwen4, qwen4_text, qwen4_exp, qwen4_exp_text, qwen4_moe, qwen4_moe_text
