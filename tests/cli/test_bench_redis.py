import json

from tests.redis_lua.servers import running


def test_it_measures_redis_and_leaves_only_what_was_there(qim, tmp_path):
    with running(tmp_path, 1, requirepass="hunter2") as (server,):
        server.command("SET", "qim/theirs", "untouched")
        result = qim(
            *("bench", "--store", f"redis://:hunter2@{server.address}", "--peer", "redis:ref"),
            *("--workload", "group,warm,send-direct", "--scale", 0.005, "--rounds", 1),
            *("--in-process", "--json", saved := tmp_path / "figures.json"),
        )
        assert result.status == 0, result.err
        assert server.names() == [b"qim/theirs"]
    everything = result.out + result.err + json.dumps(json.loads(saved.read_text()))
    assert "redis:ref" in result.out
    assert not any(word in everything for word in ("hunter2", "redis:copy", "rocksdb:"))


def test_an_unknown_peer_is_named(qim):
    result = qim("bench", "--store", "memory://", "--peer", "redis", "--workload", "direct")
    assert result.status == 2
    assert "redis:ref" in result.err
