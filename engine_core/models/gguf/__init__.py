"""GGUF files, the container of llama.cpp, as checkpoints."""
