"""The prompt of an interactive chat, and its commands."""

import re

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings

from kvferry.cli.terminal.conversation import ChatSession
from kvferry.cli.terminal.display import render_receipt_table
from kvferry.client import CallError
from kvferry.v1.models_pb2 import Model

_COMMANDS = {
    "/clear": "Clear the conversation",
    "/retry": "Regenerate the last reply",
    "/system": "Set the system prompt to the text that follows",
    "/receipt": "Show the last reply's timings and KV transfers",
    "/help": "List these commands",
    "/exit": "Exit, as Ctrl-D does",
}


def run_repl(conversation: ChatSession, model: Model) -> None:
    console = conversation.console
    console.print(f"{model.id} · {model.max_model_len:,}-token window", style="bold")
    console.print("Alt-Enter adds a line, Ctrl-C stops a reply, /help lists commands.\n", style="dim")
    key_bindings = KeyBindings()
    key_bindings.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    completer = WordCompleter(list(_COMMANDS), meta_dict=_COMMANDS, sentence=True)
    session = PromptSession[str](
        [("bold ansicyan", "› ")], key_bindings=key_bindings, completer=completer, reserve_space_for_menu=0
    )
    while True:
        try:
            line = session.prompt().strip()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if line == "/exit":
            return
        if not line:
            continue
        try:
            _handle_line(conversation, line)
        except KeyboardInterrupt:
            console.print("Stopped. This turn is not kept.", style="dim")
        except CallError as error:
            hint = " /clear starts afresh." if error.code == "context_length_exceeded" else ""
            console.print(error.message + hint, style="red")
        console.print()


def _handle_line(conversation: ChatSession, line: str) -> None:
    console = conversation.console
    command = re.fullmatch(
        r"(/[a-z]+)(?:\s+(.*))?", line, re.DOTALL
    )  # A path such as /etc/hosts does not match.
    match command and command[1]:
        case None:
            conversation.send_message(line)
        case "/clear":
            conversation.turns.clear()
            console.print("Cleared.", style="dim")
        case "/system" if command:
            conversation.system = command[2]
            console.print(f"System prompt {'set' if command[2] else 'removed'}.", style="dim")
        case "/retry" if conversation.turns:
            conversation.send_message(conversation.turns[-2].content, replace_last=True)
        case "/receipt" if receipt := conversation.get_last_receipt():
            console.print(render_receipt_table(receipt))
        case "/retry" | "/receipt":
            console.print("There is no reply yet.", style="dim")
        case "/help":
            for name, description in _COMMANDS.items():
                console.print(f"{name:10}{description}")
        case unknown:
            console.print(f"{unknown} is not a command. /help lists them.", style="red")
