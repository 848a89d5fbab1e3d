"""Rewrites the table in docs/settings.md from the library's own."""

import re
import sys
from pathlib import Path

from spillway.library import settings_table


def markdown_table() -> str:
    rows = [
        f"| `{setting.variable}` | `{setting.default}` | {setting.accepts} | {setting.meaning} |"
        for setting in settings_table()
    ]
    return "\n".join(["| Variable | Default | Accepts | Meaning |", "|---|---|---|---|", *rows, ""])


if __name__ == "__main__":
    page = Path(sys.argv[1])
    old_table = re.compile(r"^\| Variable .*\n(\|.*\n)*", re.MULTILINE)
    page.write_text(old_table.sub(lambda _: markdown_table(), page.read_text(), count=1))
