"""A worker's addresses, and the secret's file."""

import stat

import pytest

from kvrelay.errors import StartupError
from kvrelay.options import JoinOptions, ListenOptions
from kvrelay_cli.commands.secret import read_credentials, write_secret
from kvrelay_cli.launcher import listen_address
from kvrelay_cli.launcher.listen_address import place, redis_host


@pytest.mark.parametrize(
    ("host", "advertised", "redis", "expected"),
    [
        (None, None, "localhost", ("towards localhost", "towards localhost")),
        (None, None, "redis", ("towards redis", "towards redis")),
        ("0.0.0.0", None, "redis", ("0.0.0.0", "towards redis")),
        ("192.0.2.1", None, "redis", ("192.0.2.1", "192.0.2.1")),
        (None, "nat.example", "redis", ("0.0.0.0", "nat.example")),
        (None, "2001:db8::1", "redis", ("::", "2001:db8::1")),
        ("127.0.0.1", None, "redis", ("127.0.0.1", "127.0.0.1")),
    ],
)
def test_addresses_and_when_a_secret_is_needed(host, advertised, redis, expected, monkeypatch):
    monkeypatch.setattr(listen_address, "_address_towards", "towards {}".format)
    given = ListenOptions(host=host, advertise_host=advertised)
    placed = place(given, redis, has_secret=True)
    assert (placed.host, placed.advertise_host) == expected
    if expected[0] in ("127.0.0.1", "towards localhost"):
        assert place(given, redis, has_secret=False) == placed
    else:
        with pytest.raises(StartupError, match="needs --cluster-secret-file"):
            place(given, redis, has_secret=False)


@pytest.mark.parametrize(("host", "advertised"), [("127.0.0.1", "192.0.2.1"), (None, "0.0.0.0")])
def test_an_address_that_nobody_could_dial_is_refused(host, advertised):
    with pytest.raises(StartupError, match=f"--advertise-host {advertised}"):
        place(ListenOptions(host=host, advertise_host=advertised), "redis", has_secret=True)


@pytest.mark.parametrize("url", [None, "localhost:6379", "http://x", "redis://:hunter2#@x:1"])
def test_a_bad_redis_url_is_named_and_not_quoted(url):
    with pytest.raises(StartupError, match="--redis-url") as error:
        redis_host(url)
    assert "hunter2" not in str(error.value)


def read(path):
    return read_credentials(JoinOptions(cluster_secret_file=str(path))).secret


def test_a_secret_is_written_once_and_privately(tmp_path):
    write_secret(str(path := tmp_path / "secret"))
    first = read(path)
    write_secret(str(path))
    assert (read(path), len(first)) == (first, 64)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("saved", [b"%s", b"%s\n", b"%s\r\n\r\n", b"\xef\xbb\xbf%s\r\n", b" %s "])
def test_a_secret_reads_alike_however_an_editor_saved_it(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved % b"correct horse battery staple")
    assert read(tmp_path / "secret") == b"correct horse battery staple"


@pytest.mark.parametrize("content", [b"", b"\n", bytes(5000)])
def test_an_empty_or_huge_secret_is_refused(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(StartupError, match="must hold from 1 to 4096 bytes"):
        read(tmp_path / "secret")
