"""Writes the C++, C, Python and PyTorch interfaces from the declarations in api/operations."""

import argparse
import subprocess
import sys
from pathlib import Path

from api.generators import binding, c, cpp, operators, python
from api.operations import FAMILIES

ROOT = Path(__file__).parent.parent
NOTICE = "Written by `python -m api` from api/operations. Edit those, not this."


def finished(name: str, text: str) -> str:
    if name.endswith(".py"):
        comment, formatter = "#", ["ruff", "format", f"--stdin-filename={name}"]
    else:
        comment, formatter = "//", ["clang-format", f"--assume-filename={name}"]
    text = f"{comment} {NOTICE}\n{text}"
    return subprocess.check_output(formatter, input=text, text=True, cwd=ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m api", description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a file is stale")
    options, stale = parser.parse_args(), []
    for generator in (cpp, c, binding, python, operators):
        for name, draft in generator.files(FAMILIES).items():
            path, text = ROOT / name, finished(name, draft)
            if not path.exists() or path.read_text() != text:
                stale.append(name)
                if not options.check:
                    path.write_text(text)
    if stale and options.check:
        sys.exit(f"These are stale; run python -m api: {', '.join(stale)}")


main()
