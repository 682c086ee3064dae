"""The limits, the record of a comparison, and the script that makes one."""

import asyncio
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import psutil
import pytest
from pytest import approx

from engine_core.models.families import FAMILIES
from engine_core.proto.errors import ConfigError
from engine_core.tools.bench.target import BenchError
from engine_core.tools.bench.workloads import WORKLOADS
from scripts.peers import distance, engines, plot, race, servers
from scripts.peers.comparison import EXACT, WEIGHTS, Comparison, Distance, Entrant, Round, Run
from scripts.peers.roofline import Machine, Shape, speed_limits
from tests.processes import COMMAND

MACHINE = Machine(instruction_set="avx2", threads=2, read_gb_per_s=26.7, fma_gflop_per_s=189)


def shape_of(family, vocab, hidden, layers, heads, kv_heads, **rest):
    config = {"vocab_size": vocab, "hidden_size": hidden, "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return Shape.of(FAMILIES[family](config | rest))


SMOLLM2_360M = shape_of("llama", 49152, 960, 32, 15, 5, intermediate_size=2560)


def limit(workload, weights="16-bit"):
    limits = speed_limits(WORKLOADS[workload], SMOLLM2_360M, WEIGHTS[weights].bits, MACHINE)
    return limits.get("tok_s")


def test_limits_agree_with_those_worked_out_apart():
    expected = {"decode": 37, "prefill": 295, "deep": 33, "batch": 139, "prefix": 65}
    assert {name: limit(name) for name in expected} == approx(expected, rel=0.01)


def test_an_agent_pays_for_each_prompt_token_once():
    # 7,009 tokens pass 31 layers and the last one's keys and values, and see 3,781 on average.
    reading = 2 * 7009 * (31 * (9.8304e6 + 1920 * 3781) + 614_400) / 189e9
    writing = 990 * (2 * 361.8e6 + 32 * 1280 * 6150) / 26.7e9
    assert limit("agent") == approx(1000 / (reading + writing), rel=0.01)


def test_smaller_weights_raise_only_the_limits_that_memory_sets():
    # The sizes of this model's Q8_0 and Q4_0 files, less the quarter of a bit that our int8 saves
    # on each of 361.8 million weights, or of the head's 47.2 million.
    assert limit("decode", "int8") == approx(26.7e9 / (386.4e6 - 361.8e6 / 32), rel=0.01)
    assert limit("decode", "int4") == approx(26.7e9 / (229.1e6 - 47.2e6 / 32), rel=0.01)
    assert limit("prefill", "int4") == limit("prefill")


def bytes_of_a_token(shape, workload):
    limits = speed_limits(WORKLOADS[workload], shape, WEIGHTS["16-bit"].bits, MACHINE)
    return 26.7e9 / limits["tok_s"]


def test_a_token_reads_states_and_only_the_keys_of_layers_that_attend():
    sizes = {"intermediate_size": 3584, "linear_num_value_heads": 16}
    qwen = shape_of("qwen3_5_text", 248320, 1024, 24, 8, 2, **sizes)
    # The 0.8B's file, less its vectors and filters; 18 states with their tails; 6 caches.
    weights, states = 1504.8e6 - 1e6, 18 * 4 * (16 * 128 * 128 + 3 * 6144)
    kv = 6 * 2 * 512 * 2 * (2048 + 64)
    assert bytes_of_a_token(qwen, "deep") == approx(weights + states + kv, rel=1e-3)


def test_a_token_reads_only_its_experts():
    sizes = {"head_dim": 128, "moe_intermediate_size": 768}
    qwen = shape_of("qwen3_moe", 151936, 2048, 48, 32, 4, **sizes)
    # The 30B-A3B has 3.35 billion active weights, with an embedding of which one row is read.
    assert bytes_of_a_token(qwen, "decode") == approx(2 * (3.353e9 - 151936 * 2048), rel=3e-3)


def test_a_token_reads_only_the_keys_in_its_window():
    whole, windowed = (
        bytes_of_a_token(shape_of("mistral", 512, 1024, 3, 8, 8, sliding_window=window), "deep")
        for window in (None, 100)
    )
    assert whole - windowed == approx(3 * 2 * 1024 * 2 * (2048 + 64 - 100))


US = Entrant("engine-core", "default")


def round_of(workload, figure, ours, *peers, exact=None):
    runs = [Run(US, [], {figure: ours})]
    runs += [Run(Entrant(f"peer{n}", "F16"), ["default"], {figure: x}) for n, x in enumerate(peers)]
    runs += [Run(Entrant("peer0", "Q4_0"), ["int4"], {figure: 1000})]
    return Round("m", workload, runs + [Run(EXACT, [], {figure: exact})] * bool(exact))


def comparison_of(*rounds):
    return Comparison(machine=MACHINE, shapes={"m": SMOLLM2_360M}, rounds=list(rounds))


def test_a_ratio_is_taken_within_each_round_and_above_one_is_better():
    comparison = comparison_of(
        round_of("burst", "worst_gap_ms", 100, 400),
        *(round_of("decode", "tok_s", *pair) for pair in [(30, 10), (20, 20), (33, 30)]),
    )
    decode, burst = msgspec.json.decode(comparison.to_json(), type=Comparison).rows()
    assert (decode.ours, decode.theirs, decode.ratio) == approx((30, 20, 1.1))
    assert (burst.ratio, burst.share_of_limit) == (4, None)
    line = "| decode | tok_s | peer0 F16 | 30.0 | 20.0 | **1.10** | 3.00, 1.00, 1.10 | 63% |"
    assert line in comparison.to_markdown()


def test_a_ratio_is_to_the_best_peer_of_each_round():
    rates = [round_of("decode", "tok_s", 30, 10, 15), round_of("decode", "tok_s", 30, 20, 5)]
    decode, burst = comparison_of(*rates, round_of("burst", "worst_gap_ms", 100, 400, 300)).rows()
    assert (decode.ratios, burst.ratios) == ([2, 1.5], [3])
    assert decode.against == "peer1 F16, peer0 F16"


def test_the_default_meets_the_exact_weights_only_in_rounds_that_had_both():
    rounds = [round_of("decode", "tok_s", 30, exact=20), round_of("decode", "tok_s", 50, 10)]
    rows = [(row.against, row.ratios) for row in comparison_of(*rounds).rows()]
    assert rows == [("peer0 F16", [5]), ("engine-core 16-bit", [1.5])]


def test_pieces_share_the_best_reading_of_one_machine():
    comparison, replace = comparison_of(), msgspec.structs.replace
    comparison.note_machine(replace(MACHINE, read_gb_per_s=30, fma_gflop_per_s=100))
    assert comparison.machine == replace(MACHINE, read_gb_per_s=30)
    with pytest.raises(ConfigError, match="another file"):
        comparison.note_machine(replace(MACHINE, threads=8))


@pytest.fixture
def run_race(monkeypatch):
    def run_race(*words):
        monkeypatch.setattr(sys, "argv", ["race.py", *map(str, words)])
        return race.race(race.parse_arguments())

    return run_race


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--llama-server", "/no/llama-server"), "LLAMA_SERVER"),
        (("--llama-server", sys.executable), "Give GGUF"),
        (("--llama-server", sys.executable, "--gguf", "/no/m-{}.gguf"), "/no/m-F16.gguf"),
        (("--openvino", "/no/ov-{}"), "/no/ov-fp16"),
    ],
)
def test_a_missing_peer_says_what_to_do(run_race, words, message):
    with pytest.raises(ConfigError, match=f"{message}.*docs/bench.md"):
        run_race(*words)


