"""Quantizes tiny checkpoints, with the formats' own libraries where those run on any machine.

A writer takes a matrix, and gives the tensors that stand for it and the values that they mean.
"""

import json
import re
from types import SimpleNamespace

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

LINEARS = r"layers\.\d+\..*(proj|\.w\d|_proj_\w+)\.weight$"


def quantize(plain, folder, settings, writers):
    """Writes `plain`'s model to `folder`, with a writer for each pattern of names. `plain` is left
    with the values that the new files mean. Experts are stored one by one, as on the hub."""
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, matrix in _matrices(tensors):
        if write := next((w for pattern, w in writers.items() if re.search(pattern, name)), None):
            own, values = write(matrix.clone())
            stored |= {name.removesuffix("weight") + suffix: x for suffix, x in own.items()}
            matrix.copy_(values)
        else:
            stored[name] = matrix
    save(plain, tensors)
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": settings}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return save(folder, stored)


def save(folder, tensors):
    copies = {name: x.contiguous().clone() for name, x in tensors.items() if x is not None}
    save_file(copies, folder / "new", metadata={"format": "pt"})
    (folder / "new").rename(folder / "model.safetensors")  # the old one may still be mapped
    return folder


def _matrices(tensors):
    """Views, in which a stack of experts is taken apart."""
    for name, tensor in tensors.items():
        stack = re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name)
        if not stack:
            yield name, tensor
            continue
        modules, by_turns = stack[2].split("_"), f"{stack[1]}.down_proj_bias" in tensors
        for expert, whole in enumerate(tensor):
            for turn, module in enumerate(modules):
                if by_turns:
                    part = whole[..., turn :: len(modules)].t()
                else:
                    part = whole.chunk(len(modules))[turn]
                yield f"{stack[1]}.{expert}.{module}_proj.{'bias' if stack[3] else 'weight'}", part


def words(codes, bits):
    """Each row as one stream of bits."""
    stream = (np.asarray(codes)[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))).astype(np.uint8, order="C")
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").view("<i4"))


