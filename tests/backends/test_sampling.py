import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.batch import NO_TOKEN, Add, Allow, Draw, Shrink, noise_key, picked
from engine_core.backends.noise import gumbel_noise
from tests.backends.operations import assert_same_bits, embed, pack, upload

PLAIN = Draw(seed=1, child=0, position=0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
GREEDY = replace(PLAIN, temperature=0.0)
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
]


def sample(backend, logits, draws):
    """Every draw from one row of logits."""
    return backend.sample(upload(backend, np.tile(logits, (len(draws), 1))), draws)()


def positions(draw, count):
    return [replace(draw, position=position) for position in range(count)]


def distribution(logits, draw):
    ranking = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[ranking].astype(np.float64) - logits.max()) / draw.temperature)
    weights[weights < draw.min_p] = 0
    weights[draw.top_k or len(logits) :] = 0
    if draw.top_p < 1:
        weights[weights.cumsum() - weights >= draw.top_p * weights.sum()] = 0
    return (weights / weights.sum())[np.argsort(ranking)]


def ints(*values):
    return np.array(values, np.int32)


def add(token_id, amount):
    return Add(ints(token_id), np.array([amount], np.float32))


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("vocab_size", [3, 1003])
def test_a_sample_is_the_gumbel_max_of_the_kept_tokens(
    backend, traits, random, filters, vocab_size
):
    logits = random.normal(0, 2, vocab_size).round(1).astype(np.float32)  # with many ties
    draws = positions(replace(PLAIN, seed=2**64 - 1, child=3, **filters), traits.size(150, 12))
    with np.errstate(divide="ignore"):
        logprobs = np.log(distribution(logits, draws[0]))
    expected = [np.argmax(logprobs + gumbel_noise(noise_key(draw), vocab_size)) for draw in draws]
    assert sample(backend, logits, draws) == expected


@pytest.mark.parametrize("filters", FILTERS)
def test_samples_follow_the_filtered_distribution(backend, traits, random, filters):
    logits = random.normal(0, 1, 21).astype(np.float32)
    draws = positions(replace(PLAIN, **filters), traits.size(4000, 20))
    counts = np.bincount(sample(backend, logits, draws), minlength=len(logits))
    expected = distribution(logits, draws[0]) * len(draws)
    kept = expected > 0
    assert not counts[~kept].any()
    # Chi-squared with 20 degrees of freedom passes 52.4 once in 10,000 times.
    assert (np.square(counts - expected)[kept] / expected[kept]).sum() < 52.4


def test_unlikely_tokens_get_their_share_of_a_large_vocabulary(make_invariant_backend, traits):
    if traits.slow:
        pytest.skip("It takes a thousand draws.")
    logits = np.zeros(20_001, np.float32)
    logits[0] = np.log(20_000)
    picks = np.array(sample(make_invariant_backend(), logits, positions(PLAIN, 1000)))
    assert 440 < np.count_nonzero(picks) < 560
    assert len(set(picks)) > 0.95 * np.count_nonzero(picks)


def test_each_part_of_the_key_gives_independent_noise():
    others = [replace(PLAIN, seed=2), replace(PLAIN, child=1), replace(PLAIN, position=1)]
    noise = np.array([gumbel_noise(noise_key(draw), 50_000) for draw in [PLAIN, *others]])
    neighbours = np.roll(noise[:1], 1)
    assert_allclose(np.corrcoef(np.vstack([noise, neighbours])), np.eye(5), atol=0.02)
    assert_allclose(noise.mean(axis=1), np.euler_gamma, atol=0.03)
    assert_allclose(noise.var(axis=1), np.pi**2 / 6, atol=0.08)


@pytest.mark.parametrize(
    "filters", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 1e-300}, {"top_p": 0}]
)
def test_the_narrowest_filters_take_the_lowest_id_among_the_best(backend, traits, random, filters):
    logits = random.normal(0, 1, 100).clip(max=2)
    logits[[97, 37, 38]] = 2.5
    assert set(
        sample(backend, logits, positions(replace(PLAIN, **filters), traits.size(40, 8)))
    ) == {37}


@pytest.mark.parametrize("filters", [{"temperature": 1e-40}, {"temperature": 1e-300}, {"min_p": 1}])
def test_a_vanishing_temperature_is_greedy(backend, random, filters):
    logits = random.normal(0, 5, 100)
    assert set(sample(backend, logits, positions(replace(PLAIN, **filters), 9))) == {
        logits.argmax()
    }


def test_huge_settings_mean_no_limit(backend):
    draws = positions(replace(PLAIN, temperature=1e300, top_k=2**40), 60)
    assert set(sample(backend, [50, -np.inf, 0, -50], draws)) == {0, 2, 3}


