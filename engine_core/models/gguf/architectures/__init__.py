"""GGUF's architectures. Each is a function from a file's keys to transformers' config.json.

Where a file leaves a setting out, it has the value that llama.cpp assumes. What has no key, such as
a bias or a tied head, shows in which tensors there are.
"""

from engine_core.models.gguf.architectures import deepseek, gemma, llama, qwen

ARCHITECTURES = (
    llama.ARCHITECTURES | qwen.ARCHITECTURES | gemma.ARCHITECTURES | deepseek.ARCHITECTURES
)