def _round_in_groups(weights, bits, groups, symmetric):
    """The codes, then [groups, outputs] of zero points and of scales, then the values."""
    scales = torch.stack([weights[:, groups == g].abs().amax(1) for g in groups.unique()])
    scales = (scales / 2 ** (bits - 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:  # any will do, and the extremes are where formats differ
        zeros = torch.randint(2**bits, scales.shape, generator=torch.Generator().manual_seed(0))
    steps, shifts = scales[groups].T.float(), zeros[groups].T
    codes = ((weights / steps).round() + shifts).clamp(0, 2**bits - 1).long()
    return codes, zeros, scales, (codes - shifts) * steps


def gptq(bits=4, size=32, *, symmetric=True, ordered=False, zeros="each less one", g_idx=True):
    def write(weights):
        inputs = weights.shape[1]
        order = torch.from_numpy(np.random.default_rng(len(weights)).permutation(inputs))
        groups = (order if ordered else torch.arange(inputs)) // (size or inputs)
        codes, points, scales, values = _round_in_groups(weights, bits, groups, symmetric)
        packed = words((points - int(zeros == "each less one")) % 2**bits, bits)
        if zeros == "words less ones":
            packed -= words([[1] * (32 // bits)], bits)
        stored = {"qweight": words(codes, bits).T, "qzeros": packed, "scales": scales}
        return stored | ({"g_idx": groups.int()} if g_idx else {}), values

    return write


def awq(size=32):
    def shuffled(codes):
        return words(codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def write(weights):
        groups = torch.arange(weights.shape[1]) // size
        codes, zeros, scales, values = _round_in_groups(weights, 4, groups, symmetric=False)
        return {"qweight": shuffled(codes.T), "qzeros": shuffled(zeros), "scales": scales}, values

    return write


class Compressed:
    """One of compressed-tensors' preset schemes, with changes to its weights' settings."""

    def __init__(self, preset, scale_type=torch.bfloat16, **changes):
        self.scheme, self.scale_type = preset_name_to_scheme(preset, ["Linear"]), scale_type
        self.scheme.weights = self.scheme.weights.model_copy(update=changes)
        self.scheme.format = infer_module_format(torch.nn.Linear, self.scheme)
        self.compressor = BaseCompressor.get_value_from_registry(self.scheme.format.value)

    def __call__(self, weights):
        args, (outputs, inputs), state = self.scheme.weights, weights.shape, {"weight": weights}
        whole = outputs if args.strategy == "tensor" else 1, args.group_size or inputs
        pool = {"kernel_size": args.block_structure or whole, "ceil_mode": True}
        low, high = (s * torch.max_pool2d(s * weights[None], **pool)[0] for s in (-1, 1))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weights.min(), weights.max())
        own = state.get("weight_global_scale")
        scales, state["weight_zero_point"] = calculate_qparams(low, high, args, own)
        state["weight_scale"] = scales.to(self.scale_type)
        stored = self.compressor.compress(state, self.scheme)
        # With float32 scales the library does not round its products.
        scales = stored["weight_scale"]
        wide = {"weight_scale": scales if scales.dtype == torch.uint8 else scales.float()}
        if own is None:
            return stored, self.compressor.decompress(stored | wide, self.scheme)["weight"].float()
        levels = unpack_fp4_from_uint8(stored["weight_packed"], outputs, inputs, torch.float32)
        return stored, dequantize(levels, scales.float(), args=args, global_scale=own)


def compressed_settings(*writers):
    groups = {f"group_{i}": each.scheme.model_dump(mode="json") for i, each in enumerate(writers)}
    formats = {group["format"] for group in groups.values()}
    format = formats.pop() if len(formats) == 1 else "mixed-precision"
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def fp8(block=(16, 32), scale_type=torch.float32, **options):
    """transformers' own, but with short blocks at the edges, as DeepSeek-V3's matrices have."""
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config("dynamic", block, **options))

    def write(weights):
        outputs, inputs = weights.shape[-2:]
        height, width = block or (outputs, inputs)
        padded = torch.nn.functional.pad(weights, (0, -inputs % width, 0, -outputs % height))
        made = Fp8Quantize(owner).convert({"m.weight": padded})
        codes, scales = made["m.weight"], made["m.weight_scale_inv"]
        scales = scales.view(scale_type) if scales.element_size() == 1 else scales.to(scale_type)
        values = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        stored = {"weight": codes[..., :outputs, :inputs], "weight_scale_inv": scales}
        if not block and weights.ndim == 2:  # as Ministral 3 has it
            stored |= {"weight_scale_inv": scales.reshape(()), "activation_scale": torch.ones(())}
        return stored, values[..., :outputs, :inputs]

    return write


def modelopt_fp8(weights):
    scale = weights.abs().max() / 448
    codes = (weights / scale).to(torch.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}
    return stored, codes.float() * scale


def modelopt_nvfp4(weights):
    """compressed-tensors' codes, with a scale for the tensor that multiplies."""
    theirs, _ = Compressed("NVFP4A16")(weights)
    codes, scales = theirs["weight_packed"], theirs["weight_scale"]
    own = 1 / theirs["weight_global_scale"][0]
    levels = unpack_fp4_from_uint8(codes, *weights.shape, torch.float32)
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": own}
    return stored, levels * (scales.float() * own).repeat_interleave(16, 1)


def quantize_stacks(plain, folder, settings, write):
    """As `quantize`, for formats that keep experts in stacks."""
    quantize(plain, folder, settings, {})
    tensors = load_file(plain / "model.safetensors")
    stored = dict(tensors)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        own, tensors[name] = write(stored.pop(name))
        stored |= {name + suffix.removeprefix("weight"): x for suffix, x in own.items()}
    save(plain, tensors)
    return save(folder, stored)


def mxfp4(stack):
    """Random codes, since transformers needs a GPU to make them. It says what they mean."""
    count, inputs, outputs = stack.shape
    draw = {"generator": torch.Generator().manual_seed(outputs), "dtype": torch.uint8}
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), **draw)
    scales = torch.randint(121, 124, blocks.shape[:-1], **draw)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, values
