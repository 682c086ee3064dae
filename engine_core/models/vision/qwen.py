"""The towers of Qwen3-VL, Qwen3.5 and Qwen4. A feature is a whole image, of any size that its
tokens cover exactly, and the patches of one token lie together."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import vision_utils

from engine_core.backends.interface import HostArray
from engine_core.models.vision.encoder import Encoder, Layouts, Patches, rotate


class Qwen3VlEncoder(Encoder):
    multimodal_rope = True
    size_option = "max_pixels"
    default_mean = (0.48145466, 0.4578275, 0.40821073)
    default_std = (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, declared: dict[str, Any]) -> None:
        super().__init__()
        modeling = import_module("transformers.models.qwen3_vl.modeling_qwen3_vl")
        vision = declared["vision_config"] | {"model_type": "qwen3_vl_vision"}
        self.settings = modeling.Qwen3VLVisionConfig(**vision)
        self.merge = self.settings.spatial_merge_size
        self.visual: Any = modeling.Qwen3VLVisionModel(self.settings)
        self.taps = self.settings.deepstack_visual_indexes

    def processed_size(self, arrays: Mapping[str, HostArray]) -> tuple[int, int]:
        match arrays.get("image_grid_thw", np.empty(0)).tolist():
            case [1, int(rows), int(columns)]:
                return rows * self.settings.patch_size, columns * self.settings.patch_size
        return 0, 0

    def processed_layouts(self, height: int, width: int) -> Layouts:
        area = self.settings.patch_size**2
        shape = height * width // area, 3 * self.settings.temporal_patch_size * area
        return {"pixel_values": ("float32", shape), "image_grid_thw": ("int64", (3,))}

    def arrange(self, pixels: Tensor) -> Tensor:
        """A row for each patch. A still image is each frame."""
        merge, patch = self.merge, self.settings.patch_size
        cells = pixels.reshape(len(pixels) // (merge * patch), merge, patch, -1, merge, patch, 3)
        patches = cells.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, patch, patch)
        return patches.expand(-1, -1, self.settings.temporal_patch_size, -1, -1).flatten(1)

    def cells(self, rows: int, columns: int) -> Tensor:
        return torch.arange(rows * columns).view(-1, self.merge**2)

    @property
    def blocks(self) -> Sequence[Any]:
        return list(self.visual.blocks)

    def patches(self, values: Tensor, rows: int, columns: int) -> Patches:
        grid = torch.tensor([[1, rows, columns]], device=values.device)
        corners, shares = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            num_grid_per_side=self.visual.num_grid_per_side,
            mode=self.visual.interpolation_mode,
            align_corners=self.visual.interpolation_align_corners,
            spatial_merge_size=self.merge,
        )
        positions = vision_utils.get_vision_position_ids(grid, self.merge)
        cosines, sines = (each[:, None] for each in self.visual.rotary_emb(values, positions))
        return {
            "values": values,
            "corners": corners,
            "shares": shares,
            "cos": cosines,
            "sin": sines,
        }

    def embed(self, patches: Patches) -> Tensor:
        x = self.visual.patch_embed(patches["values"])
        learned = (self.visual.pos_embed(patches["corners"]) * patches["shares"][..., None]).sum(1)
        result: Tensor = x + learned.to(x.dtype)
        return result

    def project(self, block: Any, x: Tensor, patches: Patches) -> Sequence[Tensor]:
        qkv = block.attn.qkv(block.norm1(x)).unflatten(1, (3, block.attn.num_heads, -1))
        *turning, values = qkv.unbind(1)
        turned = (rotate(each.float(), patches["cos"], patches["sin"]) for each in turning)
        return [*(each.to(x.dtype) for each in turned), values]

    def finish(self, block: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = x + block.attn.proj(attended)
        result: Tensor = x + block.mlp(block.norm2(x))
        return result

    def output(self, cells: Tensor, tap: int | None) -> Tensor:
        merger = self.visual.merger if tap is None else self.visual.deepstack_merger_list[tap]
        result: Tensor = merger(cells.flatten(0, 1))
        return result


class Qwen35Encoder(Qwen3VlEncoder):
    """The same tower, with no taps."""

    def __init__(self, declared: dict[str, Any]) -> None:
        vision = declared["vision_config"] | {"deepstack_visual_indexes": []}
        super().__init__({"vision_config": vision})
