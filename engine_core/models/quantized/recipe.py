"""Reads what a checkpoint's config says of its quantization, and refuses what cannot be run.

A recipe lists the schemes that occur, and not which module has which: a module's own tensors show
that, as they show which modules were left in 16 bits. The config's lists of names could not be
trusted to, since they follow whichever version of transformers made the checkpoint.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import msgspec
from msgspec import Meta, Struct

from engine_core.proto.errors import ConfigError

Config = dict[str, Any]
_Size = Annotated[int, Meta(gt=0, lt=2**31)]
_GroupSize = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 is a whole row


class Block(NamedTuple):
    """The weights that share a scale. 0 stands for all the outputs, or all the inputs."""

    outputs: int
    inputs: int


class Scheme(NamedTuple):
    type: Literal["int", "float"]
    bits: int
    block: Block
    symmetric: bool = True


@dataclass(frozen=True)
class Recipe:
    method: str  # as vLLM names it
    schemes: frozenset[Scheme]
    packing: Literal["awq", "gptq", "rows"] = "rows"
    # GPTQ's first format stores each zero point less one. GPTQModel subtracts from a whole word at
    # once, so that a zero point of 0 borrows from its neighbour.
    lessened_zeros: Literal["each", "by word"] | None = None


def read_recipe(settings: Config) -> Recipe:
    """From a `quantization_config`, or the like from one of `SETTINGS_FILES`."""
    method = str(settings.get("quant_method") or _unnamed_method(settings)).lower()
    if method not in _READERS:
        _refuse(f"the weights are quantized by {method[:40]!r}")
    for key, what in _EXTRAS.items():
        if settings.get(key):
            _refuse(f"{key} is set, so the weights need {what}")
    return _READERS[method](settings)


def declared_settings(config: Config) -> Config:
    """Those in a config.json. Empty if it has none."""
    for part in (config, config.get("text_config")):
        for key, implied in _KEYS.items():
            if isinstance(part, dict) and (settings := part.get(key)):
                if not isinstance(settings, dict):
                    raise ConfigError(f"{key} must be an object, not {settings!r:.40}.")
                return {"quant_method": implied} | settings if implied else settings
    return {}


def file_settings(content: Config) -> Config:
    """Those in one of `SETTINGS_FILES`, in config.json's terms. Empty if it has none."""
    match content:
        case {"quantization": {"quant_algo": _} as settings}:
            return {"quant_method": "modelopt", **settings}
        case {"w_bit": bits, "q_group_size": size}:
            return {"quant_method": "awq", "bits": bits, "group_size": size} | content
        case {"bits": _}:
            return {"quant_method": "gptq"} | content
    return {}


def merged(found: Sequence[Config]) -> Config:
    """The last has the last word. One that names another method is left from an earlier model."""
    method = found[-1].get("quant_method")
    agreeing = (each for each in found if not method or each.get("quant_method") == method)
    return {key: value for each in agreeing for key, value in each.items()}


SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
"""Where AutoGPTQ, AutoAWQ and ModelOpt put their settings. Older uploads have them only there."""

# The keys of config.json that hold settings, with the method that each implies.
_KEYS = {"quantization": "mlx", "quantization_config": "", "compression_config": "sparseml"}

_ROTATION = "their inputs rotated as the model runs"
_EXTRAS = {
    **dict.fromkeys(("rotation", "rotation_config", "transform_config"), _ROTATION),
    **dict.fromkeys(("hadamard_config", "spinquant_config"), _ROTATION),
    "adapter": "an adapter that corrects their errors",
    "moe_sparsity_config": "pruned experts handled specially",
}


def _refuse(cause: str) -> NoReturn:
    raise ConfigError(
        f"{cause}, which is not supported. Use a copy of the model in AWQ, GPTQ, "
        "compressed-tensors, FP8, NVFP4, MXFP4 or GGUF, or one in 16 bits."
    )


