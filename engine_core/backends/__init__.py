"""The fused operations that a model is made of, once for each kind of device."""
