"""Reading the winners of a version 1 tuning file, which are labels as `explain` then printed them.

This grammar is that release's, and does not follow the labels of today.
"""

import re

from .winners import TORCH, Winner, winner_of

_TILE = r"(?P<tile_m>\d{1,4})x(?P<tile_n>\d{1,4})"
_TILINGS = {
    "sm90": _TILE + r"x(?P<tile_k>\d{1,4}) (?:(?P<pingpong>pingpong)|coop(?P<consumers>\d))"
    r"(?: cluster(?P<cluster_m>\d)x(?P<cluster_n>\d))?(?: stages(?P<stages>\d\d?))?"
    r"(?P<in_order> in order)?(?P<streams_a> streaming)?",
    "sm100": _TILE + r" [12]cta",
    "triton": _TILE + r"x(?P<tile_k>\d{1,4}) warps(?P<warps>\d) stages(?P<stages>\d)",
}
_LABEL = re.compile(
    r"(?P<kernel>\w+) (?P<tiling>[^,]+)(?P<swapped>, swapped)?"
    r"(?:, (?P<split>serial|parallel|cluster) split-K x(?P<slices>[1-9]\d{0,3}))?"
    r"(?P<repacks>(?:, (?:padded|transposed|rounded|split|joined) \w+)*)"
)


def winner_named(label: str) -> Winner | None:
    """None for a kernel that is gone, as stream-K's is."""
    if label == "torch":
        return TORCH
    found = _LABEL.fullmatch(label)
    if found is None or found["kernel"] not in _TILINGS:
        return None
    if (tiling := re.fullmatch(_TILINGS[found["kernel"]], found["tiling"])) is None:
        return None
    given = {name: text for name, text in tiling.groupdict().items() if text}
    return winner_of(
        found["kernel"],
        tiling={name: int(text) if text.isdecimal() else True for name, text in given.items()},
        swapped=bool(found["swapped"]),
        split=found["split"],
        slices=int(found["slices"] or 1),
        repacks={name: word for word, name in re.findall(r"(\w+) (\w+)", found["repacks"])},
    )
