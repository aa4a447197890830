"""Runs the manual's commands and requests, and compares what they print with the answers that it shows."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from conftest import MODEL, ROOT, TEMPLATE
from manual import PAGES, Reader, matches, output_matches, read_blocks
from peft import LoraConfig, get_peft_model
from test_agents import OFFLINE
from transformers import AutoModelForCausalLM

FIXTURES = ROOT / "tests/fixtures"
GGUF = f"{FIXTURES}/gguf/qwen3.gguf"
# The blocks that contain one of these texts are only checked for their syntax.
NOT_RUN = {
    "cargo ": "it builds, and CI has built this binary and run these tests",
    "maturin": "it builds",
    "docker ": "it needs Docker",
    "kubectl ": "it needs a cluster",
    "systemctl ": "it needs systemd",
    "gpu-report": "it needs a GPU",
    "python train.py": "it needs slime and a GPU",
    "ollama:": "it needs a model that Ollama has pulled",
    "SCONCE_AGENT_MODEL": "it takes many minutes",
    "model_provider": "it is Codex's config, which test_codex.py has too",
}
# These models cannot be downloaded everywhere. Each text is replaced in the commands, and the rest runs as it is.
STAND_INS = {
    "Qwen/Qwen3-0.6B": MODEL,
    "Qwen/Qwen2.5-Coder-1.5B": "infill-model",
    "-hf Qwen/Qwen3-4B-GGUF:Q4_K_M": f"-m {GGUF}",
    "Qwen3-4B-Q4_K_M.gguf": GGUF,
    "path/to/classifier": f"{FIXTURES}/classifier/three-labels --chat-template {TEMPLATE}",
    "serve --config configs/qwen3-embedding.toml": f"serve {MODEL} --pooling last --config configs/qwen3-embedding.toml",
    "serve --config configs/qwen3-reranker.toml": f"serve {MODEL} --config configs/qwen3-reranker.toml",
    "serve --config configs/prism-reranker.toml": f"serve {MODEL} --max-model-len 8k --config configs/prism-reranker.toml",
}


def write_adapter(folder):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config)
    model.save_pretrained(folder, save_embedding_layers=False)


def write_infill_model(folder):
    subprocess.run(
        [sys.executable, "-c", f"import tiny_checkpoint as t; t.write('qwen3', t.Path('{folder}'), 1024, 512)"],
        cwd=ROOT / "scripts",
        check=True,
    )


# Files that the manual takes for granted.
FILES = {
    "adapters/sql": write_adapter,
    "infill-model": write_infill_model,
    "notes.txt": lambda path: path.write_text("The meeting has moved to Friday.\n"),
}


def with_stand_ins(code):
    for text, stand_in in STAND_INS.items():
        code = code.replace(text, stand_in)
    return code


@pytest.mark.parametrize("page", [page for page in PAGES if read_blocks(page)], ids=lambda page: page.stem)
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path):
    reader, wrong = Reader(tmp_path), []
    try:
        for block in read_blocks(page):
            if any(text in block.code for text in NOT_RUN):
                assert block.output is None, f"{block.place} shows an answer that nothing checks"
                if block.language == "sh":
                    subprocess.run(["bash", "-n", "-c", block.code], check=True)
                continue
            code = with_stand_ins(block.code)
            for name, write in FILES.items():
                if name in code and not (tmp_path / name).exists():
                    write(tmp_path / name)
            print("running", block.place)
            with mock.patch.dict(os.environ, OFFLINE):
                output = reader.run(block.language, code, fails=block.shows_an_error())
            if block.output is not None and not output_matches(block.output, output):
                wrong.append(f"{block.place} prints\n{output}\nbut the page shows\n{block.output}")
    finally:
        reader.close()
    assert not wrong, "\n".join(wrong)


def test_the_readmes_requests_work_through_a_gateway(tmp_path):
    _, server, curl, python, _ = read_blocks(ROOT / "README.md")
    reader = Reader(tmp_path)
    try:
        reader.run("sh", server.code.replace("sconce serve", "sconce serve --port 8001"))
        flags = "--host 127.0.0.1 --port 8000 --prometheus-host 127.0.0.1 --disable-tokenizer-autoload"
        reader.run("sh", f"smg launch --worker-urls http://127.0.0.1:8001 {flags}\n")
        assert python.output.strip() in reader.run("sh", curl.code)
        assert output_matches(python.output, reader.run("python", python.code))
    finally:
        reader.close()


def test_every_exception_is_still_needed():
    code = "".join(block.code for page in PAGES for block in read_blocks(page))
    assert [text for text in NOT_RUN | STAND_INS if text not in code] == []


def test_a_changed_answer_does_not_match():
    shown = {"text": "Paris …", "scores": [0.125, 2]}
    assert matches(shown, {"text": "Paris is big", "scores": [0.1254, 2], "more": 1})
    for change in [{"text": "Rome is big"}, {"scores": [0.126, 2]}, {"scores": [0.125]}, {"scores": [0.125, 3]}]:
        assert not matches(shown, {"text": "Paris is big", "scores": [0.125, 2]} | change)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
