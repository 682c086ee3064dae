import sys

import pytest

from engine_core import ConfigError
from engine_core.backends import select
from engine_core.proto.config import make_config


@pytest.fixture
def place(monkeypatch):
    def place(gpus, seat=0, **options):
        monkeypatch.setattr(select, "count_gpus", lambda: gpus)
        return select.place_core(make_config(model="m", **options), seat).device

    return place


@pytest.fixture
def cuda_works(monkeypatch):
    monkeypatch.setattr(select, "_cuda_obstacle", lambda: None)


def test_a_gpu_is_chosen_unless_the_options_rule_it_out(place, cuda_works):
    assert [place(0), place(1), place(1, backend="cuda")] == ["cpu", "cuda:0", "cuda:0"]
    assert place(1, device="cpu") == place(1, backend="reference") == "cpu"


def test_each_core_takes_a_gpu_of_its_own(place, cuda_works):
    assert [place(4, seat, device="cuda:2") for seat in (0, 1)] == ["cuda:2", "cuda:3"]
    assert place(0, seat=5) == "cpu"
    with pytest.raises(ConfigError, match=r"cuda:2.*last is cuda:1.*data_parallel_size"):
        place(2, seat=2)


def test_each_rank_takes_a_gpu_of_its_own(place, cuda_works):
    assert [place(7, seat, tensor_parallel_size=3) for seat in (0, 1)] == ["cuda:0", "cuda:3"]
    ranks = select.place_ranks(make_config(model="m", device="cuda:3", tensor_parallel_size=3))
    assert [rank.device for rank in ranks] == ["cuda:3", "cuda:4", "cuda:5"]
    with pytest.raises(ConfigError, match=r"cuda:5.*last is cuda:4.*tensor_parallel_size"):
        place(5, seat=1, tensor_parallel_size=3)


@pytest.mark.parametrize(
    ("gpus", "options", "cause"),
    [
        (0, {"backend": "cuda"}, "no cuda:0"),
        (2, {"device": "cuda:2"}, "shows 2 GPUs"),
        (1, {"backend": "cpu", "device": "cuda"}, "does not run on"),
        (1, {"backend": "cuda", "device": "cpu"}, "does not run on"),
    ],
)
def test_an_impossible_device_is_refused(place, gpus, options, cause):
    with pytest.raises(ConfigError, match=cause):
        place(gpus, **options)


@pytest.mark.parametrize(
    ("built_for", "starts", "cause"),
    [(None, False, "without CUDA"), ("13.0", False, "Update the driver"), ("13.0", True, "triton")],
)
def test_a_gpu_that_cannot_be_used_is_explained(
    place, monkeypatch, caplog, built_for, starts, cause
):
    monkeypatch.setattr("torch.version.cuda", built_for)
    monkeypatch.setattr("torch.cuda.is_available", lambda: starts)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert place(1) == "cpu"
    assert cause in caplog.text
    with pytest.raises(ConfigError, match=cause):
        place(1, device="cuda")


def test_a_gpu_whose_driver_library_is_not_found_is_explained(place, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(select, "_DRIVER_LIBRARY", str(tmp_path / "absent.so"))
    monkeypatch.setattr(select, "_DRIVER_DEVICE", device := tmp_path / "nvidiactl")
    assert (place(0), caplog.text) == ("cpu", "")
    device.touch()
    assert place(0) == "cpu"
    assert "LD_LIBRARY_PATH" in caplog.text
    with pytest.raises(ConfigError, match="LD_LIBRARY_PATH"):
        place(0, device="cuda")


def test_a_gpu_without_torch_names_the_cuda_extra(place, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert place(1) == "cpu"
    assert "pip install 'engine-core[cuda]'" in caplog.text
    with pytest.raises(ConfigError, match=r"torch is not installed.*engine-core\[cuda]"):
        place(1, device="cuda")


def test_a_cpu_refuses_an_fp8_cache_and_names_its_own():
    with pytest.raises(ConfigError, match=r"'fp8', which the cpu backend.*int8"):
        select.create_backend(make_config(model="m", device="cpu", kv_cache_dtype="fp8"))
