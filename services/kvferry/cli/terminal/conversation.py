"""A chat's history, and the requests that extend it."""

import sys
import time

from rich.console import Console

from kvferry import client
from kvferry.cli.terminal.display import format_reply_summary, show_reply
from kvferry.v1.receipts_pb2 import Receipt


class ChatSession:
    def __init__(self, connection: client.Client, system: str | None, options: client.ChatOptions) -> None:
        self.system = system
        self.turns: list[client.Message] = []  # User and assistant messages alternate.
        self.console = Console(highlight=False, markup=False, emoji=False)
        self._connection = connection
        self._options = options
        self._last_response_id = ""

    def send_message(self, text: str, *, replace_last: bool = False) -> None:
        """Send `text` and stream the reply. An error or interrupt leaves `turns` unchanged."""
        turns = [*(self.turns[:-2] if replace_last else self.turns), client.user(text)]
        messages = [client.system(self.system), *turns] if self.system else turns
        started_s = time.perf_counter()
        with self._connection.stream(messages, **self._options) as stream:
            if self.console.is_terminal:
                ttft_s = show_reply(self.console, stream) - started_s
                summary = format_reply_summary(stream.response(), ttft_s, time.perf_counter() - started_s)
                self.console.print(summary, style="dim")
            else:
                for delta in stream:
                    sys.stdout.write(delta.content)
                    sys.stdout.flush()
                sys.stdout.write("\n")
        response = stream.response()
        self.turns = [*turns, response.choices[0].message]
        self._last_response_id = response.id

    def get_last_receipt(self) -> Receipt | None:
        return self._connection.receipt(self._last_response_id) if self._last_response_id else None
