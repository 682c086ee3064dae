"""For any folder that sentence-transformers saves, our results are its own, or we refuse."""

import json
import random
import shutil

import pytest
import torch
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer
from sentence_transformers.sentence_transformer import modules as st
from transformers import BertTokenizer, TokenizersBackend

from engine_core import LLMEngine, PoolingParams
from engine_core.models.pooling import MODES
from engine_core.proto.errors import ConfigError, InvalidRequestError
from tests.models.decoding import Model, edit_json, rewrite, weights_of
from tests.tiny_models import write_tiny_encoder, write_tiny_model
from tests.tiny_tokenizers import EOS, byte_level, sentencepiece, wordpiece

TEXTS = ["the cat sat", " Hello, ΚΟΣΜΟΣ [SEP] World ", "on the mat, here " * 30]
PROMPTS = {"query": "Query: ", "document": "", "task": "hello world"}
ASKED = [{}, {"prompt_name": "query"}, {"prompt_name": "task"}, {"prompt": ""}, {"prompt": "So\n"}]

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }} CONTENT</s>{% endfor %}"
    "{% if add_generation_prompt %} stop{% endif %}"
)
TEMPLATES = [
    TEMPLATE.replace("CONTENT", each) for each in ("{{ m.content }}", "{{ m.content[0].text }}")
]
FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
FLAGS["weightedmean"] = "weightedmean_tokens"


def write_base(folder, family, draw, scores=False):
    """A checkpoint with a tokenizer, as transformers would leave it."""
    options = {"truncation_side": draw.choice(["right", "right", "left"])}
    options["model_max_length"] = draw.choice([41, 64, 300])
    if family in ("bert", "roberta", "xlm-roberta"):
        write_tiny_encoder(folder, family, scores=scores, num_hidden_layers=1, pad_token_id=0)
        if family == "bert" and draw.random() < 0.7:
            lower = draw.random() < 0.5
            tokenizer = BertTokenizer(wordpiece().get_vocab(), do_lower_case=lower, **options)
        else:
            tokenizer = TokenizersBackend(
                tokenizer_object=wordpiece(), pad_token="[PAD]", **options
            )
    else:
        write_tiny_model(folder, family, num_hidden_layers=1, pad_token_id=EOS)
        if scores:
            head = weights_of(folder)["lm_head.weight"][:1]
            rewrite(folder, {"lm_head.weight": None, "score.weight": head})
            name = f"{family.capitalize()}ForSequenceClassification"
            edit_json(folder / "config.json", architectures=[name], id2label={"0": "yes"})
        tokenizer = TokenizersBackend(
            tokenizer_object=draw.choice([byte_level, sentencepiece])(),
            bos_token="<s>",
            eos_token="</s>",
            pad_token="</s>",
            **draw.choice([{}, {"add_bos_token": True, "add_eos_token": True}]),
            chat_template=draw.choice([None, None, *TEMPLATES]),
            **options,
        )
    tokenizer.save_pretrained(folder)
    return str(folder)


def draw_prompts(draw):
    return {"prompts": dict(PROMPTS), "default_prompt_name": draw.choice([None, "query", "task"])}


def draw_processing(draw):
    return draw.choice([None, {"chat_template": {"add_generation_prompt": True}}])


def save_embedder(folder, family, draw):
    text = Transformer(
        write_base(folder / "base", family, draw),
        max_seq_length=draw.choice([None, 50]),
        do_lower_case=draw.random() < 0.3,
        processing_kwargs=draw_processing(draw),
    )
    modes = draw.sample(sorted(MODES), draw.choice([1, 1, 2, 6]))
    include_prompt = draw.random() < 0.5
    modules = [text, st.Pooling(text.get_embedding_dimension(), modes, include_prompt)]
    width = modules[-1].get_embedding_dimension()
    for outputs in draw.choice([[], [], [24], [40, 16]]):
        activation = draw.choice([torch.nn.Tanh(), None])
        modules += [Dense(width, outputs, draw.random() < 0.5, activation), st.Dropout()]
        width = outputs
    modules += [Normalize()] * (draw.random() < 0.6)
    truncate_dim = draw.choice([None, 9])
    model = SentenceTransformer(modules=modules, truncate_dim=truncate_dim, **draw_prompts(draw))
    return save(model, folder)


