"""By default, LangChain sends the token ids of OpenAI's tokenizer in place of its texts."""

from importlib.resources import files

import pytest
from conftest import serve
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

TEXTS = [
    "The lower road was under water, and the carts had to go round by the quarry.",
    "Le fleuve est rentré dans son lit. 河水退了。🌊",
    "def level(rain):\n    return sum(rain) / 100\n",
    "Canberra",
]


@pytest.fixture(scope="module")
def embedder():
    with serve("--pooling", "mean", name="text-embedding-ada-002") as client:
        yield client


@pytest.fixture
def langchain(embedder, monkeypatch):
    # tiktoken would download its vocabulary, of which LiteLLM's package has a copy.
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(files("litellm") / "litellm_core_utils/tokenizers"))
    monkeypatch.setenv("OPENAI_API_BASE", f"{embedder.address}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    return OpenAIEmbeddings()


def of_input(client, value):
    answer = client.embeddings.create(model="text-embedding-ada-002", input=value)
    return [item.embedding for item in answer.data]


def test_langchains_defaults_give_the_embeddings_of_the_texts(embedder, langchain):
    expected = of_input(embedder, TEXTS)
    assert langchain.embed_documents(TEXTS) == expected
    assert [langchain.embed_query(text) for text in TEXTS] == expected


def test_a_vector_store_finds_the_document_of_a_query(langchain):
    store = InMemoryVectorStore.from_texts(TEXTS, langchain)
    (found,) = store.similarity_search("def depth(snow):\n    return max(snow) * 2\n", k=1)
    assert found.page_content == TEXTS[2]


def test_the_models_own_ids_from_the_same_sdk_are_not_taken_for_openais(embedder):
    def tokenize(text):
        return embedder.post(f"{embedder.address}/tokenize", body={"prompt": text}, cast_to=object)["tokens"]

    assert of_input(embedder, [tokenize(text) for text in TEXTS]) == of_input(embedder, TEXTS)
