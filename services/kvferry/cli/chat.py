"""The `kvferry chat` command, a terminal client for a running cluster."""

import sys
from typing import Annotated

import typer
from typer import Option

from kvferry.cli.arguments import hide_arguments

_CONNECT_TIMEOUT_S = 10


def chat(
    prompt: Annotated[
        str | None, typer.Argument(help="Send this prompt and exit; - reads it from standard input.")
    ] = None,
    address: Annotated[
        str, Option(metavar="HOST:PORT", help="gRPC address; prefix grpcs:// for TLS.")
    ] = "127.0.0.1:8001",
    api_key: Annotated[str | None, Option(envvar="KVFERRY_API_KEY", help="API key.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="System prompt.")] = None,
    temperature: Annotated[
        float | None, Option(min=0, metavar="T", help="Sampling temperature; 0 is greedy.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, max=2**31, metavar="N", help="Maximum output tokens.")
    ] = None,
    think: Annotated[bool | None, Option(help="Enable or disable reasoning.")] = None,
) -> None:
    """Chat with the served model in the terminal."""
    hide_arguments("--api-key")
    from kvferry import client
    from kvferry.cli.terminal.conversation import ChatSession

    options = client.ChatOptions(
        max_tokens=max_tokens,
        sampling=client.Sampling(temperature=temperature),
        reasoning=client.ReasoningOptions(enabled=think),
    )
    try:
        if "://" in address and not address.startswith(("grpc://", "grpcs://")):
            raise ValueError(
                "--address takes the gRPC port as HOST:PORT, or grpcs://HOST:PORT for TLS, not a URL."
            )
        with client.Client(address, api_key=api_key) as connection:
            model = connection.models(timeout=_CONNECT_TIMEOUT_S)[0]
            conversation = ChatSession(connection, system, options)
            if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
                prompt = sys.stdin.read()
            if prompt is None:
                from kvferry.cli.terminal.repl import run_repl

                run_repl(conversation, model)
            elif prompt.strip():
                conversation.send_message(prompt)
            else:
                raise ValueError("The prompt is empty.")
    except client.CallError as error:
        typer.echo(f"Error: {error.message}", err=True)
        if error.code is None:  # A transport error has no server error code.
            typer.echo(f"Is `kvferry serve` running, with its gRPC port at {address}?", err=True)
        raise typer.Exit(1) from None
    except ValueError as error:  # This includes UnicodeError.
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