def save(model, folder):
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def make_older(folder, draw):
    """Rewrites the files as versions 1 to 5 wrote them."""
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
        if module["type"].endswith("Normalize"):
            shutil.rmtree(folder / module["path"])
    (folder / "modules.json").write_text(json.dumps(modules))
    pooling = json.loads((folder / "1_Pooling/config.json").read_text())
    modes = pooling.pop("pooling_mode")
    modes = [modes] if isinstance(modes, str) else modes
    pooling["word_embedding_dimension"] = pooling.pop("embedding_dimension")
    pooling |= {f"pooling_mode_{FLAGS.get(mode, mode)}": mode in modes for mode in MODES}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").unlink()
    family = draw.choice(["bert", "bert", "roberta"])
    text = {"max_seq_length": 45, "do_lower_case": family == "bert" and draw.random() < 0.5}
    (folder / f"sentence_{family}_config.json").write_text(json.dumps(text))


def run(folder):
    options = {"threads": 1, "kv_cache_dtype": "float32", "kv_cache_memory_bytes": 2**22}
    return LLMEngine.in_process(folder, **options)


def pool(engine, prompts, **params):
    params, outputs = PoolingParams(**{"truncate_prompt_tokens": -1} | params), {}
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, params)
    while engine.has_unfinished_requests():
        outputs |= {each.request_id: each.outputs.data for each in engine.step()}
    return [outputs[str(index)] for index in range(len(prompts))]


FAMILIES = ["bert", "mistral", "xlm-roberta", "llama"]


@pytest.mark.parametrize("seed", range(20))
def test_our_vectors_are_theirs(tmp_path, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    folder = save_embedder(tmp_path, FAMILIES[seed % 4], draw)
    if seed % 3 == 0:
        make_older(folder, draw)
    theirs = SentenceTransformer(str(folder), device="cpu")
    with run(folder) as engine:
        for asked in ASKED:
            ours = pool(engine, TEXTS, **asked)
            assert_allclose(ours, theirs.encode(TEXTS, batch_size=1, **asked), atol=2e-4)


@pytest.mark.parametrize("seed", range(9))
def test_our_scores_are_theirs(tmp_path, seed):
    draw = random.Random(seed)
    folder = write_base(tmp_path / "base", FAMILIES[seed % 4], draw, scores=True)
    if seed % 3:  # or else as the older versions saved it, with transformers' files alone
        activation = draw.choice([None, torch.nn.Identity()])
        length = draw.choice([None, 51])
        model = CrossEncoder(
            folder, max_length=length, activation_fn=activation, **draw_prompts(draw)
        )
        folder = save(model, tmp_path)
    else:
        (tmp_path / "base/chat_template.jinja").unlink(missing_ok=True)
    theirs = CrossEncoder(str(folder), device="cpu")
    pairs = [(query, document) for query in TEXTS[::2] for document in [*TEXTS, "a " * 200]]
    with run(folder) as engine:
        for asked in ASKED if seed % 3 else ASKED[-2:]:
            prompts = [{"prompt": query, "text_pair": document} for query, document in pairs]
            ours = [score for [score] in pool(engine, prompts, task="score", **asked)]
            assert_allclose(ours, theirs.predict(pairs, batch_size=1, **asked), atol=2e-4)


def test_a_last_token_embedder_pools_the_eos_that_its_tokenizer_config_adds(tmp_path):
    """Only tokenizer_config.json says so in the folders that transformers 4 saved."""
    base = write_base(tmp_path / "base", "llama", random.Random(0))
    TokenizersBackend(
        tokenizer_object=sentencepiece(), bos_token="<s>", eos_token="</s>", pad_token="</s>"
    ).save_pretrained(base)
    (tmp_path / "base/chat_template.jinja").unlink(missing_ok=True)
    theirs = SentenceTransformer(modules=[Transformer(base), st.Pooling(64, "lasttoken")])
    folder = save(theirs, tmp_path)
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, add_eos_token=True)
    with run(folder) as engine:
        [ours] = pool(engine, ["the cat"])
    ids = [*sentencepiece().encode("the cat").ids, EOS]
    expected = theirs[0].model(torch.tensor([ids])).last_hidden_state[0, -1].detach()
    assert_allclose(ours, expected, atol=2e-4)


