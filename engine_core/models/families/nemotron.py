"""Nemotron-H and Nemotron 3. Each layer is one part: Mamba-2, attention, an MLP or experts."""

import math
from dataclasses import replace
from typing import Literal

from engine_core.backends.interface import Activation
from engine_core.models.checkpoint import NotNativeError
from engine_core.models.families.deepseek import GroupedRouting
from engine_core.models.families.llama import LLAMA_NAMES, roots
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import DenseSpec, ExpertsSpec
from engine_core.models.layers.recurrent import Mamba2Spec
from engine_core.models.settings import (
    Config,
    Count,
    Epsilon,
    Size,
    Taps,
    check_multiple,
    read_activation,
)
from engine_core.models.spec import ModelSpec
from engine_core.proto.errors import ConfigError

_MODULES = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "output": "o_proj",
    "state_input": "in_proj",
    "convolution": "conv1d",
    "log_rate": "A_log",
    "step_bias": "dt_bias",
    "skip": "D",
    "state_norm": "norm",
    "state_output": "out_proj",
    "up": "up_proj",
    "down": "down_proj",
    "router": "gate",
    "choice_bias": "gate.e_score_correction_bias",
    "shared_up": "shared_experts.up_proj",
    "shared_down": "shared_experts.down_proj",
    "latent_down": "fc1_latent_proj",
    "latent_up": "fc2_latent_proj",
}
_NAMES = replace(
    LLAMA_NAMES,
    embedding="model.embeddings",
    final_norm="model.norm_f",
    modules={role: f"mixer.{module}" for role, module in _MODULES.items()}
    | {"mixer_norm": "norm", "mlp_norm": "norm"},
    renames=roots("embeddings", "norm_f"),
    ignored=(r"^mtp\.",),
    precise=(r"\.gate\.weight$",),
).with_experts("mixer.experts", "up_proj", "down_proj")

_DEFAULTS = {
    "vocab_size": 2**17,
    "intermediate_size": 21504,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 7688,
    "norm_topk_prob": True,
}
_EARLIER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "layer_types": "layers_block_type",
}
# A layer's letter in hybrid_override_pattern, by each of its names in layers_block_type.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}

_Infinity = dict[Literal["__float__"], Literal["Infinity"]]  # as transformers 5 writes it


class _NemotronH(GroupedRouting):
    layers_block_type: list[str] | None = None
    hybrid_override_pattern: str = "ME*-"
    layer_norm_epsilon: Epsilon = 1e-5
    mlp_hidden_act: str = "relu2"
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None

    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    mamba_hidden_act: str = "silu"
    ssm_state_size: Count = 128
    n_groups: Count = 8
    conv_kernel: Taps = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: tuple[float, float | _Infinity] = (0.0, math.inf)

    @property
    def activation(self) -> Activation:
        return read_activation(self.mlp_hidden_act)

    def layer(self, kind: str) -> LayerSpec:
        match _LETTERS.get(kind, kind):
            case "M":
                return LayerSpec(self._mamba(), None)
            case "*":
                return LayerSpec(self.attention(rope=None), None)
            case "-":
                return LayerSpec(None, self._mlp(self.intermediate_size))
            case "E":
                return LayerSpec(None, self._experts())
        raise NotNativeError(f"a layer is of type {kind!r}, which is not supported.")

    def _mamba(self) -> Mamba2Spec:
        check_multiple(self, "mamba_num_heads", "n_groups")
        least, most = self.time_step_limit
        if not least <= (most := math.inf if isinstance(most, dict) else most):
            raise ConfigError(f"time_step_limit is {[least, most]}, and must ascend.")
        return Mamba2Spec(
            heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            taps=self.conv_kernel,
            activation=read_activation(self.mamba_hidden_act),
            bias=self.use_bias,
            convolution_bias=self.use_conv_bias,
            step_limits=(least, most),
        )

    def _mlp(self, inner: int) -> DenseSpec:
        return DenseSpec(inner, self.activation, self.mlp_bias, gated=False)

    def _experts(self) -> ExpertsSpec:
        return ExpertsSpec(
            *self.routed(hidden=self.moe_latent_size or self.hidden_size, gated=False),
            choice_bias=True,
            shared=self._mlp(self.moe_shared_expert_intermediate_size),
            latent=self.moe_latent_size is not None,
            latent_bias=self.mlp_bias,
        )


def nemotron_h(raw: Config) -> ModelSpec:
    renamed = {name: raw[old] for old, name in _EARLIER_NAMES.items() if old in raw}
    config = _NemotronH.read(raw | renamed, **_DEFAULTS)
    kinds = config.layers_block_type or config.hybrid_override_pattern
    if len(kinds) > 4096:
        raise ConfigError(f"it lists {len(kinds)} layers, and the limit is 4096.")
    return config.spec(_NAMES, map(config.layer, kinds), norm_epsilon=config.layer_norm_epsilon)


FAMILIES = (nemotron_h,)
