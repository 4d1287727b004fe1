#!/usr/bin/env python3
"""Prints docs/flags.md, from the help of the given `pipeshard` program."""

import re
import subprocess
import sys
from collections import defaultdict

HEAD = """# Commands and flags

`scripts/flag_reference.py` makes this page from `pipeshard --help`. [Training](training.md) shows
how the flags go together.

A flag is obeyed or refused, never ignored. Only those with `...` may be repeated.
"""
# Meanings begin in column 30, on the next line if the flag is long.
ENTRY = re.compile(r"^  (\S.*)\n {30}(.*)$|^  (\S.{0,26}?) +(?<=^.{30})(.*)$", re.M)


def sections(program: str, *command: str) -> dict[str, list[tuple[str, str]]]:
    """The entries under each heading of a help text, each with its meaning."""
    text = subprocess.check_output([program, *command, "--help"], text=True)
    parts = re.split(r"^(\S.*):\n", text.partition("Examples:")[0], flags=re.M)
    return {
        heading: [(a or c, b or d) for a, b, c, d in ENTRY.findall(body)]
        for heading, body in zip(parts[1::2], parts[2::2], strict=True)
    }


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def reference(program: str) -> str:
    commands = sections(program)["Subcommands"]
    lines = [HEAD, row("Command", "Does"), "|---|---|"]
    users: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for command, purpose in commands:
        lines.append(row(f"`{command}`", purpose))
        for heading, entries in sections(program, command).items():
            group = f"Arguments of {command}" if heading in ("Options", "Positionals") else heading
            for flag, meaning in entries:
                if not flag.startswith("-h,"):
                    users[group][
                        re.sub(" (REQUIRED|Needs:|Excludes:).*", "", flag), meaning
                    ].append(command)
    for group in sorted(users, key=lambda name: name.startswith("Arguments of")):
        lines += ["", f"## {group}", "", row("Flag", "Of", "Meaning"), "|---|---|---|"]
        for (flag, meaning), names in users[group].items():
            lines.append(row(f"`{flag}`", ", ".join(names), meaning))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(sys.argv[1]), end="")
