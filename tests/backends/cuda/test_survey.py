from engine_core.core.survey import CUDA_BYTES, estimate_model
from engine_core.proto.config import make_config


def test_a_model_on_a_gpu_is_estimated_with_that_backends_blocks(drive, tiny_model):
    found = estimate_model(make_config(model=tiny_model, device="cuda:0"))
    assert (found.devices(1), found.host_bytes) == (["cuda:1"], CUDA_BYTES)
    # 512 tokens of 2 layers, each with keys and values for 2 heads of 16 halves.
    assert found.least_pool_bytes == 512 * 2 * 2 * 2 * 16 * 2