def test_engines_take_turns_and_pieces_add_up(run_race, tiny_model, tmp_path, monkeypatch):
    commands = []

    async def time_run(engine, format, workload, shape):
        engine.start(format, workload, shape)
        return {"tok_s": len(commands)}

    def piece(*words):
        peer = ("--llama-server", sys.executable, "--gguf", tmp_path / "{}")
        run_race("--model", tiny_model, "--output", output, "--weights", "int4", *peer, *words)
        return [
            (each.workload, *(run.figures["tok_s"] for run in sorted(each.runs, key=str)))
            for each in race.load(output).rounds
        ]

    monkeypatch.setattr(engines, "served", lambda command, *_: commands.append(" ".join(command)))
    monkeypatch.setattr(race, "time_run", time_run)
    monkeypatch.setattr(race, "measure_machine", lambda threads: MACHINE)
    for gguf_type in ("F16", "Q4_0", "Q4_K_M"):
        (tmp_path / gguf_type).touch()
    output = tmp_path / "new" / "results.json"

    assert piece("--workloads", "decode", "--rounds", 2) == [("decode", 1, 2), ("decode", 4, 3)]
    assert "--num-speculative-tokens 0 --quantization int4" in commands[0]
    assert "Q4_0" in commands[1]
    piece("--workloads", "batch", "--rounds", 1)
    piece("--workloads", "batch", "--rounds", 1, "--add-rounds")
    after = piece("--workloads", "decode", "--rounds", 1)
    assert after == [("batch", 5, 6), ("batch", 8, 7), ("decode", 9, 10)]

    fork = ("--ik-llama-server", sys.executable)
    after = piece("--weights", "gguf", "--workloads", "deep", "--rounds", 1, *fork)
    assert after[-1] == ("deep", 11, 13, 12)
    assert all(str(tmp_path / "Q4_K_M") in command for command in commands[10:])

    piece("--workloads", "deep", "agent", "--rounds", 1)
    assert "-np 16 " in commands[-3] and "-np 1 -c 16384" in commands[-1]

    commands.clear()
    vllm = ("--vllm", sys.executable)
    piece("--weights", "default", "16-bit", "--workloads", "prefill", "--rounds", 1, *vllm)
    exact, default, llama, vllm = commands
    assert "bfloat16" in exact and "--dtype" not in default and "F16" in llama
    assert "VLLM_NO_USAGE_STATS=1" in vllm


