"""`llamakv batch --ray`, on real clusters that use only loopback."""

import json
import os
import random
import shutil
import socket
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import ray
from click.testing import CliRunner

from llamakv.cli.main import main
from llamakv.errors import LlamaKVError
from llamakv.jobs import ray_pool
from llamakv.jobs.job import Job, JobOptions
from llamakv.jobs.local import RunSettings
from llamakv.jobs.ray_cluster import connected
from llamakv.jobs.ray_pool import PoolSize, WorkerSite, cluster_size, gpu_allowances, partition
from llamakv.jobs.resume import identify_model
from llamakv.jobs.rows import JobInput
from llamakv.jobs.sources import InputSettings, open_source
from llamakv.jobs.spec import JobSpec
from llamakv.settings import CacheSettings, ModelSettings
from tests.jobs.test_command import document_rows, flags, read_rows, start, write_rows
from tests.tiny import write_model


def requests(documents, questions, length=2000):
    rows = document_rows(documents, questions, length)
    return [(row["id"], {"prompt": row["prompt"], "max_tokens": 8}) for row in rows]


def documents_in(part):
    return {request["prompt"][:20] for _, request in part}


@pytest.mark.parametrize(("documents", "count"), [(5, 2), (8, 2), (7, 3), (40, 6)])
def test_a_document_stays_in_one_part(documents, count):
    parts = partition(requests(documents, 6), count)
    sizes = [len(documents_in(part)) for part in parts]
    assert (sum(sizes), len(parts)) == (documents, count)
    assert max(sizes) - min(sizes) <= 1


def test_a_document_is_split_only_when_that_is_faster():
    assert [len(part) for part in partition(requests(1, 400), 4)] == [100] * 4
    assert [len(part) for part in partition(requests(1, 3), 2)] == [3, 0]


def test_the_backlog_reads_lazily_and_hands_out_each_row_once(monkeypatch):
    monkeypatch.setattr(ray_pool, "WINDOW_ROWS", 20)
    rows, read, taken, chance = requests(9, 100, length=30), [], [], random.Random(0)
    waiting = ray_pool.Backlog((read.append(row) or row for row in rows), workers=3, parallel=1)
    while waiting:
        worker = chance.choice([0, 0, 0, 1, 2])
        piece = waiting.take(worker, steal=True)
        done = chance.randint(1, len(piece))
        taken += piece[:done]
        waiting.give_back(worker, piece[done:])
        assert len(read) - len(taken) <= 2 * 3 * 20
    assert sorted(taken) == rows


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install '.[ray]'" in CliRunner().invoke(main, ["batch", "--ray", "local"], input="x").stderr


def test_a_dead_address_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(LlamaKVError, match=f"no Ray cluster answers at {address}"), connected(address):
            pass


@pytest.mark.parametrize(
    "name", ["ray._private.node.Node.start_api_server", "ray._private.ray_constants.ENABLE_RAY_CLUSTER"]
)
def test_no_local_cluster_starts_if_it_cannot_be_kept_off_the_network(monkeypatch, name):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.delattr(name)
    with pytest.raises(LlamaKVError, match=f"off the network.*{name.rpartition('.')[2]}"), connected("local"):
        pass


def decoded(rows):
    return sum(row["usage"]["prompt_tokens"] - row["usage"]["prompt_tokens_details"]["cached_tokens"] for row in rows)


def without_reuse(rows):
    return [row | {"usage": row["usage"] | {"prompt_tokens_details": None}} for row in rows]


def test_two_workers_match_a_local_run_and_decode_little_more(models, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there.
    # No disk tier: sharing one would hide a bad partition, and on a cluster each node has its own.
    job = flags(models["dense"], "-n", 4, "--disk", 0, "-i", write_rows(tmp_path / "in", document_rows(13, 5)))
    assert CliRunner().invoke(main, [*job, "-o", str(tmp_path / "local")]).exit_code == 0
    with start([*job, "--ray", "local", "--workers", "2"]) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    (tmp_path / "ray").write_text(output, "utf-8")
    local, spread = read_rows(tmp_path / "local"), read_rows(tmp_path / "ray")
    assert without_reuse(spread) == without_reuse(local)
    print(f"decoded prompt tokens: {decoded(spread)} on Ray, {decoded(local)} locally")
    assert decoded(spread) <= 1.15 * decoded(local)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HOME", "LLAMAKV_CACHE_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("ray")))
        with connected("local", local_cpus=2):
            yield ray.get_runtime_context().gcs_address


@contextmanager
def running(model, identity=None, workers=2):
    settings = ModelSettings(model, context_tokens=1024, threads=1)
    engine = RunSettings(settings, CacheSettings(disk_bytes=0))
    pool = ray_pool.Pool(engine, identity or identify_model(settings), PoolSize(workers, cpus=1, gpus=0))
    try:
        pool.start()
        yield pool
    finally:
        pool.close()


def kill(worker):
    os.kill(int(worker.place.rpartition(" ")[2]), 9)


def test_the_cluster_is_private_and_has_no_api_server(cluster):
    assert cluster.startswith("127.0.0.1:")
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert "dashboard" not in ray._private.worker._global_node.all_processes
    assert (cluster_size(None, None, 0), cluster_size(2, None, 0)) == (PoolSize(1, 2, 0), PoolSize(2, 1, 0))


def test_workers_get_a_gpu_each_or_share_them(monkeypatch):
    nodes = [{"CPU": 16, "GPU": 2}, {"CPU": 8, "GPU": 1}, {"CPU": 2}]
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": each} for each in nodes])
    assert cluster_size(None, None, None) == PoolSize(3, 4, 1)
    assert cluster_size(6, 1, None) == PoolSize(6, 1, 0.5)
    assert cluster_size(None, None, 0) == PoolSize(3, 2, 0)
    del nodes[:2]
    assert cluster_size(None, None, None) == PoolSize(1, 2, 0)


