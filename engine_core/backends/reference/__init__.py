"""Every operation in plain torch: the readable definition that the other backends must match.

torch picks its kernels by shape, so this backend promises a tolerance, and not equal bits.
"""

from engine_core.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
