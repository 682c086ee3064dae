"""Safetensors checkpoints that are already quantized: AWQ, GPTQ, compressed-tensors, FP8, FP4."""
