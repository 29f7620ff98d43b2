"""Aggregation weights: sample counts, minimally capped to meet share limits for any `threshold` survivors.

The arithmetic uses exact fractions, so every CPU gets the same weights and a barely feasible limit is met.
"""

from fractions import Fraction
from functools import lru_cache

type CohortWeights = tuple[tuple[float, ...], tuple[float, ...]]


@lru_cache(maxsize=16)  # called at each step, and most rounds reuse the previous cohort
def cap_weights(samples_and_limits: tuple[tuple[int, float], ...], threshold: int) -> CohortWeights | None:
    """Return each site's capped weight, and its maximum fraction of the sum over all survivor sets.

    `samples_and_limits` has one (sample count, share limit) pair per site.
    Return None if a site has no samples, or if the `threshold` lowest limits add up to less than 1.
    """
    sites = [(Fraction(samples), Fraction(str(limit))) for samples, limit in samples_and_limits]
    # Find the maximum `total` that the lightest survivors reach with each capped at `limit * total`. Their
    # weight is concave in `total`, so Newton's method converges exactly from above, in a few steps.
    total = Fraction(sum(samples for samples, _ in sites))
    while True:
        capped = [min(samples, limit * total) for samples, limit in sites]
        lightest = sorted(range(len(sites)), key=capped.__getitem__)[:threshold]
        if sum(capped[index] for index in lightest) >= total:
            break
        uncapped_weight = sum(capped[index] for index in lightest if capped[index] == sites[index][0])
        capped_share = sum(sites[index][1] for index in lightest if capped[index] < sites[index][0])
        total = uncapped_weight / (1 - Fraction(capped_share))
    if not capped[lightest[0]]:
        return None
    # In its worst case, a site outside `lightest` replaces the heaviest site in it.
    peer_weights = [total - min(weight, capped[lightest[-1]]) for weight in capped]
    weights = [
        min(samples, peer_weight * limit / (1 - limit)) if limit < 1 else samples
        for (samples, limit), peer_weight in zip(sites, peer_weights, strict=True)
    ]
    shares = (weight / (weight + peer_weight) for weight, peer_weight in zip(weights, peer_weights, strict=True))
    return tuple(map(float, weights)), tuple(map(float, shares))
