"""The default backend: our own C++ kernels, over numpy arrays."""
