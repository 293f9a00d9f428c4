"""Publishes the cached blocks of a worker or store to the prefix index and to subscribers."""

from typing import Protocol

from kvferry.core.config import WorkerInfo
from kvferry.core.index_store import IndexPublisher
from kvferry.core.messages import KVCacheEvents, SubscribeRequest
from kvferry.core.rpc import RpcChannel


class KVEventSource(Protocol):
    def __contains__(self, key: bytes) -> bool: ...
    def get_cached_hashes(self) -> list[bytes]: ...
    def take_changed_hashes(self) -> list[bytes]: ...


class KVEventPublisher:
    def __init__(self, owner: WorkerInfo, cache: KVEventSource, run_id: str, redis_url: str | None) -> None:
        self._owner = owner
        self._cache = cache
        self.subscribers: dict[RpcChannel, SubscribeRequest] = {}
        self.index_publisher = (
            IndexPublisher(redis_url, run_id, owner.id, owner.epoch, self._build_snapshot)
            if redis_url
            else None
        )

    def subscribe(self, channel: RpcChannel, subscription: SubscribeRequest) -> None:
        self.subscribers[channel] = subscription
        if subscription.block_events:
            channel.send(self._build_snapshot())

    def publish_changes(self) -> KVCacheEvents:
        events = self._build_events(self._cache.take_changed_hashes())
        if events.stored or events.removed:
            if self.index_publisher:
                self.index_publisher.publish(events)
            for channel, subscription in self.subscribers.items():
                if subscription.block_events:
                    channel.send(events)
        return events

    def _build_snapshot(self) -> KVCacheEvents:
        return self._build_events(self._cache.get_cached_hashes())

    def _build_events(self, keys: list[bytes]) -> KVCacheEvents:
        events = KVCacheEvents(worker_id=self._owner.id, epoch=self._owner.epoch, stored=[], removed=[])
        for key in keys:
            (events.stored if key in self._cache else events.removed).append(key)
        return events