def test_workers_on_one_gpu_divide_its_free_memory():
    places = [("a", ["0"]), ("a", ["0"]), ("a", ["1"]), ("mac", []), ("mac", []), ("b", ["0"])]
    sites = [WorkerSite(host, 1, gpus, {"GPU": 1200}) for host, gpus in places]

    def allowances(gpus):
        return [gpu_allowances(site, sites, gpus).get("GPU") for site in sites]

    assert allowances(0) == [600, 600, None, 600, 600, None]
    assert allowances(0.25) == [300] * 6
    seeing_both = [WorkerSite("a", 1, [card], {"first": 1200, "second": 800}) for card in "01"]
    assert gpu_allowances(seeing_both[0], seeing_both, 1) == {"first": 600, "second": 400}


def test_killing_a_worker_loses_and_doubles_no_row(cluster, models, tmp_path, caplog):
    rows = document_rows(12, 8, length=100)
    write_rows(tmp_path / "in", rows)
    seen = Counter()

    @contextmanager
    def engine():
        with running(models["dense"]) as pool:

            def run(requests):
                for index, result in pool.run(requests):
                    seen[index] += 1
                    if seen.total() == 20:
                        kill(max(pool._workers, key=lambda worker: len(worker.rows)))
                    yield index, result

            yield run

    with open_source([tmp_path / "in"], [], InputSettings()) as lines:
        options = JobOptions([tmp_path / "in"], tmp_path / "out", JobSpec(max_tokens=4, temperature=0))
        Job(options, JobInput(lines, options.spec), identify_model(ModelSettings(models["dense"]))).run(engine())
    assert "lost Ray worker" in caplog.text
    assert seen == Counter(range(len(rows)))
    local = flags(models["dense"], "-n", 4, "-i", tmp_path / "in", "-o", tmp_path / "local")
    assert CliRunner().invoke(main, local).exit_code == 0
    assert without_reuse(read_rows(tmp_path / "out")) == without_reuse(read_rows(tmp_path / "local"))


def test_news_of_lost_workers_stays_out_of_the_answers(cluster, models, tmp_path):
    # Far more output than a pipe holds, so the job cannot end before the kill.
    rows = [{"prompt": f"{number:03}", "padding": "x" * 10_000} for number in range(100)]
    job = flags(models["dense"], "-n", 2, "-i", write_rows(tmp_path / "in", rows), "--ray", cluster)
    with start(job) as process:
        lines = [process.stdout.readline()]
        (pid,) = [actor["Pid"] for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]
        os.kill(pid, 9)
        lines += process.stdout
        errors = process.stderr.read()
    assert (process.returncode, f"pid {pid}" in errors) == (0, True), errors
    assert [json.loads(line)["prompt"] for line in lines] == [row["prompt"] for row in rows]


def test_a_worker_with_another_model_or_none_is_refused_by_name(cluster, models, tmp_path):
    model = tmp_path / "model.gguf"
    shutil.copy(models["dense"], model)
    identity = identify_model(ModelSettings(model))
    named = rf"Ray worker 1 \({socket.gethostname()}, pid \d+\) was refused: .*model\.gguf"
    with running(model, identity, workers=1) as pool:
        model.unlink()
        write_model(model, seed=1)
        kill(pool._workers[0])
        with pytest.raises(LlamaKVError, match=f"no worker is left.*{named} differs"):
            list(pool.run(requests(1, 2, length=10)))
    model.unlink()
    with pytest.raises(LlamaKVError, match=named), running(model, identity, workers=1):
        pass


def test_workers_that_do_not_fit_are_reported(cluster, models, monkeypatch):
    monkeypatch.setattr(ray_pool, "PLACEMENT_SECONDS", 0.1)
    with pytest.raises(LlamaKVError, match=r"no room.*lower --workers"), running(models["dense"], workers=3):
        pass


def test_a_job_begun_locally_resumes_on_a_running_cluster(cluster, models, tmp_path):
    rows = document_rows(3, 3, length=50)
    job = flags(models["dense"], "-n", 2, "-i", write_rows(tmp_path / "in", rows), "-o", tmp_path / "out")
    assert CliRunner().invoke(main, [*job, "--limit", "4"]).exit_code == 0
    with start([*job, "--ray", cluster]) as process:
        _, errors = process.communicate()
    assert "5 answered, 4 kept" in errors
    assert [row["id"] for row in read_rows(tmp_path / "out")] == list(range(9))


def test_questions_equal_rows_and_calibration_match_a_local_run(cluster, models, tmp_path):
    rows = [{"body": row["prompt"]} for row in document_rows(12, 1, length=60)]
    source = write_rows(tmp_path / "in", [*rows, {"body": ""}, *rows[6:9]])
    job = ["-i", source, "-n", 3, "--template", "{body}", "--ask", "topic=Which?", "--labels", "topic=a,b"]
    job += ["--ask", "summary=Sum up.", "--calibrate"]
    for name, more in (("local", []), ("ray", ["--limit", 5])):
        result = CliRunner().invoke(main, flags(models["dense"], *job, "-o", tmp_path / name, *more))
        assert result.exit_code == 0, result.output
    with start(flags(models["dense"], *job, "-o", tmp_path / "ray", "--ray", cluster)) as process:
        _, errors = process.communicate()
    assert "10 answered, 5 kept from an earlier run, 1 empty" in errors
    for here, there in zip(read_rows(tmp_path / "local"), read_rows(tmp_path / "ray"), strict=True):
        assert there["summary"] == here["summary"]
        assert there["topic_probabilities"] == pytest.approx(here["topic_probabilities"], abs=0.01)
