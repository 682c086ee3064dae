"""The checkpoints of the golden cases that `tiny_models` cannot write without torch."""

import json
import math

import gguf
import numpy as np
from safetensors.numpy import save_file

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.gguf.tensors import QUANTIZED_TYPES
from engine_core.proto.config import make_config
from tests.golden.fixed_random import FixedRandom
from tests.tiny_models import TINY_BERT


def write_encoder(folder, family, architecture, **settings):
    """Its tensors are those that the engine asks for."""
    folder.mkdir()
    identity = {"model_type": family, "architectures": [architecture], "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(TINY_BERT | identity | settings))
    config = make_config(model=str(folder), load_format="dummy")
    model = open_model(Checkpoint.from_config(config), config).load(CpuBackend(1, "float32"))
    tensors = {}
    for name, slot in model.weights.slots.items():
        is_gain = len(slot.shape) == 1 and name.endswith("weight")
        tensors[name] = FixedRandom(name).normal(is_gain, 0.2, slot.shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_gguf(folder, *types):
    """A Llama of one layer, whose matrices take those types in turn."""
    folder.mkdir()
    file, random = gguf.GGUFWriter(folder / "tiny.gguf", "llama"), FixedRandom(types)
    file.add_block_count(1)
    file.add_context_length(512)
    file.add_embedding_length(256)
    file.add_feed_forward_length(256)
    file.add_head_count(4)
    file.add_head_count_kv(1)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    file.add_rope_scaling_factor(3.0)
    file.add_rope_scaling_orig_ctx_len(64)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        file.add_tensor(f"{name}.weight", random.uniform(0.7, 1.3, 256).astype(np.float32))
    layer = {"attn_q": 256, "attn_k": 64, "attn_v": 64, "attn_output": 256}
    layer |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), 256)
    outputs = {"token_embd": 512, "output": 512} | {f"blk.0.{n}": each for n, each in layer.items()}
    for index, (name, rows) in enumerate(outputs.items()):
        kind = types[index % len(types)]
        blocks = _random_blocks(random, kind, rows)
        file.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return folder / "tiny.gguf"


def _random_blocks(random, kind, rows):
    """Rows of 256 weights, the largest of which are about a quarter."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    stored = random.integers(0, 256, (rows, 256 // weights * size), np.uint8)
    record = QUANTIZED_TYPES[kind].record
    blocks = stored.view(record)
    scales = [name for name in record.names if record[name] == np.float16]
    for name in scales:
        blocks[name] = 1
    _, exponent = math.frexp(abs(QUANTIZED_TYPES[kind].unpack(stored).dequantize()).max())
    for name in scales:
        blocks[name] = random.uniform(-0.5, 0.5, blocks.shape) / 2**exponent
    return stored
