import random

import pytest

from engine_core.client.residency.budget import Budget, Claim, fit
from engine_core.proto.errors import ConfigError
from engine_core.proto.survey import Estimate, Memory

MB = 10**6


def model(weights, least=10, wanted=100, cores=1, mapped=0, **others):
    sizes = {"rank_bytes": weights, "least_pool_bytes": least, "wanted_pool_bytes": wanted}
    sizes = {name: size * MB for name, size in (sizes | {"mapped_bytes": mapped}).items()}
    return Claim(f"m{weights}", Estimate(**sizes, **others), cores)


def on_gpu(weights, wanted=10_000, first_gpu=0, gpu_memory_utilization=0.9, **others):
    others |= {"first_gpu": first_gpu, "gpu_memory_utilization": gpu_memory_utilization}
    return model(weights, wanted=wanted, **others)


def budget(*claims, free=1000, limit=None, gpus=0):
    memories = {f"cuda:{index}": Memory(980 * MB, 1000 * MB) for index in range(gpus)}
    return Budget(claims, {"cpu": Memory(free * MB, free * MB)} | memories, limit and limit * MB)


def pools(divided):
    return [round(size / MB) for size in divided.pool_bytes]


def test_with_ample_memory_each_pool_is_as_on_a_server_of_its_own():
    divided = budget(model(100), model(50, 1, 5))
    assert (pools(divided), divided.groups()) == ([100, 5], [[0, 1]])


def test_pools_rise_to_one_level_and_leave_half_of_what_is_spare():
    assert pools(budget(model(300), model(300), model(100, 1, 10))) == [45, 45, 10]


def test_the_operators_limit_is_used_to_the_full():
    assert pools(budget(model(300), model(300), limit=700)) == [50, 50]


def test_a_pool_of_a_given_size_keeps_it():
    fixed = model(300, 200, 200, is_pool_fixed=True)
    assert pools(budget(fixed, model(300), limit=850)) == [200, 50]


def test_each_data_parallel_core_counts_but_mapped_weights_count_once():
    assert budget(model(300, cores=2), model(300)).groups() == [[0], [1]]
    assert budget(model(20, cores=2, mapped=280), model(300)).groups() == [[0, 1]]


def test_large_models_that_take_turns_each_leave_room_for_a_small_one():
    divided = budget(model(600, wanted=900), model(700, wanted=900), model(50, 5, 5), limit=900)
    assert divided.groups() == [[0, 2], [1]]
    assert pools(divided) == [245, 145, 5]


def test_a_model_that_only_just_fits_runs_alone_with_a_smaller_pool():
    divided = budget(model(950, least=500, wanted=500), model(10))
    assert (pools(divided), divided.groups()) == ([25, 100], [[0], [1]])


@pytest.mark.parametrize(
    ("claim", "options", "words"),
    [
        (
            model(1200),
            {},
            "m1200 does not fit even alone: it needs about 1,200 MB, and 1,000 MB are",
        ),
        (model(300), {"limit": 200}, "and --model-memory-bytes allows 200 MB"),
        (model(600, cores=2), {}, "1,200 MB for its 2 cores.*a lower data_parallel_size"),
        (model(600, 500, 500, is_pool_fixed=True), {}, "about 1,100 MB"),
        (on_gpu(950), {"gpus": 1}, "900 MB of cuda:0 are free within gpu_memory_utilization"),
    ],
)
def test_a_model_that_can_never_fit_is_refused_with_both_figures(claim, options, words):
    with pytest.raises(ConfigError, match=words):
        budget(model(10), claim, **options)


def test_models_on_one_gpu_divide_all_of_gpu_memory_utilization():
    assert pools(budget(on_gpu(300), on_gpu(200), gpus=1)) == [200, 200]
    own_shares = on_gpu(300, gpu_memory_utilization=0.7), on_gpu(100, gpu_memory_utilization=0.2)
    assert pools(budget(*own_shares, gpus=1)) == [400, 100]


def test_a_model_with_a_gpu_to_itself_loses_nothing_to_those_on_another():
    divided = budget(on_gpu(300), on_gpu(400), on_gpu(300, first_gpu=1, ranks=2), gpus=3)
    assert pools(divided) == [100, 100, 600]


@pytest.mark.parametrize("seed", range(30))
def test_every_group_fits_and_each_pool_is_within_its_bounds(seed):
    rng = random.Random(seed)
    claims = [
        rng.choice([model, on_gpu])(
            rng.randint(1, 380),
            least=(least := rng.randint(1, 50)),
            wanted=least * rng.randint(1, 30),
            cores=rng.randint(1, 2),
        )
        for _ in range(rng.randint(2, 6))
    ]
    divided = budget(*claims, gpus=2)
    assert sorted(each for group in divided.groups() for each in group) == list(range(len(claims)))
    for group in divided.groups():
        assert fit(divided.capacity, map(divided.uncapped_needs, group))
    for (_, estimate, _), size in zip(claims, divided.pool_bytes, strict=True):
        assert estimate.least_pool_bytes <= size <= estimate.wanted_pool_bytes
