"""Terminal rendering of replies and receipts."""

import time
from collections.abc import Iterable

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.filesize import decimal
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from kvferry.client import ChatResponse, Delta, FinishReason
from kvferry.v1.receipts_pb2 import Receipt

# Control characters are removed so that model output cannot inject terminal escape sequences.
_STRIP_CONTROL_CHARS = dict.fromkeys(
    code for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"
)
# Rich's own parser reads `List<int>` as HTML and then hides it. This one also leaves entities as they are.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("entity")


class _ReplyView:
    def __init__(self) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self._spinner = Spinner("dots", style="dim")

    def render_full(self) -> Group:
        parts: list[RenderableType] = []
        if reasoning := "".join(self.reasoning).strip():
            parts.append(Text(reasoning + "\n", style="dim italic"))
        if content := "".join(self.content):
            markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
            markdown.parsed = _MARKDOWN.parse(content)
            for token in (child for block in markdown.parsed for child in block.children or ()):
                if token.type == "softbreak":  # Keep the model's line breaks.
                    token.type = "hardbreak"
            parts.append(markdown)
        return Group(*parts)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Render only the last screen of lines, because lines that have scrolled off cannot be redrawn."""
        lines = console.render_lines(self.render_full(), options, pad=False)
        yield SegmentLines(lines[-max(1, console.height - 4) :], new_lines=True) if lines else self._spinner


def show_reply(console: Console, deltas: Iterable[Delta]) -> float:
    """Render `deltas` live, then print the full reply. Returns `perf_counter()` at the first delta."""
    reply, first_delta_time_s = _ReplyView(), 0.0
    try:
        with Live(reply, console=console, transient=True, refresh_per_second=10):
            for delta in deltas:
                first_delta_time_s = first_delta_time_s or time.perf_counter()
                reply.reasoning.append(delta.reasoning.translate(_STRIP_CONTROL_CHARS))
                reply.content.append(delta.content.translate(_STRIP_CONTROL_CHARS))
    finally:
        console.print(reply.render_full())
    return first_delta_time_s


def format_reply_summary(response: ChatResponse, ttft_s: float, total_s: float) -> str:
    usage = response.usage
    parts = [
        f"{usage.prompt_tokens:,} in ({usage.cached_tokens:,} cached)",
        f"{usage.completion_tokens:,} out",
        f"first token {1000 * ttft_s:,.0f} ms",
    ]
    if usage.completion_tokens > 1 and total_s > ttft_s:
        parts.append(f"{(usage.completion_tokens - 1) / (total_s - ttft_s):,.0f} tokens/s")
    if response.choices[0].finish.reason == FinishReason.FINISH_REASON_LENGTH:
        parts.append("truncated at the token limit")
    return " · ".join(parts)


def render_receipt_table(receipt: Receipt) -> Table:
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "left", "right", "left"):
        table.add_column(justify=justify)
    for phase in receipt.spans:
        duration = f"{(phase.end_us - phase.start_us) / 1000:,.1f} ms"
        table.add_row(phase.name, phase.worker, duration, f"{phase.tokens:,} tokens" if phase.tokens else "")
    for transfer in receipt.transfers:
        table.add_row(
            "transfer",
            f"{transfer.source_worker} → {transfer.destination_worker}",
            f"{(transfer.completion_us - transfer.submit_us) / 1000:,.1f} ms",
            f"{decimal(transfer.bytes)} over {transfer.transport}: {transfer.status}",
        )
    return table
