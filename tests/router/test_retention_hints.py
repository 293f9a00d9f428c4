from array import array

from kvferry.core.messages import RetentionHint, SamplingParams
from kvferry.core.rpc import RpcChannel
from kvferry.router.router import Router
from tests.support.scripted_worker import run_scripted_cluster


async def test_finished_stream_sends_retention_hint_to_its_worker(monkeypatch):
    async with run_scripted_cluster(lambda request: [1, 2]) as (info, workers):
        router = Router(info)
        await router.start()
        stream = router.submit("r", array("i", range(100)), SamplingParams(max_tokens=2), salt=b"")
        assert [output async for output in stream][-1].finish
        (request,) = [request for worker in workers for request in worker.requests]
        sent = []
        with monkeypatch.context() as patch:
            patch.setattr(RpcChannel, "send", lambda self, message: sent.append(message))
            stream.request_kv_retention()
        assert sent == [RetentionHint(request.hashes)]
        await router.close()
        stream.request_kv_retention()
