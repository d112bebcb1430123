"""Pushing, pulling, listing and removing pins, and the settings that a remote needs."""

import itertools
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from shutil import which

import pytest
from click.testing import CliRunner

import llamakv
from llamakv.cache.prefix.packer import Calibration, remember
from llamakv.cache.remote.bucket import Bucket
from llamakv.cli.main import main
from tests.helpers.serving import serving
from tests.helpers.support import assert_right, cached, chat_messages, plain, random_text, random_tokens
from tests.helpers.web import serving_folder
from tests.remote.support import DOCUMENT, FAMILIES, QUESTION, ask_elsewhere, objects_in, pushed


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result


OTHER = DOCUMENT[:600] + random_tokens(9, 200)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pulled_pin_hits_without_the_remote_and_can_be_pushed_on(models, folder, tmp_path, family):
    moved = pushed(models[family], folder)
    assert moved.moved_blocks == moved.blocks
    assert llamakv.Remote(folder).push("handbook").moved_blocks == 0
    ask_elsewhere(models[family], "", tmp_path / "a", DOCUMENT[:100] + random_tokens(2, 50))
    with serving_folder(folder) as web:
        remote = llamakv.Remote(web.url, tmp_path / "a")
        assert [(pin.name, pin.tokens, pin.models) for pin in remote.pins()] == [("handbook", 700, [f"{family}.gguf"])]
        assert remote.pull("handbook").moved_blocks > 0
        assert remote.pull("handbook").moved_blocks == 0
    llamakv.CacheDirectory(tmp_path / "a").clear()
    assert ask_elsewhere(models[family], "", tmp_path / "a").cached_tokens == 700
    llamakv.Remote(tmp_path / "second", tmp_path / "a").push("handbook")
    assert ask_elsewhere(models[family], tmp_path / "second", tmp_path / "b").remote_tokens == 700


def test_a_new_version_sends_what_changed_and_unpin_leaves_what_others_use(models, folder, tmp_path):
    remote = llamakv.Remote(folder)
    pushed(models["dense"], folder, "first")
    alone = objects_in(folder, "pinned")
    assert pushed(models["dense"], folder, "second", OTHER)[:2] == (4, 2)
    assert pushed(models["dense"], folder, "second", DOCUMENT[:650])[:2] == (3, 1)
    assert len(objects_in(folder, "pinned")) == len(alone) + 1
    assert remote.unpin("second") == 1
    assert objects_in(folder, "pinned") == alone
    assert ask_elsewhere(models["dense"], folder, tmp_path / "a").remote_tokens == 700
    assert (remote.unpin("first"), remote.pins(), objects_in(folder)) == (3, [], [])
    with pytest.raises(llamakv.LlamaKVError, match="has no pin named 'first'; its pins are: none"):
        remote.pull("first")


def test_a_push_that_is_killed_at_any_write_shows_nothing_half_and_resumes(models, tmp_path, monkeypatch):
    with closing(cached(models["dense"])) as llm:
        llm.kv.warm(DOCUMENT, pin="handbook")
    put = Bucket.put
    for allowed in itertools.count(1):
        remote, written = llamakv.Remote(tmp_path / f"remote{allowed}"), []

        def dying_put(bucket, name, content, allowed=allowed, written=written):
            if len(written) == allowed:
                raise KeyboardInterrupt
            put(bucket, name, content)
            written.append(name)

        with monkeypatch.context() as dying:
            dying.setattr(Bucket, "put", dying_put)
            try:
                remote.push("handbook")
                break
            except KeyboardInterrupt:
                pass
        assert allowed == 1 or remote.pins() == []
        ask_elsewhere(models["dense"], tmp_path / f"remote{allowed}", tmp_path / f"cache{allowed}")
        sent = sum(name.startswith("pinned/") and not name.endswith(".index") for name in written)
        assert remote.push("handbook").moved_blocks == 3 - sent
        assert [pin.name for pin in remote.pins()] == ["handbook"]
    assert allowed > 6


