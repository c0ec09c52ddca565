"""Makes one report of several requests' reports."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rolltap._wire.errors import error
from rolltap.audit._report import Audit


def combine(
    reports: list[Audit], left_out: Mapping[str, str], whole: str, noun: str, name: Callable[[Audit], object]
) -> Audit:
    """`whole` says what was audited, `noun` what its parts are, and `name` gives a part's number or id."""
    counts = ", ".join(f"{count} {why}" for why, count in Counter(left_out.values()).items())
    if not reports:
        raise error("NOT_FOUND", f"no {noun} {whole} can be audited: {counts or 'none has loss'}")
    chosen = next((each for each in reports if not each.clean), reports[-1])
    scored = [each for each in reports if each.kl is not None]
    all_gaps = [gap for each in reports for gap in each.logprob_gaps]
    flips, choices = sum(each.expert_flips for each in reports), sum(each.expert_choices for each in reports)
    where = f"In every {noun}" if chosen.clean else f"In {noun} {name(chosen)}"
    if chosen.clean and left_out:
        where = f"In {len(reports)} of {len(reports) + len(left_out)} recorded {noun}s"
        if chosen.weight_version and not chosen.left_out:  # or else the part's verdict names the version
            where += f", sampled by version {chosen.weight_version!r}"
    notes = [f"{noun.capitalize()}s left out: {counts}."] if left_out else []
    return replace(
        chosen,
        verdict=f"{where}, {chosen.verdict[0].lower()}{chosen.verdict[1:]}",
        logprob_gaps=all_gaps,
        logprob_positions=[position for each in reports for position in each.logprob_positions],
        max_logprob_gap=float(np.abs(all_gaps).max()) if scored else None,
        kl=sum((each.kl or 0) * len(each.logprob_gaps) for each in scored) / len(all_gaps) if scored else None,
        kl_estimator="+".join(sorted({each.kl_estimator or "" for each in scored})) or None,
        expert_flips=flips,
        expert_choices=choices,
        expert_flip_share=flips / choices if choices else None,
        notes=[*notes, *dict.fromkeys(note for each in reports for note in each.notes)],
        turns=reports,
        turns_left_out=dict(left_out),
    )
