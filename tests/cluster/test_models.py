"""Experts and quantized weights behind a gateway, in real processes."""

from tests.support.cluster import Cluster
from tests.support.engines import Pair
from tests.support.models import prompt
from tests.support.quantized import QuantizedModel
from tests.support.server import tokens_of


def test_a_quantized_mixture_is_handed_off_between_sizes_and_layouts(tiny, tmp_path):
    model = QuantizedModel(tiny("mixtral").folder, "ct-mxfp4", tmp_path)
    with Cluster(model.folder) as cluster:
        gateway = cluster.gateway()
        prefill, decode = cluster.prefill("--tp-size", 2), cluster.decode("--packed-scales")
        gateway.wait_to_see(prefill, decode)
        reply = gateway.complete(prompt(70), 12)
        assert tokens_of(reply) == model.oracle.greedy(prompt(70), 12)
        assert reply["stats"]["transferred_tokens"] == 64
        assert "packed the scales of 8 of 8 matrices" in decode.log


def test_the_quantization_flag_reaches_the_weights(tiny):
    model = tiny("granite-moe")
    pair = Pair(model.folder, quantization="int4")
    expected = pair.tokens(pair.generate(prompt(70), 24))
    assert expected != model.greedy(prompt(70), 24)
    with Cluster(model.folder) as cluster:
        gateway = cluster.gateway()
        gateway.wait_to_see(cluster.decode("--quantization", "int4"))
        assert tokens_of(gateway.complete(prompt(70), 24)) == expected
