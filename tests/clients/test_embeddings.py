"""Embeddings and classifiers on trained weights, against sentence-transformers and transformers."""

from contextlib import contextmanager
from tempfile import TemporaryDirectory

import pytest
import torch
from conftest import MODEL, serve
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModelForSequenceClassification, AutoTokenizer

DTYPES = [torch.float32, torch.bfloat16]
QUERY = "Why were the carts late?"
TEXTS = [
    "The lower road was under water, and the carts had to go round by the quarry.",
    "Photosynthesis converts light into chemical energy.",
    "Le fleuve est rentré dans son lit au bout d'une semaine.",
    "def level(rain):\n    return sum(rain) / 100\n",
    "  In 1927 the gauge read 4.2 metres.",
    "Canberra",
    "Nobody wanted to lose the pond.",
    (
        "An old engineer, who had built the first bridge and watched the second one fall, said that the mill would hold if "
        "the sluices were opened at once. The river rose for three more days before anyone in the valley thought to move "
        "the grain, and the harvest that followed was the best in memory."
    ),
]
LABELS = ["weather", "science", "code", "other"]


def assert_as_accurate_as_bf16(what, ours, exact, bf16):
    ours = torch.tensor(ours)
    assert ours.shape == exact.shape
    error, their_error = (ours - exact).abs().mean().item(), (bf16.float() - exact).abs().mean().item()
    print(f"{what}: {error:.5f} against {their_error:.5f}, ratio {error / their_error:.2f}")
    assert error <= their_error


def save_embedder(folder, mode):
    transformer = Transformer(MODEL)
    width = transformer.get_embedding_dimension()
    if mode == "lasttoken":
        # The tokenizer has a chat template, so by default the library renders each text as a user's message.
        assert "message" in transformer.modality_config
        modules = [Pooling(width, mode), Normalize()]
    else:
        del transformer.modality_config["message"]
        modules = [Pooling(width, mode, include_prompt=False)]
    model = SentenceTransformer(modules=[transformer, *modules], prompts={"query": "Find a passage that answers:\n"})
    model.save(folder, create_model_card=False)


@pytest.fixture(scope="module", params=["lasttoken", "mean"])
def embedder(request):
    """A client, with the model's folder and the library's models in f32 and bf16."""
    with TemporaryDirectory() as folder:
        save_embedder(folder, request.param)
        with serve(model=folder) as client:
            client.folder = folder
            client.references = [SentenceTransformer(folder, model_kwargs={"dtype": dtype}) for dtype in DTYPES]
            yield client


def embed(client, texts, **options):
    return [item.embedding for item in client.embeddings.create(model="test", input=texts, **options).data]


@pytest.mark.parametrize("prompt_name", [None, "query"])
def test_embeddings_are_as_accurate_as_sentence_transformers_bf16(embedder, prompt_name):
    options = {"prompt_name": prompt_name} if prompt_name else {}
    theirs = [model.encode(TEXTS, batch_size=1, convert_to_tensor=True, **options) for model in embedder.references]
    assert_as_accurate_as_bf16("embeddings", embed(embedder, TEXTS, extra_body=options), *theirs)


def test_dimensions_truncate_and_keep_a_normalised_model_normalised(embedder):
    options = {"truncate_dim": 64, "normalize_embeddings": isinstance(embedder.references[0][-1], Normalize)}
    theirs = [model.encode(TEXTS[:3], convert_to_tensor=True, **options) for model in embedder.references]
    assert_as_accurate_as_bf16("64 dimensions", embed(embedder, TEXTS[:3], dimensions=64), *theirs)


def test_the_sdks_default_encoding_gives_the_same_values_as_floats(embedder):
    answer = embedder.embeddings.create(model="test", input=TEXTS)
    assert (answer.object, answer.model) == ("list", "test")
    assert [(item.object, item.index) for item in answer.data] == [("embedding", at) for at in range(len(TEXTS))]
    tokens = embedder.references[0].preprocess(TEXTS)["attention_mask"].sum().item()
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)
    floats = embed(embedder, TEXTS, encoding_format="float")
    assert torch.tensor([item.embedding for item in answer.data]).equal(torch.tensor(floats))


def test_an_embedding_has_the_same_bits_alone_in_a_batch_and_when_repeated(embedder):
    alone = [embed(embedder, text)[0] for text in TEXTS]
    # A new server has nothing cached, and its small steps split the batch's texts.
    with serve("--max-num-batched-tokens", "32", model=embedder.folder) as client:
        assert embed(client, TEXTS) == alone
        assert embed(client, TEXTS[::-1]) == alone[::-1]


@contextmanager
def saved_classifier(labels):
    """Yields a folder with SmolLM2 and a random head."""
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        AutoModelForSequenceClassification.from_pretrained(MODEL, id2label=dict(enumerate(labels))).save_pretrained(
            folder
        )
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        yield folder


def post(client, path, **body):
    return client.post(client.address + path, body={"model": "test"} | body, cast_to=object)


@torch.no_grad()
def test_a_classifier_is_as_accurate_as_transformers_bf16():
    with saved_classifier(LABELS) as folder, serve(model=folder) as client:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        texts = [*TEXTS, TEXTS[0] + tokenizer.pad_token]
        models = [AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype) for dtype in DTYPES]
        inputs = [tokenizer(text, return_tensors="pt") for text in texts]
        exact, bf16 = (torch.cat([model(**each).logits for each in inputs]) for model in models)

        alone = [post(client, "/classify", input=text, use_activation=False)["data"][0]["probs"] for text in texts]
        batch = post(client, "/classify", input=texts, use_activation=False)["data"]
        activated = post(client, "/classify", input=texts)["data"]
    assert_as_accurate_as_bf16("classifier", alone, exact, bf16)
    assert [item["probs"] for item in batch] == alone
    torch.testing.assert_close(torch.tensor([item["probs"] for item in activated]), torch.tensor(alone).softmax(-1))
    expected = [(at, LABELS[best], len(LABELS)) for at, best in enumerate(torch.tensor(alone).argmax(-1))]
    assert [(item["index"], item["label"], item["num_classes"]) for item in activated] == expected


def test_a_reranker_with_one_label_is_as_accurate_as_a_cross_encoder_in_bf16():
    # Each pair gives one number, so it takes many for the mean error to be steady.
    documents = [text[:length] for text in TEXTS[:6] for length in (7, None)]
    with saved_classifier(["relevance"]) as source, TemporaryDirectory() as folder:
        CrossEncoder(source).save(folder, create_model_card=False)
        models = [CrossEncoder(folder, model_kwargs={"dtype": dtype}) for dtype in DTYPES]
        options = {"activation_fn": torch.nn.Identity(), "convert_to_tensor": True, "batch_size": 1}
        theirs = [model.predict([(QUERY, document) for document in documents], **options) for model in models]
        with serve(model=folder) as client:
            results = post(client, "/v1/rerank", query=QUERY, documents=documents)["results"]
    logits = [result["logit"] for result in results]
    assert logits == sorted(logits, reverse=True)
    scores = torch.tensor([result["relevance_score"] for result in results])
    torch.testing.assert_close(scores, torch.tensor(logits).sigmoid())
    results.sort(key=lambda result: result["index"])
    assert_as_accurate_as_bf16("reranker", [result["logit"] for result in results], *theirs)
