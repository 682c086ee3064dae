"""The accuracy of quantization and of the simulator, and the scheduling policies compared."""
