"""Transformers' `rope_parameters`, from a GGUF file's rope keys and its tensors of factors."""

import math

from engine_core.models.gguf.keys import Config, Divisor, Keys, Positive
from engine_core.models.rope import yarn_amplitude
from engine_core.proto.errors import ConfigError

FACTORS = "rope_freqs.weight"
LONG_FACTORS, SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"
FACTOR_TENSORS = FACTORS, LONG_FACTORS, SHORT_FACTORS  # they hold settings, and not weights


def read_rope(keys: Keys, head_dim: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", Positive, 10000.0)}
    if (width := keys.get("rope.dimension_count", Divisor, head_dim)) != head_dim:
        share = width / head_dim  # which is multiplied out again, and rounded down
        rope["partial_rotary_factor"] = share + 1e-9 * (int(head_dim * share) < width)
    keys.expect("rope.scaling.type", "linear", "none", "yarn", "longrope")
    keys.ignore("rope.scaling.finetuned")
    kind, context = keys.get("rope.scaling.type", str, "linear"), keys.size("context_length")
    factor = keys.get("rope.scale_linear", float, 0.0)  # its earlier name
    factor = keys.get("rope.scaling.factor", float, factor)
    factor = 1.0 if kind == "none" or not factor else factor
    original = keys.size("rope.scaling.original_context_length", context)
    amplitude = keys.get("rope.scaling.attn_factor", Positive, 1.0)

    # Llama 3's scaling is stored as a divisor for each pair, which is what longrope takes.
    always = keys.vector(FACTORS)
    short, long = always or keys.vector(SHORT_FACTORS), always or keys.vector(LONG_FACTORS)
    if kind == "yarn" and (short or long):
        raise ConfigError("it has both YaRN and a tensor of rope factors, which is not supported.")
    if kind == "yarn":
        stretched = {"factor": factor, "original_max_position_embeddings": original}
        return rope | stretched | _yarn(keys, factor, amplitude)
    keys.ignore("rope.scaling.yarn_")
    if short or long or kind == "longrope":
        return rope | {
            "rope_type": "longrope",
            "short_factor": [factor * each for each in short],
            "long_factor": [factor * each for each in long],
            "attention_factor": amplitude,
            "original_max_position_embeddings": context if always else original,
        }
    keys.expect("rope.scaling.attn_factor", 1.0)
    return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}


def _yarn(keys: Keys, factor: float, multiplier: float) -> Config:
    keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    given = {
        "rope_type": "yarn",
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", Positive, None),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", Positive, None),
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, None),
    }
    usual = yarn_amplitude(factor)
    # The converter puts either of two settings here: transformers' attention_factor, or an
    # attn_factor that neither transformers nor llama.cpp applies. Models give the second as 1, or
    # as the inverse of the usual amplitude.
    amplitude = keys.get("rope.scaling.yarn_attn_factor", Positive, 1.0)
    if any(math.isclose(amplitude, each, rel_tol=1e-4) for each in (1, 1 / usual)):
        amplitude = usual
    if amplitude * multiplier != usual:
        given["attention_factor"] = amplitude * multiplier
    return {name: value for name, value in given.items() if value is not None}
