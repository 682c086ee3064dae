"""Real cores of two models, in memory that holds only one. The clients are blocking ones."""

import contextlib
import os
import shutil
import signal

import psutil
import pytest
from safetensors.numpy import load_file

from engine_core import LLM, LoRARequest, SamplingParams
from engine_core.client.launch.together import ModelLaunch, launch_together
from engine_core.client.residency import policy
from engine_core.proto.config import make_config
from engine_core.proto.errors import ConfigError, EngineUnavailableError
from tests.processes import wait_until
from tests.tiny_models import write_tiny_llama
from tests.tiny_tokenizers import BOS, EOS, write_tokenizer

ROOM_FOR_ONE = 150 * 10**6
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


def launch(memory_bytes, **models):
    options = {"threads": 1, "enable_lora": True}
    launches = [ModelLaunch(name, make_config(model=m, **options)) for name, m in models.items()]
    return [LLM._over(lambda c=c: c, None) for c in launch_together(launches, memory_bytes)]


def answer(llm, **options):
    [output] = llm.generate("Hello", PARAMS, use_tqdm=False, **options)
    if output.error:
        raise output.error
    return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob


def state(llm):
    client = llm._pipeline.client
    while client.advance():
        pass
    return client.cores()[0]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    return write_tokenizer(write_tiny_llama(folder, seed=1, bos_token_id=BOS, eos_token_id=EOS))


@pytest.fixture(scope="module")
def pair(tiny_model, other_model):
    me = psutil.Process()
    before = me.children()
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        for name in ("SHORTEST_TURN_SECONDS", "TURN_LOADS", "FIRST_RETRY_SECONDS"):
            patch.setattr(policy, name, 0)
        yield list(map(stack.enter_context, launch(ROOM_FOR_ONE, a=tiny_model, b=other_model)))
    assert set(me.children()) <= set(before)


def test_models_take_turns_and_keep_their_adapters_and_updated_weights(
    pair, tiny_model, other_model, tiny_adapters, caplog
):
    a, b = pair
    assert (state(a).state, state(b).state, state(b).pid) == ("ready", "unloaded", None)
    assert (b.is_sleeping(), b.is_paused(), b.reset_prefix_cache()) == (False, False, True)
    b._pipeline.client.check_serving()
    assert state(b).state == "unloaded"

    lora = LoRARequest("tuned", 1, tiny_adapters[0])
    own, tuned, first_pid = answer(a), answer(a, lora_request=lora), state(a).pid
    others = answer(b)
    assert len({str(own), str(tuned), str(others)}) == 3
    assert state(a).state == "unloaded" and not psutil.pid_exists(first_pid)

    b.update_weights(tiny_model)
    assert answer(a, lora_request=lora) == tuned
    assert answer(b) == own
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    b.update_weights(load_file(other_model / "model.safetensors"))
    with pytest.raises(EngineUnavailableError, match="a does not fit beside b, whose updated"):
        answer(a)
    assert answer(b) == others
    b.update_weights(other_model)
    b.sleep()
    assert answer(a) == own

    assert state(b).state == "unloaded" and b.is_sleeping()
    with pytest.raises(EngineUnavailableError, match="asleep"):
        answer(b)
    assert state(a).state == "ready"
    b.wake_up()
    assert answer(b) == others


def test_a_stream_that_is_kept_asleep_lets_another_model_in_and_goes_on_with_the_same_bits(pair):
    def bits(outputs):
        samples = [each.outputs[0] for each in outputs]
        return [t for each in samples for t in each.token_ids], samples[-1].cumulative_logprob

    a, b = pair
    long = PARAMS.clone(max_tokens=400)
    expected = bits(a.stream("Hello", long))
    first = next(stream := a.stream("Hello", long))
    a.sleep(mode="keep")
    answer(b)
    assert state(a).state == "unloaded"
    answer(b)
    assert state(a).state == "unloaded"  # its stream does not ask for it
    a.wake_up()
    assert bits([first, *stream]) == expected


def test_a_launched_core_posts_on_the_board_when_it_works(pair):
    llm = next(each for each in pair if state(each).state == "ready")
    board = llm._pipeline.client.launcher.share.board.descriptor
    before = os.pread(board, 64, 0)
    answer(llm)
    assert os.pread(board, 64, 0) != before


def test_a_model_that_fails_to_load_says_why_and_is_tried_again(pair, other_model, tmp_path):
    a, b = pair
    answer(a)  # so that b is not loaded
    shutil.move(other_model / "config.json", tmp_path)
    try:
        with pytest.raises(EngineUnavailableError, match=r"b could not be loaded: .*config\.json"):
            answer(b)
    finally:
        shutil.move(tmp_path / "config.json", other_model)
    assert state(b).state == "unloaded" and "could not be loaded" in state(b).reason
    expected = answer(b)

    os.kill(pid := state(b).pid, signal.SIGKILL)  # a core that was loaded again is supervised too
    wait_until(lambda: state(b).pid != pid)
    assert answer(b) == expected
    with pytest.raises(ConfigError, match="There is no memory for another core of b"):
        b.add_core()


def test_a_model_that_can_never_fit_is_refused_before_any_loads(tiny_model, own_sockets):
    me = psutil.Process()
    before = me.children(), me.num_fds()
    with pytest.raises(ConfigError, match=r"a does not fit even alone.*allows 50 MB"):
        launch(50 * 10**6, a=tiny_model, b=tiny_model)
    assert set(me.children()) <= set(before[0]) and me.num_fds() <= before[1]