def _require(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        choices = ", ".join(repr(each) for each in allowed if each is not None)
        _refuse(f"{name} is {value!r:.40} rather than {'one of ' * (',' in choices)}{choices}")


def _unnamed_method(settings: Config) -> str:
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if "desc_act" in settings:
        return "gptq"
    if "quant_algo" in settings:
        return "modelopt"
    if "config_groups" in settings:
        return "compressed-tensors"
    return "mlx" if "group_size" in settings else "an unnamed method"


class _Integers(Struct):
    """A whole model's settings, or those that differ for some modules."""

    bits: int | None = None
    group_size: _GroupSize | None = None
    sym: bool | None = None
    data_type: str = "int"


class _Grouped(_Integers):
    dynamic: dict[str, _Integers | None] | None = None  # GPTQModel's, by pattern
    extra_config: dict[str, _Integers] | None = None  # AutoRound's, by module
    pack_dtype: str = "int32"

    def schemes(self, widths: tuple[int, ...]) -> frozenset[Scheme]:
        _require("pack_dtype", self.pack_dtype.removeprefix("torch."), ("int32",))
        overrides = {**(self.dynamic or {}), **(self.extra_config or {})}
        schemes = set()
        for own in (self, *filter(None, overrides.values())):
            if (bits := own.bits or self.bits or 4) >= 16 and own is not self:
                continue
            _require("bits", bits, widths)
            _require("data_type", own.data_type, ("int", "int_sym", "int_asym"))
            run = max(own.group_size or self.group_size or 128, 0)
            symmetric = (self.sym if own.sym is None else own.sym) is not False
            schemes.add(Scheme("int", bits, Block(1, run), symmetric))
        return frozenset(schemes)


_GPTQ_BITS, _AWQ_BITS = (2, 3, 4, 8), (4,)


def _gptq(settings: Config) -> Recipe:
    layout = "gptq"
    for key in ("checkpoint_format", "format"):
        _require(key, layout := str(settings.get(key) or layout).lower(), ("gptq", "gptq_v2"))
    if settings.get("is_marlin_format"):
        _refuse("is_marlin_format is set, so the weights are laid out for Marlin's kernels")
    schemes = msgspec.convert(settings, _Grouped).schemes(_GPTQ_BITS)
    if layout == "gptq_v2":
        return Recipe("gptq", schemes, "gptq")
    by_word = "gptqmodel" in str(settings.get("meta")).lower()
    return Recipe("gptq", schemes, "gptq", "by word" if by_word else "each")


def _awq(settings: Config) -> Recipe:
    for key in ("version", "format", "checkpoint_format"):
        _require(key, str(settings.get(key) or "gemm").lower(), ("gemm",))
    if settings.get("backend") == "llm-awq":
        _refuse("backend is 'llm-awq', so the weights are laid out for its kernels")
    return Recipe("awq", msgspec.convert(settings, _Grouped).schemes(_AWQ_BITS), "awq")


def _auto_round(settings: Config) -> Recipe:
    """It borrows the others' layouts."""
    as_gptq = ("auto_round:auto_gptq", "auto_round:gptq")
    as_gptq_v2 = ("auto_round", "auto_round:gptqmodel")
    as_awq = ("auto_round:auto_awq", "auto_round:awq")
    layout = settings.get("packing_format") or settings.get("backend") or as_gptq[0]
    _require("packing_format", layout, (*as_gptq, *as_gptq_v2, *as_awq))
    grouped = msgspec.convert(settings, _Grouped)
    if layout in as_awq:
        return Recipe("auto-round", grouped.schemes(_AWQ_BITS), "awq")
    lessened: Literal["each"] | None = "each" if layout in as_gptq else None
    return Recipe("auto-round", grouped.schemes(_GPTQ_BITS), "gptq", lessened)


class _Weights(Struct):
    """With the defaults of the compressed-tensors library."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[_Size, _Size] | None = None

    def scheme(self) -> Scheme:
        _require("the weights' type", self.type, ("int", "float"))
        strategies = (None, "tensor", "channel", "group", "tensor_group", "block")
        _require("the weights' strategy", self.strategy, strategies)
        block = Block(*self.block_structure or (1, max(self.group_size or 0, 0)))
        if self.type == "int":
            _require("num_bits", self.num_bits, tuple(range(2, 9)))
            return Scheme("int", self.num_bits, block, self.symmetric)
        _require("num_bits of float weights", self.num_bits, (4, 8))
        _require("symmetric, for float weights,", self.symmetric, (True,))
        if self.num_bits == 4:
            _require("group_size of 4-bit float weights", self.group_size, (16, 32))
        return Scheme("float", self.num_bits, block)


class _Group(Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: str = "dense"


class _Compressed(Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    sparsity_config: _Sparsity | None = None


_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive")),
    *(f"{kind}-quantized" for kind in ("nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
    None,
)


def _compressed_tensors(settings: Config) -> Recipe:
    config, schemes = msgspec.convert(settings, _Compressed), set()
    if config.sparsity_config:
        _require("sparsity_config's format", config.sparsity_config.format, ("dense",))
    for group in (config.config_groups or {}).values():
        if group.weights:
            _require("format", group.format or config.format, _COMPRESSED_FORMATS)
            schemes.add(group.weights.scheme())
    return Recipe("compressed-tensors", frozenset(schemes))


class _Fp8(Struct):
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str = "e4m3"
    expert_dtype: str | None = None


def _fp8(settings: Config) -> Recipe:
    config = msgspec.convert(settings, _Fp8)
    _require("fmt", config.fmt, ("e4m3",))
    _require("expert_dtype", config.expert_dtype, ("fp8", None))
    if "weight_scale_semantics" in settings:  # its tensors have the usual names
        _refuse("weight_scale_semantics is set, so this is GPTQModel's FP8, whose scales divide")
    block = Block(*config.weight_block_size or (0, 0))
    return Recipe("fp8", frozenset([Scheme("float", 8, block)]))


def _mxfp4(_: Config) -> Recipe:
    return Recipe("mxfp4", frozenset([Scheme("float", 4, Block(1, 32))]))


class _ModelOptLayer(Struct):
    quant_algo: str | None = None  # none if only the KV cache is quantized
    group_size: _Size | None = None


class _ModelOpt(_ModelOptLayer):
    quantized_layers: dict[str, _ModelOptLayer] | None = None

    def schemes(self) -> Iterator[Scheme]:
        mixed = self.quant_algo == "MIXED_PRECISION"
        for layer in (self.quantized_layers or {}).values() if mixed else [self]:
            _require("quant_algo", layer.quant_algo, (*_MODELOPT_SCHEMES, None))
            if layer.quant_algo:
                yield (scheme := _MODELOPT_SCHEMES[layer.quant_algo])
                if scheme.bits == 4:
                    _require("group_size", layer.group_size, (16, None))


_MODELOPT_SCHEMES = {
    "FP8": Scheme("float", 8, Block(0, 0)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("float", 8, Block(1, 0)),
    "NVFP4": Scheme("float", 4, Block(1, 16)),
    "W4A16_NVFP4": Scheme("float", 4, Block(1, 16)),
}


def _modelopt(settings: Config) -> Recipe:
    config = msgspec.convert(settings | file_settings(settings), _ModelOpt)
    return Recipe("modelopt", frozenset(config.schemes()))


_READERS: dict[str, Callable[[Config], Recipe]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "intel/auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "sparseml": _compressed_tensors,  # its earlier name
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}
