"""Tiny random vision checkpoints and images, made on the spot and without torch.

Their tensors and files have the names and forms that the hub has.
"""

import base64
import io
import json
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.tiny_models import TINY_LLAMA, write_tiny_model
from tests.tiny_tokenizers import BOS, EOS, byte_level, write_tokenizer

WIDTH, INNER, LAYERS = 32, 48, 2  # of every tower
HIDDEN = TINY_LLAMA["hidden_size"]

_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
}
_QWEN_MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SMOLVLM_IMAGE = "<image>"
QWEN3_VL_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
GEMMA3_IMAGE = "<start_of_image>"
GEMMA4_IMAGE = "<|image|>"
MISTRAL3_IMAGE = "[IMG]"


def random_image(width=40, height=30, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def file_bytes(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_bytes(image)).decode()


def write_tiny_smolvlm(folder):
    """An image becomes at most 2 by 2 tiles and an overview, of 4 tokens each."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    specials = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    model = _Writer(folder, [*specials, *tiles], "model.text_model.")
    siglip = _add_siglip(model, "model.vision_model")
    model.linear("model.connector.modality_projection.proj", HIDDEN, 4 * WIDTH, bias=False)
    return model.save(
        config={
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "image_token_id": model.token_id("<image>"),
            "scale_factor": 2,
            "text_config": model.text_config,
            "vision_config": siglip,
        },
        preprocessor_config={
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
        processor_config={"processor_class": "Idefics3Processor", "image_seq_len": 4},
        chat_template={"chat_template": _TEMPLATE.replace("IMAGE", SMOLVLM_IMAGE)},
    )


def _add_siglip(model, tower, side=4):
    model.linear(f"{tower}.embeddings.patch_embedding", WIDTH, 3, 8, 8)
    model.linear(f"{tower}.embeddings.position_embedding", side**2, WIDTH, bias=False)
    for layer in (f"{tower}.encoder.layers.{index}" for index in range(LAYERS)):
        for name in ("q", "k", "v", "out"):
            model.linear(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH)
        model.linear(f"{layer}.mlp.fc1", INNER, WIDTH)
        model.linear(f"{layer}.mlp.fc2", WIDTH, INNER)
        model.norm(f"{layer}.layer_norm1", WIDTH)
        model.norm(f"{layer}.layer_norm2", WIDTH)
    model.norm(f"{tower}.post_layernorm", WIDTH)
    return _SIZES | {"image_size": 8 * side, "patch_size": 8}


def write_tiny_gemma3(folder):
    """An image becomes 16 tokens, which is more than a sliding window holds."""
    marks = {"boi": GEMMA3_IMAGE, "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    named = {f"{name}_token": token for name, token in marks.items()}
    model = _Writer(folder, named, "language_model.model.", "gemma3_text", num_hidden_layers=3)
    siglip = _add_siglip(model, "vision_tower.vision_model", 8) | {"vision_use_head": False}
    model.norm("multi_modal_projector.mm_soft_emb_norm", WIDTH, bias=False)
    model.tensor("multi_modal_projector.mm_input_projection_weight", 0, 0.2, WIDTH, HIDDEN)
    return model.save(
        config={
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            **{f"{name}_token_index": model.token_id(token) for name, token in marks.items()},
            "mm_tokens_per_image": 16,
            "text_config": model.text_config,
            "vision_config": siglip | {"model_type": "siglip_vision_model"},
        },
        preprocessor_config={
            "image_processor_type": "Gemma3ImageProcessor",
            "do_convert_rgb": None,
            "do_pan_and_scan": None,
            "pan_and_scan_max_num_crops": None,
            "resample": 2,
            "size": {"height": 64, "width": 64},
        },
        processor_config={"processor_class": "Gemma3Processor", "image_seq_length": 16},
        chat_template={"chat_template": _TEMPLATE.replace("IMAGE", GEMMA3_IMAGE)},
    )


def write_tiny_gemma4(folder, two_way="vision"):
    """An image becomes at most 70 tokens, of 6 by 6 pixels."""
    marks = {"boi": "<|image>", "eoi": "<image|>", "image": GEMMA4_IMAGE, "video": "<|video|>"}
    marks |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    named = {f"{name}_token": token for name, token in marks.items()}
    own = {"use_bidirectional_attention": two_way, "pad_token_id": 3}
    model = _Writer(folder, named, "model.language_model.", "gemma4_text", **own)
    tower = "model.vision_tower"
    model.linear(f"{tower}.patch_embedder.input_proj", WIDTH, 12, bias=False)
    model.tensor(f"{tower}.patch_embedder.position_embedding_table", 0, 0.5, 2, 256, WIDTH)
    shapes = {"self_attn.q": (WIDTH, WIDTH), "self_attn.k": (16, WIDTH), "self_attn.v": (16, WIDTH)}
    shapes |= {"self_attn.o": (WIDTH, WIDTH), "mlp.down": (WIDTH, INNER)}
    shapes |= {"mlp.gate": (INNER, WIDTH), "mlp.up": (INNER, WIDTH)}
    for layer in (f"{tower}.encoder.layers.{index}" for index in range(LAYERS)):
        for name, shape in shapes.items():
            model.linear(f"{layer}.{name}_proj.linear", *shape, bias=False)
            for bound in ("input_min", "input_max", "output_min", "output_max"):
                model.tensor(f"{layer}.{name}_proj.{bound}", 1.5 if "max" in bound else -1.5, 0.1)
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            model.norm(f"{layer}.{name}_layernorm", WIDTH, bias=False)
        for name in ("q", "k"):
            model.norm(f"{layer}.self_attn.{name}_norm", 16, bias=False)
    model.tensor(f"{tower}.std_bias", 0, 1, WIDTH)
    model.tensor(f"{tower}.std_scale", 1, 0.2, WIDTH)
    model.linear("model.embed_vision.embedding_projection", HIDDEN, WIDTH, bias=False)
    vision = _SIZES | {"model_type": "gemma4_vision", "num_key_value_heads": 1, "head_dim": 16}
    vision |= {"patch_size": 2, "position_embedding_size": 256}
    vision |= {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}
    images = {"image_processor_type": "Gemma4ImageProcessor", "do_normalize": False}
    return model.save(
        config={
            "architectures": ["Gemma4ForConditionalGeneration"],
            "model_type": "gemma4",
            **{f"{name}_token_id": model.token_id(token) for name, token in marks.items()},
            "text_config": model.text_config,
            "vision_config": vision | {"standardize": True, "use_clipped_linears": True},
        },
        processor_config={
            "processor_class": "Gemma4Processor",
            "image_processor": images | {"max_soft_tokens": 70, "patch_size": 2, "resample": 3},
        },
        chat_template={"chat_template": _TEMPLATE.replace("IMAGE", GEMMA4_IMAGE)},
    )


def write_tiny_mistral3(folder):
    """An image becomes a token for each 8 by 8 pixels, in at most 6 lines of 6."""
    specials = [MISTRAL3_IMAGE, "[IMG_BREAK]", "[IMG_END]"]
    model = _Writer(folder, specials, "language_model.model.", "ministral3")
    model.linear("vision_tower.patch_conv", WIDTH, 3, 4, 4, bias=False)
    model.norm("vision_tower.ln_pre", WIDTH, bias=False)
    for layer in (f"vision_tower.transformer.layers.{index}" for index in range(LAYERS)):
        for name in "qkvo":
            model.linear(f"{layer}.attention.{name}_proj", WIDTH, WIDTH, bias=False)
        for name in ("gate", "up"):
            model.linear(f"{layer}.feed_forward.{name}_proj", INNER, WIDTH, bias=False)
        model.linear(f"{layer}.feed_forward.down_proj", WIDTH, INNER, bias=False)
        for name in ("attention_norm", "ffn_norm"):
            model.norm(f"{layer}.{name}", WIDTH, bias=False)
    model.norm("multi_modal_projector.norm", WIDTH, bias=False)
    model.linear("multi_modal_projector.patch_merger.merging_layer", WIDTH, 4 * WIDTH, bias=False)
    model.linear("multi_modal_projector.linear_1", HIDDEN, WIDTH, bias=False)
    model.linear("multi_modal_projector.linear_2", HIDDEN, HIDDEN, bias=False)
    vision = {"model_type": "pixtral", "head_dim": 16, "image_size": 48, "patch_size": 4}
    return model.save(
        config={
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "image_token_index": model.token_id(MISTRAL3_IMAGE),
            "tie_word_embeddings": False,
            "text_config": model.text_config,
            "vision_config": _SIZES | vision | {"hidden_act": "silu", "rope_theta": 100.0},
        },
        preprocessor_config={
            "image_processor_type": "PixtralImageProcessorFast",
            "patch_size": 4,
            "size": {"longest_edge": 48},
        },
        processor_config={
            "processor_class": "PixtralProcessor",
            "patch_size": 4,
            "spatial_merge_size": 2,
        },
        chat_template={"chat_template": _TEMPLATE.replace("IMAGE", MISTRAL3_IMAGE)},
    )


def write_tiny_qwen3_vl(folder):
    model = _Writer(folder, _QWEN_MARKS, "model.language_model.", num_hidden_layers=3, head_dim=16)
    for index in range(3):
        for name in ("q_norm", "k_norm"):
            model.norm(f"model.language_model.layers.{index}.self_attn.{name}", 16, bias=False)
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    model.text_config |= {"model_type": "qwen3_vl_text", "rope_scaling": rope, "rope_theta": 100.0}
    return _save_with_qwen_tower(model, "qwen3_vl", "Qwen3VL", deepstack=[0, 1])


def write_tiny_qwen3_5(folder, family="qwen3_5"):
    model = _Writer(folder, _QWEN_MARKS, "model.language_model.", f"{family}_text")
    name = model.text_config["architectures"][0].removesuffix("ForCausalLM")
    return _save_with_qwen_tower(model, family, name, deepstack=[])


def _save_with_qwen_tower(model, family, name, deepstack):
    """An image becomes a token for each 8 by 8 pixels, and at most 36."""
    tower = "model.visual"
    model.linear(f"{tower}.patch_embed.proj", WIDTH, 3, 2, 4, 4)
    model.linear(f"{tower}.pos_embed", 16, WIDTH, bias=False)
    for index in range(LAYERS):
        block = f"{tower}.blocks.{index}"
        model.linear(f"{block}.attn.qkv", 3 * WIDTH, WIDTH)
        model.linear(f"{block}.attn.proj", WIDTH, WIDTH)
        model.linear(f"{block}.mlp.linear_fc1", INNER, WIDTH)
        model.linear(f"{block}.mlp.linear_fc2", WIDTH, INNER)
        model.norm(f"{block}.norm1", WIDTH)
        model.norm(f"{block}.norm2", WIDTH)
    for merger in ("merger", *(f"deepstack_merger_list.{index}" for index in deepstack)):
        model.norm(f"{tower}.{merger}.norm", WIDTH if merger == "merger" else 4 * WIDTH)
        model.linear(f"{tower}.{merger}.linear_fc1", 4 * WIDTH, 4 * WIDTH)
        model.linear(f"{tower}.{merger}.linear_fc2", HIDDEN, 4 * WIDTH)
    return model.save(
        config={
            "architectures": [f"{name}ForConditionalGeneration"],
            "model_type": family,
            "image_token_id": model.token_id("<|image_pad|>"),
            "video_token_id": model.token_id("<|video_pad|>"),
            "vision_start_token_id": model.token_id("<|vision_start|>"),
            "vision_end_token_id": model.token_id("<|vision_end|>"),
            "text_config": model.text_config,
            "vision_config": {
                "model_type": family,
                "hidden_size": WIDTH,
                "intermediate_size": INNER,
                "out_hidden_size": HIDDEN,
                "depth": LAYERS,
                "num_heads": 2,
                "patch_size": 4,
                "spatial_merge_size": 2,
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": deepstack,
            },
        },
        preprocessor_config={
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "size": {"shortest_edge": 4 * 64, "longest_edge": 36 * 64},
            "patch_size": 4,
            "merge_size": 2,
            "temporal_patch_size": 2,
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.3, 0.5, 0.4],
        },
        chat_template={"chat_template": _TEMPLATE.replace("IMAGE", QWEN3_VL_IMAGE)},
    )


# For each model_type: what writes it, and what stands for an image in its prompts.
TINY_VLMS = {
    "smolvlm": (write_tiny_smolvlm, SMOLVLM_IMAGE),
    "qwen3_vl": (write_tiny_qwen3_vl, QWEN3_VL_IMAGE),
    "qwen3_5": (write_tiny_qwen3_5, QWEN3_VL_IMAGE),
    "qwen3_5_moe": (partial(write_tiny_qwen3_5, family="qwen3_5_moe"), QWEN3_VL_IMAGE),
    "qwen4_exp": (partial(write_tiny_qwen3_5, family="qwen4_exp"), QWEN3_VL_IMAGE),
    "gemma3": (write_tiny_gemma3, GEMMA3_IMAGE),
    "gemma4": (write_tiny_gemma4, GEMMA4_IMAGE),
    "mistral3": (write_tiny_mistral3, MISTRAL3_IMAGE),
}


class _Writer:
    """Begins with a tiny text model, under the names that a wrapper gives its text half."""

    def __init__(self, folder, specials, text_prefix, family="llama", **text_config):
        """`specials` is a list, or a dict by the names that a processor asks its tokenizer for."""
        self._folder = Path(folder)
        write_tiny_model(folder, family, bos_token_id=BOS, eos_token_id=EOS, **text_config)
        self.text_config = json.loads((self._folder / "config.json").read_text())
        tokenizer, named = byte_level(), specials if isinstance(specials, dict) else {}
        tokenizer.add_special_tokens(list(named.values() or specials))
        if family == "gemma3_text":  # which has a token for each run of newlines
            tokenizer.add_tokens(["\n" * count for count in range(2, 9)])
        self.token_id = tokenizer.token_to_id
        extra = (
            {"extra_special_tokens": named, "tokenizer_class": "TokenizersBackend"} if named else {}
        )
        write_tokenizer(self._folder, tokenizer, chat_template=None, **extra)
        text = load_file(self._folder / "model.safetensors")
        head = "language_model." * text_prefix.startswith("language_model.") + "lm_head."
        self._weights = {
            name.replace("model.", text_prefix, 1).replace("lm_head.", head): text[name]
            for name in text
        }
        self._random = np.random.default_rng(1)

    def linear(self, name, outputs, *inputs, bias=True):
        deviation = np.prod(inputs) ** -0.5
        self._weights[f"{name}.weight"] = self._random.normal(0, deviation, (outputs, *inputs))
        if bias:
            self._weights[f"{name}.bias"] = self._random.normal(0, 0.1, outputs)

    def tensor(self, name, mean, deviation, *shape):
        self._weights[name] = self._random.normal(mean, deviation, shape)

    def norm(self, name, width, bias=True):
        self._weights[f"{name}.weight"] = self._random.uniform(0.7, 1.3, width)
        if bias:
            self._weights[f"{name}.bias"] = self._random.normal(0, 0.1, width)

    def save(self, **json_files):
        for name, content in json_files.items():
            (self._folder / f"{name}.json").write_text(json.dumps(content, indent=2))
        weights = {
            k: x if x.dtype == np.int64 else x.astype(np.float32) for k, x in self._weights.items()
        }
        save_file(weights, self._folder / "model.safetensors", metadata={"format": "pt"})
        return self._folder