def test_many_writers_lose_nothing(models, folder, tmp_path):
    prompts = {f"pin {seed}": DOCUMENT[:520] + random_tokens(seed + 10, 60) for seed in range(8)}
    with closing(cached(models["dense"])) as llm:
        for name, prompt in prompts.items():
            llm.kv.warm(prompt, pin=name)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(llamakv.Remote(folder).push, prompts))
    assert [pin.name for pin in llamakv.Remote(folder).pins()] == list(prompts)
    for name, prompt in prompts.items():
        assert ask_elsewhere(models["dense"], folder, tmp_path / name, prompt).remote_tokens == 579


def test_the_bucket_alone_shows_no_text_name_or_local_key(models, folder, tmp_path, cache_dir, monkeypatch):
    text = "the code is 7391 " + random_text(0, 400)
    run("warm", "-m", models["dense"], "-t", 1, "--system", text, "--pin", "handbook")
    llamakv.Remote(folder).push("handbook")
    everything = b"".join(str(path.relative_to(folder)).encode() + path.read_bytes() for path in objects_in(folder))
    local_keys = [path.name for path in cache_dir.rglob("*") if len(path.name) == 32]
    assert local_keys
    assert [each for each in ("7391 ", "handbook", "dense.gguf", *local_keys) if each.encode() in everything] == []
    monkeypatch.setenv("LLAMAKV_REMOTE_SECRET", "another made-up secret")
    llamakv.Remote(tmp_path / "other").push("handbook")
    assert not {path.name for path in objects_in(folder)} & {path.name for path in objects_in(tmp_path / "other")}


def test_chat_and_the_server_name_the_remote(models, folder, tmp_path, monkeypatch):
    system, flags = random_text(0, 600), ("-m", models["dense"], "-t", 1)
    run("warm", *flags, "--system", system, "--pin", "handbook")
    monkeypatch.setenv("LLAMAKV_REMOTE", str(folder))
    assert "pushed handbook: 3 of 3 blocks" in run("push", "handbook").stdout
    assert run("ls", "--remote").stdout.startswith("handbook  6")
    elsewhere = ("--cache-dir", tmp_path / "a")
    assert "from the remote)" in run("chat", *flags, *elsewhere, "--system", system, "-n", 1, "Why?").stderr
    assert "Remote     served 6" in run("stats", *elsewhere).stdout
    # The server has a process of its own, so what its past says of prefill must make it wait for the fetch.
    store = llamakv.CacheDirectory(tmp_path / "cache")._open()
    owner = llamakv.CacheDirectory().pinned_prompts()[0].identity.key
    store.transact(lambda transaction: transaction.count(owner, {"prefill_tokens": 999, "prefill_seconds": 999}))
    with serving_folder(folder, 1e7) as web, serving(tmp_path, *flags, "--remote", web.url) as server:
        with server.client.chat.completions.stream(
            model="m", messages=chat_messages(system, "Why?"), max_tokens=2
        ) as s:
            assert list(s)
        assert "from remote" in server.line_for("/v1/chat/completions 200")
    assert "with 3 blocks" in run("unpin", "--remote", "handbook").stdout
    assert "handbook" in llamakv.CacheDirectory().stats().pins


@pytest.mark.parametrize(
    ("arguments", "secret", "words"),
    [
        ("push p", None, "there is no remote; give --remote URL"),
        ("pull p --remote x", "", "needs $LLAMAKV_REMOTE_SECRET"),
        ("chat -m m.gguf --remote x Hi", "short", "of at least 16 characters"),
        ("chat -m m.gguf --remote-write Hi", None, "needs a remote"),
        ("pull p --remote ftp://127.0.0.1/x", None, "is of no known kind"),
        ("push p --remote http://name:word@127.0.0.1:1/x", None, "Error: http://127.0.0.1:1/x can only be read"),
        (
            "ls --remote s3://bucket",
            None,
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or LLAMAKV_REMOTE_METADATA=1",
        ),
        ("ls --remote gs://bucket", None, "set GOOGLE_APPLICATION_CREDENTIALS"),
        ("ls --remote az://bucket", None, "set AZURE_STORAGE_ACCOUNT_KEY"),
    ],
)
def test_a_remote_that_is_set_wrongly_stops_before_any_client_is_made(monkeypatch, arguments, secret, words):
    monkeypatch.setattr(Bucket, "_new_client", lambda *arguments: pytest.fail("a client was made"))
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    if secret is not None:
        monkeypatch.setenv("LLAMAKV_REMOTE_SECRET", secret)
    result = CliRunner().invoke(main, arguments.split())
    assert (result.exit_code, words in result.stderr) == (1, True), result.stderr


