"""Which records make the next step, and when actors must wait. Both sides decide by these same rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class VersionPolicy:
    """Counts are of prompt groups."""

    step_size: int
    max_staleness: int
    strict: bool
    drain_threshold: int
    max_backlog: int

    def oldest_usable(self, latest: int, since: int) -> int:
        return max(latest - self.max_staleness, since)

    def choose(self, versions: Sequence[int], draining: bool = False) -> list[int]:
        """Indices into the usable records' versions. None until they fill a step, unless no more will come."""
        oldest_first = sorted(range(len(versions)), key=versions.__getitem__)
        if self.strict and versions:
            counts = Counter(versions)
            full = sorted(version for version, count in counts.items() if count >= self.step_size)
            # An old version is left behind once it is down to the threshold, or can no longer fill a step.
            staying = [version for version in full[:-1] if counts[version] > self.drain_threshold] + full[-1:]
            chosen = staying[0] if staying else min(versions)
            oldest_first = [index for index in oldest_first if versions[index] == chosen]
        return oldest_first[: self.step_size] if len(oldest_first) >= self.step_size or draining else []

    def is_full(self, versions: Sequence[int]) -> bool:
        """Never while the learner lacks a step, so the two cannot wait for each other."""
        return len(versions) >= self.max_backlog and bool(self.choose(versions))
