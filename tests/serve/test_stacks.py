"""The server under lm-eval, and under Ray Serve. Each takes a minute to install, so only the soak tier has them."""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from llm.samples import SMOL
from serve.running import HELLO, Server, serving

import wootz as wz
from wootz.core import cache

pytestmark = pytest.mark.soak
QUESTIONS, EXAMPLES = Path(__file__).with_name("questions.jsonl"), Path(__file__).parents[2] / "examples"
RAY = """
import sys
import ray, ray_serve
from ray import serve

def stay_on_loopback():  # each replica would listen on all addresses, and Ray has no setting for that
    from ray.serve._private import replica
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")

options = {"runtime_env": {"worker_process_setup_hook": stay_on_loopback}, "_temp_dir": sys.argv[3]}
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**27, **options)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
serve.run(ray_serve.replicas({"model": sys.argv[1], "count": "2"}))
print("ready", flush=True)
sys.stdin.read()
serve.shutdown()
ray.shutdown()
"""


def test_lm_eval_gives_the_scores_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    from lm_eval.tasks import TaskManager

    questions = datasets.Dataset.from_json(str(QUESTIONS), cache_dir=str(tmp_path))
    common = {"custom_dataset": lambda **_: {"test": questions}, "test_split": "test", "doc_to_text": "question"}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": " {{ choices[answer] }}"}
    write["generation_kwargs"] = {"until": [".", ",", "\n"], "max_gen_toks": 5, "do_sample": False}

    def evaluate(kind, **arguments):
        tasks = [common | choose | {"metric_list": [{"metric": "acc"}]}, common | write]
        manager = TaskManager(include_defaults=False)
        run = lm_eval.simple_evaluate(kind, arguments, tasks, batch_size=4, task_manager=manager, bootstrap_iters=0)
        scores = {
            name: run["results"][name][key] for name, key in (("choose", "acc,none"), ("write", "exact_match,none"))
        }
        return scores, *([sample["filtered_resps"] for sample in run["samples"][name]] for name in scores)

    with serving(wz.llm.load(SMOL, kv_dtype="float32")) as server:
        scores, likelihoods, texts = evaluate("local-completions", model=SMOL, base_url=f"{server.url}/completions")
    expected = evaluate("hf", pretrained=SMOL, dtype="float32", device="cpu")
    print(scores, np.abs(np.subtract(likelihoods, expected[1])).max())
    assert (scores, texts) == (expected[0], expected[2])
    assert 0 < scores["choose"] < 1
    np.testing.assert_allclose(likelihoods, expected[1], atol=1e-3)  # each with whether it is the greedy text


def test_two_replicas_under_ray_serve(tiny_folder, tmp_path_factory):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    # Even with usage statistics off, Ray asks the clouds' metadata addresses where it is, unless it finds this file.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(home), "WOOTZ_CACHE_DIR": str(cache.folder()), "WOOTZ_API_KEY": "sesame"}
    variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the last: only loopback
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server, pipes = Server(port, "sesame"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def answer(seed):
        chunks = server.chat(seed=seed, max_tokens=30, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with (
        tempfile.TemporaryDirectory() as sockets,  # their paths have to be short
        subprocess.Popen(
            [sys.executable, "-c", RAY, tiny_folder, str(port), sockets],
            cwd=EXAMPLES,
            env=os.environ | variables,
            **pipes,
        ) as ray,
        ThreadPoolExecutor(8) as pool,
    ):
        assert b"ready\n" in ray.stdout
        alone = wz.llm.load(tiny_folder)
        assert list(pool.map(answer, range(32))) == [alone.generate(HELLO, seed=n, max_tokens=30) for n in range(32)]
        assert server.send("/v1/models", None, {"Authorization": ""})[0] == 401
        # Each look at the metrics reaches one of the replicas.
        looks = pool.map(lambda _: server.send("/metrics")[1], range(40))
        starts = {line for text in looks for line in text.splitlines() if line.startswith("wootz_requests_created")}
        assert len(starts) == 2
        ray.communicate()
    assert ray.returncode == 0
