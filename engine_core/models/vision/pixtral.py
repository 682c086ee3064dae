"""Mistral 3's tower, Pixtral. A feature is a whole image, with a break after each line."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from torch import Tensor

from engine_core.models.vision.encoder import Encoder, Patches, raster, rotate


class PixtralEncoder(Encoder):
    breaks_lines = True
    size_option = "size's longest_edge"
    default_mean = (0.48145466, 0.4578275, 0.40821073)
    default_std = (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, declared: dict[str, Any]) -> None:
        super().__init__()
        modeling = import_module("transformers.models.mistral3.modeling_mistral3")
        pixtral = import_module("transformers.models.pixtral.modeling_pixtral")
        config = modeling.Mistral3Config(**declared)
        if config.vision_feature_layer != -1:
            raise ValueError(f"vision_feature_layer must be -1, not {config.vision_feature_layer}")
        self.settings, self.merge = config.vision_config, config.spatial_merge_size
        self.vision_tower: Any = pixtral.PixtralVisionModel(self.settings)
        self.multi_modal_projector: Any = modeling.Mistral3MultiModalProjector(config)

    def size_value(self, tokens: int) -> int:
        return math.isqrt(tokens) * self.token_side

    def arrange(self, pixels: Tensor) -> Tensor:
        """[patches, 3, patch_size, patch_size]."""
        patch = self.settings.patch_size
        grid = pixels.reshape(len(pixels) // patch, patch, -1, patch, 3)
        return grid.permute(0, 2, 4, 1, 3).flatten(0, 1)

    @property
    def blocks(self) -> Sequence[Any]:
        return list(self.vision_tower.transformer.layers)

    def patches(self, values: Tensor, rows: int, columns: int) -> Patches:
        cosines, sines = self.vision_tower.rotary_emb(values, raster(rows, columns, values.device))
        return {"values": values, "cos": cosines[:, None], "sin": sines[:, None]}

    def embed(self, patches: Patches) -> Tensor:
        tower = self.vision_tower
        result: Tensor = tower.ln_pre(tower.patch_conv(patches["values"]).flatten(1))
        return result

    def project(self, block: Any, x: Tensor, patches: Patches) -> Sequence[Tensor]:
        attention, normed = block.attention, block.attention_norm(x)
        *turning, values = (
            linear(normed).unflatten(1, (attention.num_heads, -1))
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        return [*(rotate(each, patches["cos"], patches["sin"]) for each in turning), values]

    def finish(self, block: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = x + block.attention.o_proj(attended)
        result: Tensor = x + block.feed_forward(block.ffn_norm(x))
        return result

    def output(self, cells: Tensor, tap: int | None) -> Tensor:
        projector = self.multi_modal_projector
        joined = projector.norm(cells).transpose(1, 2).flatten(1)
        merged = projector.patch_merger.merging_layer(joined)
        result: Tensor = projector.linear_2(projector.act(projector.linear_1(merged)))
        return result