def test_a_server_lives_only_for_its_run(fake_core):
    command = [COMMAND, "serve", "--connect", fake_core.address]
    shape = msgspec.structs.replace(SMOLLM2_360M, vocab_size=512)
    engine = SimpleNamespace(start=lambda *_: engines.served(command, shape))
    before = set(psutil.Process().children())
    assert asyncio.run(race.time_run(engine, "", WORKLOADS["prefill"], shape)).keys() == {"tok_s"}
    assert set(psutil.Process().children()) <= before


def test_a_server_that_does_not_start_shows_its_log():
    command = [sys.executable, "-c", "raise SystemExit('no such'.upper())"]
    with pytest.raises(BenchError, match=r"(?s)status 1.*NO SUCH"), servers.serving(command):
        pass


def test_sampled_tokens_give_the_divergence_of_two_known_distributions(monkeypatch):
    exact, rounded = np.log([0.5, 0.3, 0.2]), np.log([0.45, 0.3, 0.25])

    async def sample(prompt, output_len, seed):
        if seed == 1:
            raise BenchError("a token ended inside a character")
        token_ids = np.random.default_rng(seed).choice(3, output_len, p=np.exp(rounded))
        return distance.Sample(token_ids.tolist(), rounded[token_ids].tolist())

    scorer = SimpleNamespace(checkpoint=None, logprobs=lambda _: np.tile(exact, (128, 1)))
    monkeypatch.setattr(distance, "Scorer", lambda *_: scorer)
    monkeypatch.setattr(distance, "cut", lambda *_: np.zeros((20, 129), int))
    estimating = distance.Original("m", "", 1).divergence_of(SimpleNamespace(sample=sample))
    assert asyncio.run(estimating) == approx(np.exp(rounded) @ (rounded - exact), rel=0.1)


def test_the_chart_has_a_point_for_each_entrant_with_a_speed_and_a_distance():
    comparison = comparison_of(round_of("decode", "tok_s", 30, 10, 15))
    for engine, format, kl in [(*US, 1), (*US, 1e-5), ("peer0", "F16", 1e-6), ("vLLM", "f", 1)]:
        comparison.note_distance(Distance("m", Entrant(engine, format), kl))
    assert [p[:2] for p in plot.points_of(comparison, "m", "decode")] == [(1e-6, 10), (1e-5, 30)]
    assert [each.get_text() for each in plot.draw(comparison, "m", ["decode"]).axes[0].texts] == [
        "default"
    ]
    with pytest.raises(ConfigError, match="prefill speed"):
        plot.draw(comparison, "m", ["prefill"])
