"""Wraps documentation, which formatters leave alone or break badly."""

import inspect
import textwrap

COLUMNS = 100


def wrapped(text: str, first: str, later: str | None = None) -> list[str]:
    """Lines that start with `first`, then `later`. An indented paragraph stays as it is."""
    later = first if later is None else later
    lines: list[str] = []
    for paragraph in inspect.cleandoc(text).split("\n\n"):
        lines += [later.rstrip()] * bool(lines)
        if paragraph.startswith(" "):
            lines += [later + line for line in paragraph.splitlines()]
            continue
        # A shape in backticks is not broken across lines.
        parts = paragraph.replace("\n", " ").split("`")
        parts[1::2] = [code.replace(" ", "\0") for code in parts[1::2]]
        lines += textwrap.wrap(
            "`".join(parts),
            COLUMNS,
            initial_indent=later if lines else first,
            subsequent_indent=later,
            break_on_hyphens=False,
        )
    return [line.replace("\0", " ") for line in lines]


def comment(text: str, indent: str = "") -> str:
    return "".join(f"{line}\n" for line in wrapped(text, f"{indent}/// "))