def use_s3_at(monkeypatch, port):
    keys = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up-too"}
    for name, value in (keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)


def test_a_write_that_the_server_stalls_is_tried_again(monkeypatch):
    """SeaweedFS can hold a write for the 15 seconds after it starts."""
    bodies = []

    class StallsOnce(BaseHTTPRequestHandler):
        def do_PUT(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            if len(bodies) == 1:
                self.rfile.read()  # This waits until the client hangs up.
                return
            self.send_response(200)
            self.send_header("ETag", "1")
            self.end_headers()

    monkeypatch.setattr("llamakv.cache.remote.bucket._SILENCE_SECONDS", 1.5)
    monkeypatch.setattr("llamakv.cache.remote.bucket._RETRY_SECONDS", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), StallsOnce) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_s3_at(monkeypatch, server.server_port)
        try:
            Bucket("s3://team", writes=True).put("name", b"content")
        finally:
            server.shutdown()
    assert bodies == [bodies[0]] * 2


@pytest.fixture
def s3(long_mode, tmp_path, monkeypatch):
    """The URL of a bucket in a SeaweedFS server on loopback."""
    if not (long_mode and which("weed")):
        pytest.skip("needs --long, and SeaweedFS's `weed` on the PATH")
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    names = [f"{part}.{port}" for part in ("s3", "master", "volume", "filer") for port in ("port", "port.grpc")]
    use_s3_at(monkeypatch, ports[0])
    command = ["weed", "server", "-s3", f"-dir={tmp_path}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    Bucket("s3://team/llamakv", writes=True).put("ready", b"")
                    break
                except llamakv.LlamaKVError:
                    assert server.poll() is None, (tmp_path / "log").read_text()
                    assert time.monotonic() < deadline, (tmp_path / "log").read_text()
                    time.sleep(0.5)
            yield "s3://team/llamakv"
        finally:
            server.kill()


def test_a_real_s3_server(models, s3, tmp_path, monkeypatch, caplog):
    for family in FAMILIES:
        pushed(models[family], s3, family)
        assert ask_elsewhere(models[family], s3, tmp_path / "fetching").remote_tokens == 700
        llamakv.Remote(s3, tmp_path / "pulling").pull(family)
        assert ask_elsewhere(models[family], "", tmp_path / "pulling").cached_tokens == 700
    ask_elsewhere(models["qwen35"], s3, tmp_path / "writer", OTHER, remote_write=True)
    assert ask_elsewhere(models["qwen35"], s3, tmp_path / "reader", OTHER).remote_tokens == len(OTHER) - 1
    downloads, get = [], Bucket.get
    with monkeypatch.context() as counting:
        counting.setattr(Bucket, "get", lambda bucket, name: downloads.append(name) or get(bucket, name))
        assert llamakv.Remote(s3).push("dense").moved_blocks == 0
    assert not any(name.startswith("pinned/") for name in downloads)
    client = Bucket(s3)._client()
    for each in client.list("v1/pinned").collect():
        client.put(each["path"], bytes(each["size"]))
    assert llamakv.Remote(s3).push("dense").moved_blocks == 3
    assert llamakv.Remote(s3).unpin("dense") == 3
    assert [pin.name for pin in llamakv.Remote(s3).pins()] == sorted(FAMILIES[1:])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a wrong one")
    assert ask_elsewhere(models["swa"], s3, tmp_path / "refused").cached_tokens == 0
    assert "cannot use the remote s3://team/llamakv" in caplog.text


@pytest.mark.parametrize("family", ["dense", "swa", "qwen35"])
def test_a_packed_push_is_smaller_and_an_unpacked_one_replaces_all_of_it(models, folder, tmp_path, family):
    whole = pushed(models[family], folder)
    directory = llamakv.CacheDirectory()
    (prompt,) = directory.pinned_prompts()
    directory._open().transact(
        lambda transaction: remember(transaction, prompt.identity, Calibration(0.02, 0.02, 2, 0, 1))
    )
    packed = llamakv.Remote(folder).push("handbook", pack=True)
    assert (packed.moved_bytes < 0.9 * whole.moved_bytes, objects_in(folder, "pinned")) == (True, [])
    with closing(cached(models[family], cache_dir=tmp_path / "a", remote=folder)) as llm:
        with closing(plain(models[family])) as reference:
            assert_right(llm, reference, DOCUMENT + QUESTION, within=0.2)
        assert llm.kv.last.remote_tokens == 700
    llamakv.Remote(folder, tmp_path / "b").pull("handbook")
    llamakv.Remote(tmp_path / "second", tmp_path / "b").push("handbook")
    assert objects_in(tmp_path / "second", "pinned") == []
    assert llamakv.Remote(folder).push("handbook").moved_bytes == whole.moved_bytes
    assert objects_in(folder, "packed") == []
    assert ask_elsewhere(models[family], folder, tmp_path / "c").remote_tokens == 700


def test_two_pushes_of_one_name_leave_a_whole_pin(models, folder, tmp_path):
    def overtake(done, total):
        if done == 512:
            pushed(models["dense"], folder, prompt=random_tokens(4, 300), cache_dir=tmp_path / "b")

    with closing(cached(models["dense"])) as llm:
        llm.kv.warm(DOCUMENT, pin="handbook")
    llamakv.Remote(folder).push("handbook", progress=overtake)
    assert llamakv.Remote(folder, tmp_path / "a").pull("handbook").moved_blocks == 3
    assert (llamakv.Remote(folder).unpin("handbook"), objects_in(folder)) == (3, [])


def test_a_push_during_a_removal_of_its_blocks_sends_them_again(models, folder, tmp_path, monkeypatch):
    pushed(models["dense"], folder, "first")
    with closing(cached(models["dense"])) as llm:
        llm.kv.warm(DOCUMENT, pin="second")
    delete, pushes = Bucket.delete, []

    def delete_slowly(bucket, name):
        if name.startswith("pinned/") and not pushes:
            pushes.append(pool.submit(llamakv.Remote(folder).push, "second"))
            wait(pushes, 0.5)
        delete(bucket, name)

    monkeypatch.setattr(Bucket, "delete", delete_slowly)
    with ThreadPoolExecutor(1) as pool:
        llamakv.Remote(folder).unpin("first")
    assert pushes[0].result().moved_blocks == 3
    assert ask_elsewhere(models["dense"], folder, tmp_path / "a").remote_tokens == 700


def test_an_empty_url_is_no_remote_and_a_damaged_pin_hides_no_other(models, folder, monkeypatch):
    monkeypatch.setenv("LLAMAKV_REMOTE", str(folder))
    pushed(models["dense"], folder, "first")
    (manifest,) = folder.glob("v1/pins/*/*")
    pushed(models["dense"], folder, "second")
    manifest.write_bytes(b"")
    run("unpin", "second", "--remote", "")
    assert list(llamakv.CacheDirectory().stats().pins) == ["first"]
    assert [pin.name for pin in llamakv.Remote().pins()] == ["second"]


def test_a_pin_that_forget_has_cut_is_pushed_up_to_its_last_checkpoint(models, folder, tmp_path):
    messages = chat_messages(random_text(0, 300), f"{random_text(1, 60)} The code is 7391-abcd. {random_text(2, 30)}")
    with closing(cached(models["qwen35"])) as llm:
        llm.kv.warm(messages, pin="handbook", continued=True)
        llm.kv.forget("7391-abcd")
        usable = llm.kv.explain(messages).cached_tokens
    llamakv.Remote(folder).push("handbook")
    llamakv.Remote(folder, tmp_path / "a").pull("handbook")
    assert ask_elsewhere(models["qwen35"], "", tmp_path / "a", messages).cached_tokens == usable > 300


def test_a_push_sends_a_damaged_block_again(models, folder, tmp_path):
    pushed(models["dense"], folder)
    block = max(objects_in(folder, "pinned"), key=os.path.getsize)
    before = block.stat()
    block.write_bytes(bytes(before.st_size))
    os.utime(block, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert llamakv.Remote(folder).push("handbook").moved_blocks == 1
    assert ask_elsewhere(models["dense"], folder, tmp_path / "a").remote_tokens == 700
