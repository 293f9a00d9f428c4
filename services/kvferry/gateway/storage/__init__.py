"""Conversations and stored responses in Redis. Each belongs to one tenant and has an idle TTL."""

from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.storage.connection import StorageConnection
from kvferry.gateway.storage.conversations import MAX_METADATA_PAIRS, ConversationStore
from kvferry.gateway.storage.quota import StorageQuota
from kvferry.gateway.storage.responses import ResponseStore

__all__ = ["MAX_METADATA_PAIRS", "GatewayStorage"]


class GatewayStorage:
    """Uses `config.storage_url`, or `redis_url` if that is not set."""

    def __init__(self, redis_url: str | None, config: GatewayConfig) -> None:
        connection, max_bytes = StorageConnection(config.storage_url or redis_url), config.max_stored_bytes
        self.is_configured, self.close = connection.is_configured, connection.close
        self.check_writable = connection.check_writable
        self.conversations = ConversationStore(
            StorageQuota(connection, "conv", "conversation", max_bytes, config.conversation_ttl_s)
        )
        self.responses = ResponseStore(
            StorageQuota(connection, "resp", "stored response", max_bytes, config.response_ttl_s)
        )
