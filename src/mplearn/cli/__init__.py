"""The `mplearn` command. Each subcommand parses its flags, calls one function, and prints."""

from mplearn.cli.commands import app, main

__all__ = ["app", "main"]
