"""What `convert` did."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """Both maps are by the names of `named_modules()`, in which the model itself is ""."""

    changed: dict[str, str] = field(default_factory=dict)  # what each module now does
    left: dict[str, str] = field(default_factory=dict)  # why each was left alone
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        sections = {
            "Changed": _table(self.changed) or ["nothing"],
            "Left alone": _table(self.left),
            "Notes": self.notes,
        }
        filled = ((title, lines) for title, lines in sections.items() if lines)
        return "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in filled)


def _table(entries: dict[str, str]) -> list[str]:
    """Modules whose names differ only in their numbers share a line."""
    patterns = {name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in entries}
    counts = Counter((patterns[name], text) for name, text in entries.items())
    rows: dict[tuple[str, str], None] = {}
    for name, text in entries.items():
        count = counts[patterns[name], text]
        rows[f"{patterns[name]} ({count})" if count > 1 else name or "the model", text] = None
    width = max((len(label) for label, _ in rows), default=0)
    return [f"{label:{width}}  {text}" for label, text in rows]
