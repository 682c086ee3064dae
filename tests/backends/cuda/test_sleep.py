"""Sleep on the cuda backend: what it frees, and that graphs do not outlive the addresses."""

import weakref

from engine_core.backends.cuda import self_check
from tests.runner.driving import request
from tests.tiny_models import write_tiny_model


def test_sleep_frees_the_device_and_waking_gives_the_same_bits(
    drive, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(self_check, "check_kernels", lambda *_: None)
    storages, allocate = [], type(device).allocate

    def counted(*arguments):
        storages.append(weakref.ref((tensor := allocate(*arguments)).untyped_storage()))
        return tensor

    def held():
        return sum(storage.nbytes() for each in storages if (storage := each()) is not None)

    monkeypatch.setattr(type(device), "allocate", counted)
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 48}
    model = write_tiny_model(tmp_path, "mixtral", num_hidden_layers=1, **shape)
    core = drive(model, max_model_len=64, max_num_seqs=3, max_num_batched_tokens=4)
    host, requests = core.engine.host, [request([7, 8], max_tokens=1)]
    before, awake = core.together(requests), held()

    kv_bytes = (core.engine.info.num_blocks - 1) * 2 * core.engine.info.block_size * 32 * 2
    for level in (1, 2):
        host.sleep(level)
        assert awake - held() > 0.99 * (model / "model.safetensors").stat().st_size + kv_bytes
        host.wake_weights()
        if level == 2:
            host.begin_update(None, False)
            while host.read_next():
                pass
            host.finish_update()
        host.wake_kv_cache()
        assert core.alone_and_cold(requests) == before
