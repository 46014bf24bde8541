"""How often a release to a share of traffic ends wrongly, and how much feedback it needs to end rightly.

Each release is read after every feedback. The readings go through the verdict's own tests, many at a time,
and the reading that ends a release is made again by `ReleaseVerdict`, which must agree.
"""

import argparse
from collections import Counter
from dataclasses import dataclass
from itertools import product

import numpy as np

from mapl_flow.core import sequential
from mapl_flow.evaluation.release_verdicts import ReleaseVerdict, Thread
from mapl_flow.store.releases import Release

_AT_ONCE = 500


@dataclass(frozen=True)
class Case:
    """`old` and `new` are each version's share of thumbs up. Each of `shares` holds for 1,000 feedbacks."""

    name: str
    shares: tuple[float, ...]
    new: float
    old: float = 0.7
    # How much both rise when the share changes, and how many times as often the new side is rated.
    drift: float = 0.0
    attention: float = 1.0
    # The share of ratings that start as the opposite, and are changed within 200 feedbacks.
    changed: float = 0.0


CASES = [
    *(Case("Equal", (share,), 0.7) for share in (0.1, 0.5)),
    Case("Equal, rated twice as often", (0.1,), 0.7, attention=2),
    Case("Equal, a fifth of ratings changed later", (0.1,), 0.7, changed=0.2),
    Case("Equal, both gain 20 points as the share is raised", (0.1, 0.5), 0.7, drift=0.2),
    *(Case("10 points better", (share,), 0.8) for share in (0.1, 0.5)),
    *(Case("10 points worse", (share,), 0.6) for share in (0.1, 0.5)),
]


def one_release(case: Case, most: int, random: np.random.Generator) -> tuple[str, int]:
    """Its outcome, and after how many feedbacks."""
    kinds = [
        sequential.Kind(new, share, up) for share, new, up in product(case.shares, (False, True), (0, 1))
    ]
    stage = np.minimum(np.arange(most) // 1000, len(case.shares) - 1)
    share = np.array(case.shares)[stage]
    new = random.random(most) < share * case.attention / (share * case.attention + 1 - share)
    up = random.random(most) < np.where(new, case.new, case.old) + case.drift * stage
    kind, wrong = 4 * stage + 2 * new + up, random.random(most) < case.changed
    steps = np.zeros((most + 201, len(kinds)))
    steps[np.arange(most), kind ^ wrong] = 1
    mended = np.flatnonzero(wrong) + random.integers(1, 201, wrong.sum())
    np.add.at(steps, (mended, kind[wrong]), 1)
    np.add.at(steps, (mended, kind[wrong] ^ 1), -1)
    readings = steps.cumsum(0)[:most]
    for start in range(0, most, _AT_ONCE):
        some = readings[start : start + _AT_ONCE]
        better, worse = (sequential.exceeds(own, some, 0) for own in (kinds, sequential.mirrored(kinds)))
        for last in np.flatnonzero(better | worse)[:1]:
            outcome = verdict_of(case, dict(zip(kinds, some[last], strict=True))).outcome
            assert outcome == ("worse" if worse[last] else "better")
            return outcome, start + int(last) + 1
    return "undecided", most


def verdict_of(case: Case, rated: dict[sequential.Kind, float]) -> ReleaseVerdict:
    release = Release("0", "team", "v1", "base", case.shares, sequential.RISK)
    threads: list[Thread] = []
    for kind, count in rated.items():
        threads += [Thread(release.tag("v1" if kind.is_new else "base", kind.share), [kind.score])] * int(
            count
        )
    counts = Counter(thread.tag for thread in threads)
    return ReleaseVerdict(release, counts, counts, threads)


def simulate(case: Case, releases: int, most: int, seed: int = 0) -> list[tuple[str, int]]:
    random = np.random.default_rng(seed)
    return [one_release(case, most, random) for _ in range(releases)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--releases", type=int, default=1000)
    parser.add_argument("--feedbacks", type=int, default=5000, help="the most that one release gets")
    asked = parser.parse_args()
    print("| The new version | Share | Promoted | Rolled back | Feedbacks until half end | Until 80% end |")
    print("|---|---|---|---|---|---|")
    for seed, case in enumerate(CASES):
        ended = simulate(case, asked.releases, asked.feedbacks, seed)
        outcomes = Counter(outcome for outcome, _ in ended)
        waits = sorted(count for outcome, count in ended if outcome != "undecided")
        rates = [f"{outcomes[outcome] / len(ended):.1%}" for outcome in ("better", "worse")]
        places = [int(part * len(ended)) for part in (0.5, 0.8)]
        needs = [f"{waits[place]:,}" if place < len(waits) else "" for place in places]
        print(
            "|",
            " | ".join([case.name, ", then ".join(map(str, case.shares)), *rates, *needs]),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
