"""Keys, the cluster secret, and strangers at a worker's port."""

import pickle
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import zmq

from kvrelay.net.auth import Credentials
from kvrelay.protocol.messages import MAX_FRAME_BYTES, Hello, encode
from tests.support.cluster import Cluster
from tests.support.models import prompt
from tests.support.server import cached_tokens, tokens_of, wait_for

SECRET = b"correct horse battery staple"


@pytest.fixture
def secret_file(tmp_path):
    (tmp_path / "secret").write_bytes(SECRET + b"\n")
    return tmp_path / "secret"


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_junk_and_strangers_are_dropped_and_counted(llama, secret_file, is_encrypted):
    settings = {"CLUSTER_SECRET_FILE": secret_file, "CLUSTER_ENCRYPTION": is_encrypted}
    with Cluster(llama.folder, **settings) as cluster, zmq.Context() as context:
        gateway, prefill, decode = cluster.gateway(), cluster.prefill(), cluster.decode()
        gateway.wait_to_see(prefill, decode)

        def is_answered(credentials, frame, kind):
            before = decode.metrics()["kvrelay_dropped_total", kind]
            with context.socket(zmq.DEALER) as caller:
                caller.linger, caller.reconnect_ivl = 0, -1
                if credentials:
                    credentials.present_on(caller)
                caller.connect(decode.endpoint)
                with suppress(zmq.Again):  # it may have been cut off already
                    caller.send(frame, zmq.DONTWAIT, copy=False)
                wait_for(lambda: decode.metrics()["kvrelay_dropped_total", kind] > before, kind, 30)
                return caller.poll(50)

        member, hello = Credentials(SECRET, is_encrypted), encode(Hello())
        for stranger in (
            None,
            Credentials(b"guess", is_encrypted),
            Credentials(SECRET, not is_encrypted),
        ):
            assert not is_answered(stranger, hello, "connection")
        for junk in (b"junk", pickle.dumps(Hello())):
            assert not is_answered(member, junk, "message")
        assert not is_answered(member, bytes(MAX_FRAME_BYTES + 1), "connection")
        with socket.create_connection(("127.0.0.1", urlsplit(decode.endpoint).port)) as raw:
            raw.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)
        wait_for(lambda: decode.metrics()["kvrelay_dropped_total", "connection"] == 5, "the count")

        reply = gateway.complete(prompt(100), 4)
        assert tokens_of(reply) == llama.greedy(prompt(100), 4)
        assert reply["stats"]["transferred_tokens"] == 96
        assert not any(SECRET.decode() in service.log for service in cluster.services)


def test_a_worker_with_another_secret_or_none_is_never_dialled(cluster, secret_file, tmp_path):
    (tmp_path / "other").write_text("another secret entirely")
    gateway = cluster.gateway("--cluster-secret-file", secret_file)
    strangers = [cluster.decode(), cluster.decode("--cluster-secret-file", tmp_path / "other")]
    for worker in strangers:
        gateway.find(f"refused '{worker.id}': its --cluster-secret-file .* differs")
        assert worker.metrics()["kvrelay_dropped_total", "connection"] == 0
    assert gateway.workers() == []


def test_a_worker_is_reached_at_the_address_that_it_advertises(cluster):
    gateway, decode = cluster.gateway(), cluster.decode("--advertise-host", "127.0.0.9")
    gateway.wait_to_see(decode)
    assert gateway.workers()[0]["endpoint"].startswith("tcp://127.0.0.9:")


@pytest.mark.parametrize(("flags", "others_hit"), [((), 0), (("--share-cache-between-keys",), 96)])
def test_each_key_has_its_own_cache_unless_they_share(cluster, flags, others_hit):
    gateway = cluster.gateway("--api-key", "a", "--api-key", "b", *flags)
    gateway.headers = {"Authorization": "Bearer a"}
    gateway.wait_to_see(cluster.prefill(), cluster.decode(), cluster.decode())
    body = {"prompt": prompt(100), "max_tokens": 1, "cache_salt": "a's"}
    replies = [
        gateway.call("/v1/completions", body, {"Authorization": f"Bearer {key}"})[1]
        for key in "aab"
    ]
    assert list(map(cached_tokens, replies)) == [0, 96, others_hit]
    assert gateway.call("/metrics", headers={})[0] == 401


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--host", "0.0.0.0"], {}, "off loopback, a worker needs --cluster-secret-file"),
        (["--cluster-encryption"], {}, "--cluster-encryption needs --cluster-secret-file"),
        (["--cluster-secret-file", "/no/such"], {}, "/no/such: No such file"),
        ([], {"PORT": "tcp://10.0.0.1:8000"}, "KVRELAY_PORT.*Kubernetes"),
        (["--host-cache-gb", 1e6], {}, "--host-cache-gb 1e.06 is more than the host's"),
    ],
)
def test_a_bad_start_says_why(cluster, flags, settings, message):
    worker = cluster.decode(*flags, **settings)
    assert worker.wait() == 2
    assert worker.find(message)


@pytest.mark.parametrize("flag", ["--port", "--peer-port"])
def test_a_port_in_use_is_named(cluster, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = cluster.decode(flag, taken.getsockname()[1])
        assert worker.wait() == 2
    assert worker.find(f"choose another {flag}")
