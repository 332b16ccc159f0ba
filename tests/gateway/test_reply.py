import gc
import weakref

from kvrelay.options import ClusterOptions, GatewayOptions
from kvrelay.protocol.messages import Fingerprint
from kvrelay_gateway.cluster.jobs import Cluster, ServedModel
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.input.processor import ProcessedRequest, TextRules
from kvrelay_gateway.output.reply import Reply
from tests.support.jobs import PAGE, make_job
from tests.support.models import byte_level_tokenizer


async def test_a_prompt_is_freed_when_its_reply_ends_and_not_by_the_garbage_collector():
    cluster = Cluster(GatewayOptions(), ClusterOptions(), lambda: None)
    cluster._model = ServedModel(Fingerprint("weights", "float32", PAGE), 1000)
    request = ProcessedRequest("cmpl-1", True, [make_job([1])], 1, [TextRules()], None)
    prompt = weakref.ref(request.jobs[0].prompt)
    vocabulary = Vocabulary(byte_level_tokenizer().backend_tokenizer)
    gc.disable()
    try:
        with Reply(cluster, request, "model", vocabulary):
            assert cluster.dispatcher.num_waiting == 1
        del request
        assert prompt() is None
    finally:
        gc.enable()
        cluster.registry.close()