@pytest.mark.parametrize("draw", [GREEDY, PLAIN, replace(PLAIN, top_k=30, top_p=0.9)])
def test_a_broken_row_gets_no_token_and_spares_the_others(backend, draw):
    logits = np.zeros((5, 37))
    logits[0, 36], logits[1, 2], logits[2], logits[3] = np.nan, np.inf, -np.inf, -np.inf
    logits[3, 35], logits[4, 7] = -1e30, 100
    assert backend.sample(upload(backend, logits), [draw] * 5)() == [NO_TOKEN] * 3 + [35, 7]


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ((), 0),
        ((add(2, 7),), 2),
        ((add(0, -np.inf),), 1),
        ((Shrink(ints(0), 2.0),), 1),
        ((Shrink(ints(2), 2.0), add(2, 7)), 0),
        ((add(2, 7), Shrink(ints(2), 1.1)), 2),
        ((Allow(ints(0b100, 0b10)),), 2),
        ((Allow(ints(-(2**31), 0)),), 31),
        ((Allow(ints(0, 0b10)),), 33),
        ((Allow(ints(0, 0)),), NO_TOKEN),
    ],
)
def test_edits_apply_in_order_to_their_own_row_and_leave_the_logits(backend, edits, expected):
    values = np.tile([4, 3, -2] + [-9] * 32, (2, 1))
    logits = upload(backend, values)
    assert backend.sample(logits, [GREEDY, replace(GREEDY, edits=edits)])() == [0, expected]
    assert_array_equal(backend.read(logits), values)


@pytest.mark.parametrize(
    ("vocab_size", "top"), [(1, 1), (19, 19), (1003, 0), (1003, 1), (1003, 20)]
)
def test_scores_are_the_log_softmax_and_its_ranking(backend, random, vocab_size, top):
    logits = random.normal(0, 4, (6, vocab_size)).round(1).astype(np.float32)
    logits[0].sort()
    logits[1, 1::2] = -np.inf
    chosen = random.integers(vocab_size, size=(6, 1))
    scores = backend.score(upload(backend, logits), chosen[:, 0].tolist(), top)()

    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    own = np.take_along_axis(logprobs, chosen, axis=1)
    likeliest = np.argsort(-logits, axis=1, kind="stable")[:, :top]
    assert_allclose(scores.logprobs, own[:, 0], atol=5e-6)
    assert_array_equal(scores.ranks, 1 + (logprobs > own).sum(axis=1))
    assert_array_equal(scores.top_token_ids, likeliest)
    assert_allclose(scores.top_logprobs, np.take_along_axis(logprobs, likeliest, 1), atol=5e-6)


def test_a_nan_row_scores_nan_with_valid_ids(backend):
    logits = np.zeros((2, 40))
    logits[0, 39] = np.nan
    scores = backend.score(upload(backend, logits), [1, 1], 3)()
    assert np.isnan(scores.logprobs[0]) and np.isnan(scores.top_logprobs[0]).all()
    assert set(scores.top_token_ids[0]) <= set(range(40))
    assert_allclose(scores.logprobs[1], -np.log(40), rtol=1e-6)


def test_samples_and_scores_depend_on_no_other_row_or_thread(make_invariant_backend, random):
    logits = random.normal(0, 3, (24, 777))
    draws = [replace(PLAIN, seed=row, **FILTERS[row % len(FILTERS)]) for row in range(24)]
    many, one = make_invariant_backend(3), make_invariant_backend(1)
    picks = many.sample(upload(many, logits), draws)()
    scores = many.score(upload(many, logits), picks, 9)()
    for row, draw in enumerate(draws):
        alone = upload(one, logits[row : row + 1])
        assert one.sample(alone, [draw])() == [picks[row]]
        own = one.score(alone, [picks[row]], row % 9)()
        assert_same_bits(own.logprobs, scores.logprobs[row : row + 1])
        assert_same_bits(own.top_logprobs[0], scores.top_logprobs[row, : row % 9])


def test_picked_stands_for_a_token_of_the_latest_sample(backend):
    logits = np.eye(8)[[5, 2, 7]]
    logits[1, 0] = np.nan
    earlier = backend.sample(upload(backend, np.eye(8)[[1, 1, 1]]), [GREEDY] * 3)
    latest = backend.sample(upload(backend, logits), [GREEDY] * 3)
    token_ids = [picked(2), 3, picked(0), picked(1)]
    table = pack(backend, np.arange(8, dtype=np.float32)[:, None], "float32")
    ranked = backend.score(upload(backend, np.tile(-np.arange(8), (4, 1))), token_ids, 0)
    assert embed(backend, table, token_ids, 1)[:, 0].tolist() == [7, 3, 5, 0]
    backend.score(upload(backend, np.zeros((4, 8))), [0] * 4, 0)
    assert ranked().ranks.tolist() == [8, 4, 6, 1]
    assert (earlier(), latest()) == ([1, 1, 1], [5, NO_TOKEN, 7])


def test_picks_that_are_kept_come_before_the_new_ones(backend):
    earlier = backend.sample(upload(backend, np.eye(8)[[5, 2, 7]]), [GREEDY] * 3)
    latest = backend.sample(upload(backend, np.eye(8)[[3, 6]]), [GREEDY] * 2, keep=2)
    table = pack(backend, np.arange(8, dtype=np.float32)[:, None], "float32")
    assert embed(backend, table, list(map(picked, range(4))), 1)[:, 0].tolist() == [5, 2, 3, 6]
    assert (earlier(), latest()) == ([5, 2, 7], [3, 6])
