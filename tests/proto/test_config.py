import pytest

from engine_core import ConfigError
from engine_core.proto.config import make_config, resolve_defaults


def test_a_gpu_has_larger_steps_unless_they_are_given():
    def sizes(gpu, **options):
        config = resolve_defaults(make_config(model="m", **options), gpu=gpu)
        return config.max_num_seqs, config.max_num_batched_tokens, config.max_num_encoder_tokens

    assert (sizes(False), sizes(True)) == ((64, 512, 512), (256, 8192, 8192))
    assert sizes(True, max_num_seqs=64, max_num_batched_tokens=100) == (64, 100, 100)


def test_two_steps_are_in_flight_by_default_only_on_a_gpu():
    def resolved(gpu, **options):
        return resolve_defaults(make_config(model="m", **options), gpu=gpu).async_scheduling

    assert resolved(True) and resolved(False, async_scheduling=True)
    assert not resolved(False)
    assert resolved(True, draft_model="d") and resolved(True, speculative_method="mtp")
    assert not resolved(True, async_scheduling=False)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cpu\n"])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(ConfigError, match="device"):
        make_config(model="m", device=device)


def test_a_core_that_pools_takes_larger_steps_unless_told_otherwise():
    def step_tokens(gpu, **options):
        config = make_config(model="any", **options)
        return resolve_defaults(config, gpu=gpu, pools=True).max_num_batched_tokens

    assert (step_tokens(False), step_tokens(True)) == (2048, 8192)
    assert step_tokens(False, max_num_batched_tokens=64) == 64
