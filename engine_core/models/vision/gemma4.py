"""Gemma 4's tower. A feature is a whole image, scaled to nearly fill a budget of tokens.

transformers pads every image to the budget, and masks the padding. Here there is none.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from engine_core.models.vision.encoder import Encoder, Patches, raster, rotate

_MOST_TOKENS = 1120  # the largest budget that the model knows


class Gemma4Encoder(Encoder):
    attention_scale = 1.0
    default_mean, default_std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)

    def __init__(self, declared: dict[str, Any]) -> None:
        super().__init__()
        modeling = import_module("transformers.models.gemma4.modeling_gemma4")
        self.settings = modeling.Gemma4VisionConfig(**declared["vision_config"])
        self.merge = self.settings.pooling_kernel_size
        self.vision_tower: Any = modeling.Gemma4VisionModel(self.settings)
        text = modeling.Gemma4TextConfig(**declared["text_config"])
        self.embed_vision: Any = modeling.Gemma4MultimodalEmbedder(self.settings, text)

    @property
    def pixel_rule(self) -> str:
        return f"{super().pixel_rule}, for at most {_MOST_TOKENS} tokens"

    def takes(self, height: int, width: int) -> bool:
        longest = self.settings.position_embedding_size * self.settings.patch_size
        fits = max(height, width) <= longest and height * width <= _MOST_TOKENS * self.token_side**2
        return fits and super().takes(height, width)

    def arrange(self, pixels: Tensor) -> Tensor:
        patch = self.settings.patch_size
        grid = pixels.reshape(len(pixels) // patch, patch, -1, patch, 3).transpose(1, 2)
        return grid.reshape(-1, 3 * patch**2)

    @property
    def blocks(self) -> Sequence[Any]:
        return list(self.vision_tower.encoder.layers)

    def patches(self, values: Tensor, rows: int, columns: int) -> Patches:
        positions = raster(rows, columns, values.device).flip(1)
        # One half of a head turns with the column, and the other with the row.
        cosines, sines = (
            each[0].unflatten(1, (1, 2, -1))
            for each in self.vision_tower.encoder.rotary_emb(values, positions[None])
        )
        return {"values": values, "positions": positions, "cos": cosines, "sin": sines}

    def embed(self, patches: Patches) -> Tensor:
        positions = patches["positions"]
        padding = torch.zeros(len(positions), dtype=torch.bool, device=positions.device)
        result: Tensor = self.vision_tower.patch_embedder(patches["values"], positions, padding)
        return result

    def project(self, block: Any, x: Tensor, patches: Patches) -> Sequence[Tensor]:
        attention, normed = block.self_attn, block.input_layernorm(x)

        def heads(linear: Any, norm: Any) -> Any:
            return norm(linear(normed).unflatten(1, (-1, attention.head_dim)))

        def turned(each: Any) -> Tensor:
            return rotate(each.unflatten(2, (2, -1)), patches["cos"], patches["sin"]).flatten(2)

        return [
            turned(heads(attention.q_proj, attention.q_norm)),
            turned(heads(attention.k_proj, attention.k_norm)),
            heads(attention.v_proj, attention.v_norm),
        ]

    def finish(self, block: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = x + block.post_attention_layernorm(block.self_attn.o_proj(attended))
        update = block.mlp(block.pre_feedforward_layernorm(x))
        result: Tensor = x + block.post_feedforward_layernorm(update)
        return result

    def output(self, cells: Tensor, tap: int | None) -> Tensor:
        tower = self.vision_tower
        pooled = cells.float().mean(1) * self.settings.hidden_size**0.5
        if self.settings.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        result: Tensor = self.embed_vision(pooled.to(cells.dtype))
        return result