def test_a_saved_model_lowercases_as_it_did_before_it_was_saved(tmp_path):
    """transformers 5 rebuilds a BERT's normalizer as it loads, and loses that step of the file."""
    base = write_tiny_encoder(tmp_path / "base", num_hidden_layers=1)
    BertTokenizer(wordpiece().get_vocab(), do_lower_case=False).save_pretrained(base)
    theirs = SentenceTransformer(modules=after(do_lower_case=True)(str(base)))
    with run(save(theirs, tmp_path)) as engine:
        assert_allclose(pool(engine, TEXTS), theirs.encode(TEXTS), atol=2e-4)


def test_a_prompt_that_leaves_nothing_to_pool_is_refused(tmp_path):
    base = write_base(tmp_path / "base", "bert", random.Random(0))
    modules = [Transformer(base), st.Pooling(48, include_prompt=False)]
    with (
        run(save(SentenceTransformer(modules=modules), tmp_path)) as engine,
        pytest.raises(InvalidRequestError, match="4 tokens of its prompt"),
    ):
        pool(engine, ["here"], prompt="the cat sat ", truncate_prompt_tokens=4)


def after(*modules, **options):
    return lambda base: [Transformer(base, **options), st.Pooling(48), *modules]


HIDDEN = {"text": {"method": "forward", "method_output_name": ["hidden_states", 0]}}


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        (after(st.LayerNorm(48)), "Pooling, LayerNorm"),
        (after(Normalize(), Dense(48, 8)), "Normalize, Dense"),
        (after(Normalize("token_embeddings")), "module_input_name"),
        (after(Dense(48, 8, activation_function=torch.nn.GELU())), "GELU"),
        (after(Dense(48, 48, use_residual=True)), "use_residual"),
        (after(processing_kwargs={"text": {"add_special_tokens": False}}), "processing_kwargs"),
        (after(modality_config=HIDDEN, module_output_name="token_embeddings"), "method_output"),
        (lambda base: [Transformer(base), st.CNN(48), st.Pooling(768)], "CNN"),
        (lambda _: [st.StaticEmbedding(wordpiece(), embedding_dim=8)], "is .*StaticEmbedding"),
        (lambda base: [Router({"a": after()(base)}, default_route="a")], "is .*Router"),
    ],
)
def test_other_modules_and_settings_are_refused_by_name(tmp_path, modules, cause):
    base = write_base(tmp_path / "base", "bert", random.Random(0))
    with pytest.raises(ConfigError, match=cause):
        Model(save(SentenceTransformer(modules=modules(base)), tmp_path))


def move_transformer(folder):
    (folder / "0_Transformer").mkdir()
    (folder / "config.json").rename(folder / "0_Transformer/config.json")
    first, *others = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"path": "0_Transformer"}, *others]))


def editing(name, **settings):
    return lambda folder: edit_json(folder / name, **settings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (move_transformer, "in '0_Transformer', and it must be a Transformer in the model's own"),
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "Pickled weights"),
        (lambda folder: (folder / "adapter_config.json").touch(), "would apply the adapter"),
        (editing("sentence_bert_config.json", config_args={"is_causal": False}), "sets is_causal"),
        (editing("config_sentence_transformers.json", default_prompt_name="x"), "not in prompts"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, change, cause):
    text = Transformer(write_base(tmp_path / "base", "mistral", random.Random(0)))
    folder = save(SentenceTransformer(modules=[text, st.Pooling(64), Dense(64, 8)]), tmp_path)
    change(folder)
    with pytest.raises(ConfigError, match=cause):
        Model(folder)
