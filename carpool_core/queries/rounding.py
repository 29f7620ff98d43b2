"""The precision of released figures. Exact ones could be subtracted to reveal a single reading."""


def round_ratio(value: float) -> float:
    """Return `value` with three significant digits."""
    return float(f"{value:.3g}")


def round_count(count: float) -> int:
    """Return `count` as an integer with two significant digits."""
    return round(float(f"{count:.2g}"))
