"""A GGUF file's metadata as transformers' config.json."""

from engine_core.models.gguf.architectures import ARCHITECTURES
from engine_core.models.gguf.file import GgufFile
from engine_core.models.gguf.keys import Config, Keys
from engine_core.proto.errors import ConfigError

_NO_POOLING, _LAST_TOKEN = 0, 3  # of pooling_type


def derive_config(file: GgufFile) -> Config:
    """Raises ConfigError, with a cause that does not name the file."""
    if file.architecture not in ARCHITECTURES:
        raise ConfigError(
            f"general.architecture is {file.architecture!r:.80}; the supported ones are "
            f"{', '.join(ARCHITECTURES)}."
        )
    config = ARCHITECTURES[file.architecture](keys := Keys(file))
    keys.expect("pooling_type", _NO_POOLING, _LAST_TOKEN)
    if keys.get("pooling_type", int, _NO_POOLING):  # an embedding model, saved with no head
        config["architectures"] = [config["model_type"].title().replace("_", "") + "Model"]
    keys.expect("attention.causal", True)
    for absent in ("expert_count", "expert_used_count", "expert_shared_feed_forward_length"):
        keys.pass_over(absent, 0)
    for single in ("expert_group_count", "expert_group_used_count"):
        keys.pass_over(single, 0, 1)
    keys.ignore("vocab_size", "tensor_data_layout")
    keys.refuse_unread()
    return config
