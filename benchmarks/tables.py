"""Writes a benchmark's results into the docs, between the markers that bear its name."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def format_count(value: float | None) -> str:
    return "-" if value is None or value == float("inf") else f"{value:,.0f}"


def publish_results(name: str, text: str) -> None:
    print(f"\n{name}\n\n{text}", flush=True)
    block = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in DOCS.rglob("*.md"):
        before = page.read_text()
        if (after := block.sub(lambda match: f"{match[1]}{text}\n{match[2]}", before)) != before:
            page.write_text(after)
