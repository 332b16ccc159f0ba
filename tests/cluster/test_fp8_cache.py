from tests.support.cluster import Cluster
from tests.support.engines import Pair
from tests.support.models import prompt
from tests.support.server import tokens_of


def test_a_served_hand_off_carries_one_byte_a_value(llama):
    local = Pair(llama.folder, kv_cache_dtype="fp8")
    expected = local.tokens(local.generate(prompt(100), 8))
    with Cluster(llama.folder, KV_CACHE_DTYPE="fp8") as cluster:
        gateway, prefill, decode = cluster.gateway(), cluster.prefill(), cluster.decode()
        gateway.wait_to_see(prefill, decode)
        assert tokens_of(gateway.complete(prompt(100), 8)) == expected
        received = decode.metrics()["kvrelay_transfer_bytes_total", "received"]
    assert received == 96 * local.decode.runner.config.kv_elements_per_token
