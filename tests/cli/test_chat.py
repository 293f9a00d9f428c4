import asyncio
import io
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console

from kvferry.cli.terminal.conversation import ChatSession
from kvferry.cli.terminal.repl import run_repl
from kvferry.client import Client
from tests.support.gateway import find_free_port
from tests.support.grpc_api import MAX_MODEL_LEN, run_program, run_scripted_grpc_gateway

CHAT_COMMAND = sys.executable, "-m", "kvferry.cli", "chat"


async def run_interactive_chat(api, keys):
    """Type `keys` into an interactive session, and return the terminal output."""

    def run_session():
        with (
            Client(api.address) as client,
            create_pipe_input() as keyboard,
            create_app_session(input=keyboard, output=DummyOutput()),
        ):
            conversation = ChatSession(client, None, {})
            conversation.console = Console(
                file=io.StringIO(), force_terminal=True, color_system=None, width=200
            )
            keyboard.send_text(keys + "\x04")
            run_repl(conversation, client.models()[0])
            return conversation.console.file.getvalue()

    return await asyncio.to_thread(run_session)


async def test_session_keeps_history_and_runs_commands():
    async with run_scripted_grpc_gateway() as api:
        api.queue_replies("Forgotten", "First try", "Second try", "Last")
        screen = await run_interactive_chat(
            api, "/retry\rOld\r/clear\r/system Be brief\rOne\x1b\rTwo\r/retry\r/receipt\r/sail\r/etc/hosts?\r"
        )
        assert api.last_prompt.removeprefix("<|endoftext|><|im_start|>").split(
            "<|im_end|>\n<|im_start|>"
        ) == [
            "system\nBe brief",
            "user\nOne\nTwo",
            "assistant\nSecond try",
            "user\n/etc/hosts?",
            "assistant\n",
        ]
    for expected_text in ("no reply yet", "Second try", "first token", "decode-0", "/sail is not a command"):
        assert expected_text in screen


async def test_reply_keeps_markup_and_drops_control_characters():
    async with run_scripted_grpc_gateway() as api:
        api.queue_replies("<think>Hmm</think>Use **List<int>** [red]&amp;\x1b]0;title\x07")
        screen = await run_interactive_chat(api, "Ahoy\r")
    assert "Hmm" in screen and "Use List<int> [red]&amp;]0;title" in screen and "\x07" not in screen


async def test_rejected_turn_is_not_added_to_history():
    async with run_scripted_grpc_gateway() as api:
        screen = await run_interactive_chat(api, "\x1b[200~" + " 1" * MAX_MODEL_LEN + "\x1b[201~\rAhoy\r")
        assert "/clear starts afresh" in " ".join(screen.split()) and "1 1" not in api.last_prompt


async def test_piped_output_contains_only_the_answer():
    async with run_scripted_grpc_gateway(api_keys=("red",)) as api:
        api.queue_replies("<think>Hmm</think>**Aye** 🦭")
        result = await run_program(
            *CHAT_COMMAND, "--address", api.address, "--api-key", "red", "--temperature", 0, input="Ahoy"
        )
        assert (result.returncode, result.stdout) == (0, "**Aye** 🦭\n")
        assert "Ahoy" in api.last_prompt and api.last_request.params.temperature == 0


@pytest.mark.parametrize(
    ("scheme", "expected_text"), [("", "Is `kvferry serve` running"), ("http://", "not a URL")]
)
async def test_invalid_address_prints_a_hint(scheme, expected_text):
    result = await run_program(*CHAT_COMMAND, "Ahoy", "--address", f"{scheme}127.0.0.1:{find_free_port()}")
    assert result.returncode == 1 and expected_text in result.stderr and "Traceback" not in result.stderr
