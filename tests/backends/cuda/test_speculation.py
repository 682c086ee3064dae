"""Whole cores on the cuda backend guess by default, in steps that overlap."""

import pytest

from tests.backends.cuda.conftest import ON_GPU
from tests.backends.cuda.test_engine import TWO_HEADS, unchecked  # noqa: F401
from tests.runner.driving import request
from tests.runner.test_guessing_in_flight import carried_out, never_wait, price_as_llama_8b, watch
from tests.tiny_models import write_tiny_model
from tests.tiny_mtp import write_with_good_head

OPTIONS = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 8}


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "kind",
    ["n-grams", *(pytest.param(k, marks=pytest.mark.exhaustive) for k in ("a draft", "a head"))],
)
def test_guesses_are_accepted_compile_nothing_and_change_no_bit(
    drive, device, tmp_path, monkeypatch, kind
):
    price_as_llama_8b(monkeypatch)
    never_wait(monkeypatch)
    if kind == "a head":
        model = write_with_good_head(tmp_path)
    else:
        model = write_tiny_model(tmp_path, "llama", num_hidden_layers=1, **TWO_HEADS)
    common = {"max_tokens": 40 if ON_GPU else 7, "logprobs": 0}
    common |= {"logit_bias": {7: 100}} if kind == "n-grams" else {}
    # The first's guesses are checked at once and carried, and the second's one by one.
    requests = [request([7] * 4, **common), request([7] * 3, min_tokens=2, **common)]
    draft = {"draft_model": str(model)} if kind == "a draft" else {}
    variants, launch = set(), type(device).launch

    def noted(own, kernel, grid, *arguments, **constants):
        types = [getattr(each, "dtype", each is None) for each in arguments]
        variants.add(f"{kernel.fn.__name__} {types} {constants}")
        launch(own, kernel, grid, *arguments, **constants)

    monkeypatch.setattr(type(device), "launch", noted)
    steps = watch(core := drive(model, **OPTIONS, **draft))
    compiled, answers = variants.copy(), core.alone_and_cold(requests)
    assert variants == compiled
    assert any(true for true, _ in carried_out(steps))
    assert sum(step.accepted for step in steps) >= 4
    plain = drive(model, num_speculative_tokens=0, enforce_eager=True, **OPTIONS)
    assert plain.together(requests) == answers
