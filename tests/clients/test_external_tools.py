"""Runs lm-evaluation-harness, guidellm and schemathesis unmodified against the server, and a short soak test."""

import json
import subprocess
import sys

import pytest
from conftest import BINARY, MODEL, ROOT, TEMPLATE, TINY_MODEL, serve, tool

FACTS = [
    ("The capital of France is", "Paris", "Rome"),
    ("Water freezes at zero degrees", "Celsius", "Kelvin"),
    ("A spider has", "eight legs", "six legs"),
    ("The largest planet is", "Jupiter", "Mars"),
    ("Seven times eight is", "fifty-six", "fifty-four"),
    ("The capital of Australia is", "Canberra", "Sydney"),
    ("Bees make", "honey", "silk"),
    ("The longest river in Europe is the", "Volga", "Danube"),
]


def test_lm_eval_scores_as_with_transformers(client, tmp_path):
    rows = [{"text": text, "choices": choices} for text, *choices in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": "facts.jsonl"}, "test_split": "train"}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 2, "do_sample": False},
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(data | task | {"task": name, "doc_to_text": "text"}))

    def evaluate(model, arguments):
        command = [tool("lm_eval"), "run", "--model", model, "--model_args", arguments, "--device", "cpu"]
        command += ["--include_path", ".", "--tasks", "pick,write", "--log_samples", "--output_path", model]
        subprocess.run(command, cwd=tmp_path, check=True)
        [results], [samples] = (list((tmp_path / model).rglob(name)) for name in ["results_*", "samples_pick_*"])
        scores = json.loads(results.read_text())["results"]
        answers = [answer for line in samples.read_text().splitlines() for answer in json.loads(line)["filtered_resps"]]
        return [scores["pick"]["acc,none"], scores["write"]["exact_match,none"]], [float(a[0]) for a in answers]

    scores, logprobs = evaluate(
        "local-completions", f"model=test,tokenizer={MODEL},base_url={client.base_url}completions"
    )
    their_scores, their_logprobs = evaluate("hf", f"pretrained={MODEL},dtype=float32")
    print(scores, their_scores, max(abs(a - b) for a, b in zip(logprobs, their_logprobs, strict=True)))
    assert scores == their_scores and min(scores) > 0
    assert len(logprobs) == 2 * len(FACTS) and logprobs == pytest.approx(their_logprobs, abs=0.15)


def test_guidellm_completes_a_streaming_run(client, tmp_path, monkeypatch):
    # guidellm loses its last result if its poll times out just as the run ends. A long interval makes that rare.
    monkeypatch.setenv("GUIDELLM__MP_POLL_INTERVAL", "2")
    command = [tool("guidellm"), "run", "--backend", f"kind=openai_http,target={client.address}", "--disable-progress"]
    command += ["--tokenizer", f"kind=huggingface_auto,model={MODEL}", "--profile", "kind=concurrent,streams=4"]
    command += [
        "--data",
        "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "--output",
        "kind=json,path=run.json",
    ]
    subprocess.run([*command, "--constraint", "kind=max_requests,count=12"], cwd=tmp_path, check=True)
    metrics = json.loads((tmp_path / "run.json").read_text())["benchmarks"][0]["metrics"]
    assert metrics["request_totals"] == {"successful": 12, "errored": 0, "incomplete": 0, "total": 12}
    assert metrics["output_token_count"]["successful"]["mean"] == 16
    assert metrics["inter_token_latency_ms"]["successful"]["mean"] > 0


def test_schemathesis_finds_no_server_error_and_no_schema_violation(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("[rerank]\nframe = '{query}{document}'\nyes_token = 'a'\nno_token = 'b'")
    with serve("--config", config, "--max-model-len", "128", "--chat-template", TEMPLATE, model=TINY_MODEL) as client:
        command = [tool("schemathesis"), "run", f"{client.address}/openapi.json", "--phases", "fuzzing"]
        command += ["--checks", "not_a_server_error,response_schema_conformance,content_type_conformance"]
        command += ["--max-examples", "25", "--seed", "1", "--suppress-health-check", "all"]
        subprocess.run(command, cwd=tmp_path, check=True)


def test_a_short_soak():
    subprocess.run([sys.executable, ROOT / "scripts/soak.py", "--binary", BINARY, "--seconds", "45"], check=True)
