"""The towers that are SigLIP's, of Idefics3 and Gemma 3. A feature is a square of one size."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from engine_core.backends.interface import HostArray
from engine_core.models.vision.encoder import Encoder, Layouts, Patches


class _Siglip(Encoder):
    @property
    def pixel_rule(self) -> str:
        return f"{self.settings.image_size} pixels each way"

    def takes(self, height: int, width: int) -> bool:
        return bool(height == width == self.settings.image_size)

    def processed_size(self, arrays: Mapping[str, HostArray]) -> tuple[int, int]:
        return self.settings.image_size, self.settings.image_size

    def processed_layouts(self, height: int, width: int) -> Layouts:
        return {"pixel_values": ("float32", (3, height, width))}

    def embed(self, patches: Patches) -> Tensor:
        return patches["embedded"]

    def project(self, block: Any, x: Tensor, patches: Patches) -> Sequence[Tensor]:
        attention, normed = block.self_attn, block.layer_norm1(x)
        linears = attention.q_proj, attention.k_proj, attention.v_proj
        return [linear(normed).unflatten(1, (attention.num_heads, -1)) for linear in linears]

    def finish(self, block: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = x + block.self_attn.out_proj(attended)
        result: Tensor = x + block.mlp(block.layer_norm2(x))
        return result


class SmolVlmEncoder(_Siglip):
    """Idefics3, of which SmolVLM is a size."""

    def __init__(self, declared: dict[str, Any]) -> None:
        super().__init__()
        modeling = import_module("transformers.models.idefics3.modeling_idefics3")
        config = modeling.Idefics3Config(
            vision_config=declared["vision_config"] | {"model_type": "idefics3_vision"},
            text_config={"model_type": "llama"} | declared["text_config"],
            scale_factor=declared.get("scale_factor", 2),
        )
        self.settings, self.merge = config.vision_config, config.scale_factor
        self.vision_model: Any = modeling.Idefics3VisionTransformer(self.settings)
        self.connector: Any = modeling.Idefics3Connector(config)

    @property
    def blocks(self) -> Sequence[Any]:
        return list(self.vision_model.encoder.layers)

    def patches(self, values: Tensor, rows: int, columns: int) -> Patches:
        present = torch.ones((1, rows, columns), dtype=torch.bool, device=values.device)
        return {"embedded": self.vision_model.embeddings(values[None], present)[0]}

    def output(self, cells: Tensor, tap: int | None) -> Tensor:
        joined = self.vision_model.post_layernorm(cells).flatten(1)
        result: Tensor = self.connector.modality_projection(joined)
        return result


class Gemma3Encoder(_Siglip):
    def __init__(self, declared: dict[str, Any]) -> None:
        super().__init__()
        modeling = import_module("transformers.models.gemma3.modeling_gemma3")
        siglip = import_module("transformers.models.siglip.modeling_siglip")
        config = modeling.Gemma3Config(
            vision_config=declared["vision_config"] | {"model_type": "siglip_vision_model"},
            text_config=declared.get("text_config"),
            mm_tokens_per_image=declared.get("mm_tokens_per_image", 256),
        )
        self.settings = config.vision_config
        self.vision_tower: Any = siglip.SiglipVisionModel(self.settings)
        self.multi_modal_projector: Any = modeling.Gemma3MultiModalProjector(config)
        self.merge = self.multi_modal_projector.kernel_size

    @property
    def blocks(self) -> Sequence[Any]:
        return list(self.vision_tower.encoder.layers)

    def patches(self, values: Tensor, rows: int, columns: int) -> Patches:
        return {"embedded": self.vision_tower.embeddings(values[None])[0]}

    def output(self, cells: Tensor, tap: int | None) -> Tensor:
        projector = self.multi_modal_projector
        normed = projector.mm_soft_emb_norm(self.vision_tower.post_layernorm(cells).mean(1))
        result: Tensor = normed @ projector.mm_input_projection_weight
        return result
