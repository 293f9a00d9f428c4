"""A small coding task: a repository, the tools that edit it, and a verifier.

Model output is never executed. Tools open only the repository's own files, `terminal` supports three
commands without a shell, and the verifier only parses the changed file.
"""

import difflib
import json
import tomllib
from pathlib import Path
from typing import Any

FILES = {
    "README.md": "# Bookings\n\nThe limits of each ferry are in ferries.toml.\n",
    "ferries.toml": "[tern]\nmax_cars = 12\n\n[puffin]\nmax_cars = 4\n",
    "booking.py": (
        "import tomllib\n\n\n"
        "def has_room(ferry, cars):\n"
        '    with open("ferries.toml", "rb") as file:\n'
        '        return cars < tomllib.load(file)[ferry]["max_cars"]\n'
    ),
}
SYSTEM = (
    "You are a coding agent. Use the tools to make the smallest change that does the task, then call "
    "test_verifier. When it passes, say what you changed.\n\nThe repository:\n"
    + "".join(f"\n--- {name}\n{text}" for name, text in FILES.items())
)
TASK = "The ferry puffin carries 40 cars, but bookings stop at 4. Fix its limit."
MAX_TURNS = 12
MAX_FILE_CHARS = 10_000


def _make_tool(name: str, description: str, **arguments: dict[str, Any]) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": arguments,
        "required": [*arguments],
        "additionalProperties": False,
    }
    return {"name": name, "description": description, "parameters": schema}


_TEXT, _PATH = {"type": "string"}, {"type": "string", "enum": [*FILES]}
TOOLS = [
    _make_tool("read_file", "Return a file's text.", path=_PATH),
    _make_tool("search", "List the lines that contain a text.", text=_TEXT),
    _make_tool("apply_patch", "Replace a text that occurs once in a file.", path=_PATH, old=_TEXT, new=_TEXT),
    _make_tool("terminal", "Run `ls`, `cat FILE` or `git diff`.", command=_TEXT),
    _make_tool("test_verifier", "Check whether the task is done."),
]


class Workspace:
    """A fresh copy of the repository, in an empty directory."""

    def __init__(self, directory: Path) -> None:
        self._paths = {name: directory / name for name in FILES}
        for name, path in self._paths.items():
            path.write_bytes(FILES[name].encode())

    def call_tool(self, name: str, arguments_json: str) -> tuple[str, bool]:
        """Run a tool. Returns its result and whether it failed, so that the model can try again."""
        try:
            result, failed = self._dispatch(name, json.loads(arguments_json)), False
        except (ValueError, RecursionError) as error:
            result, failed = f"Error: {error}", True
        print(f"{ascii(name)[1:-1]} {arguments_json!r}\n    {result!r}")
        return result, failed

    def _dispatch(self, name: str, arguments: object) -> str:
        required_names = next(
            (tool["parameters"]["required"] for tool in TOOLS if tool["name"] == name), None
        )
        if required_names is None:
            raise ValueError(f"there is no tool {name!r}")
        is_object = isinstance(arguments, dict) and all(
            isinstance(value, str) for value in arguments.values()
        )
        if not is_object or set(arguments) != set(required_names):
            raise ValueError(f"{name} takes exactly these strings: {required_names}")
        return getattr(self, name)(**arguments)

    def read_file(self, path: str) -> str:
        if path not in self._paths:
            raise ValueError(f"no file {path!r}; the files are {', '.join(FILES)}")
        return self._paths[path].read_bytes().decode()

    def search(self, text: str) -> str:
        lines = ((name, *line) for name in FILES for line in enumerate(self.read_file(name).splitlines(), 1))
        return (
            "\n".join(f"{name}:{line_number}: {line}" for name, line_number, line in lines if text in line)
            or "No match."
        )

    def apply_patch(self, path: str, old: str, new: str) -> str:
        text = self.read_file(path)
        if (count := text.count(old)) != 1:
            raise ValueError(f"the old text must occur once in {path}, not {count} times")
        if len(text) + len(new) > MAX_FILE_CHARS:
            raise ValueError(f"{path} would be too long")
        self._paths[path].write_bytes(text.replace(old, new).encode())
        return f"Patched {path}."

    def terminal(self, command: str) -> str:
        match command.split():
            case ["ls"]:
                return "\n".join(FILES)
            case ["cat", path]:
                return self.read_file(path)
            case ["git", "diff"]:
                return self.get_diff()
        raise ValueError("the only commands are `ls`, `cat FILE` and `git diff`")

    def test_verifier(self) -> str:
        if changed := [name for name in ("README.md", "booking.py") if self.read_file(name) != FILES[name]]:
            raise ValueError(f"{changed[0]} must not change")
        limits = tomllib.loads(self.read_file("ferries.toml"))
        if limits != {"tern": {"max_cars": 12}, "puffin": {"max_cars": 40}}:
            raise ValueError(f"tern must carry 12 cars and puffin 40, but ferries.toml says {limits}")
        return "Passed."

    def get_diff(self) -> str:
        return "".join(
            line
            for name, text in FILES.items()
            for line in difflib.unified_diff(
                text.splitlines(True), self.read_file(name).splitlines(True), name, name
            )
        )

    def run_verifier(self) -> int:
        """Run the verifier, whatever the model claimed. Returns the exit status."""
        _, failed = self.call_tool("test_verifier", "{}")
        print("Rejected." if failed else "Accepted.")
        return int(failed)
