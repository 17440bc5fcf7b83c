"""`--ray local`, through the command line, since Ray changes the process that starts it."""

import ipaddress
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

import infopt
from infopt.errors import UsageError
from infopt.serve.ray import Allocation, _allocate
from infopt.support.cpus import usable_cpus
from tests.serve.api.servers import command, served_by_command, wait_until
from tests.tiny_encoders import texts_of

REPLICAS = min(usable_cpus(), 2)
FLAGS = ("--ray", "local", "--replicas", REPLICAS, "--threads", 1)


def test_replicas_serve_from_their_own_build_and_on_loopback_alone(artifact, model, tmp_path, monkeypatch):
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path))  # Another test leaves a build of this artifact in the cache.
    with served_by_command(artifact, *FLAGS) as (process, api):

        def complete(prompt):
            return api.client.completions.create(model="tiny", prompt=prompt, max_tokens=20).choices[0].text

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(complete, "abcdefgh")) == [out.text for out in model.generate_batch([*"abcdefgh"], 20)]
        with pytest.raises(openai.BadRequestError, match="has 300 tokens"):
            complete([5] * 300)
        assert json.loads(api.ask("/tokenize", {"prompt": "ab"})[1])["tokens"] == model.engine.request("ab").tokens
        assert json.loads(api.ask("/v1/completions", {"prompt": "a", "regex": "yes"})[1])["choices"][0]["text"] == "yes"
        assert api.metric("replicas") == REPLICAS
        assert list(tmp_path.glob("builds/*/build/tvm/build.json"))

        family = psutil.Process(process.pid).children(recursive=True)
        hosts = {ipaddress.ip_address(x.laddr.ip) for child in family for x in child.net_connections("tcp")}
        assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
        assert not any("dashboard.py" in " ".join(child.cmdline()) for child in family)

        long = {"prompt": "Hi", "n": 64, "max_tokens": 250, "ignore_eos": True, "stream": True}
        api.send("/v1/completions", long).getresponse().close()
        wait_until(lambda: api.metric("requests_total", status="499") == 1 and api.metric("running") == 0)
        response = api.send("/v1/completions", long | {"n": 8}).getresponse()
        process.terminate()
        assert response.read().count(b'"finish_reason": "length"') == 8 and process.wait(120) == 0
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in family))


def test_a_job_on_ray_data_gives_what_generate_gives(artifact, model, tmp_path):
    prompts = [f"{number % 5} {number}" for number in range(300)]
    (tmp_path / "in.jsonl").write_text("\n".join([*map(json.dumps, prompts), "{"]))
    process = command(
        "batch", artifact, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--max-new-tokens", 6, *FLAGS
    )
    assert "301 rows" in process.communicate(timeout=600)[0] and process.returncode == 0
    *found, last = map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())
    assert [row["text"] for row in found] == [out.text for out in model.generate_batch(prompts, 6)]
    assert last["error"]["code"] == "invalid_json"


def test_embeddings_made_on_ray_keep_their_order(embedder, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(texts := texts_of(*[3] * 1300)))
    process = command("embed", embedder, tmp_path / "in.txt", "-o", tmp_path / "out.npy", *FLAGS)
    assert "1,300 embeddings" in process.communicate(timeout=600)[0]
    assert np.array_equal(np.load(tmp_path / "out.npy"), infopt.load(embedder).embed(texts))


def test_replicas_share_out_the_nodes():
    nodes = [{}, {"CPU": 8}, {"CPU": 16, "GPU": 1}]
    assert _allocate(nodes, None, None, 0, False) == Allocation(2, 8, 0, False)
    assert _allocate(nodes, 4, None, 0, False) == Allocation(4, 4, 0, False)
    assert _allocate(nodes, None, None, 1, False) == Allocation(1, 16, 1, False)
    with pytest.raises(UsageError, match="room for 3 of 4"):
        _allocate(nodes, 4, 8, 0, True)
