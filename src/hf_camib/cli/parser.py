"""Flags from dataclasses, as transformers parses them."""

import argparse
from collections.abc import Sequence
from typing import Any

from transformers import HfArgumentParser


class FlagParser:
    """Gives back only the flags that were typed, so that a recipe can supply the rest."""

    def __init__(self, command: str, argv: Sequence[str], summary: str) -> None:
        self._argv, self._command, self._summary = argv, command, summary
        self._own: list[tuple[str, dict[str, Any]]] = []

    def add(self, name: str, description: str, **options: Any) -> None:
        self._own.append((name, {"help": description, **options}))

    def parse(self, *groups: Any) -> dict[str, Any]:
        positional = [name for name, _ in self._own if not name.startswith("-")]
        parser = HfArgumentParser(
            groups,
            prog=f"hf-camib {self._command}",
            usage=" ".join(["%(prog)s", *positional, "[flags]"]),
            description=self._summary,
            allow_abbrev=False,
        )
        for action in parser._actions:
            action.default = argparse.SUPPRESS
            if action.dest == "hub_private_repo":  # The stock flag insists on a value.
                action.nargs, action.const = "?", True
            if action.dest in positional:
                action.help = argparse.SUPPRESS
        for name, options in self._own:
            parser.add_argument(name, **options)
        return vars(parser.parse_args(self._argv))
