"""How long to wait before trying again."""


def backoff(failures: int, first: float, longest: float) -> float:
    """Return the seconds to wait after this many failures in a row: `first` after one, doubling up to `longest`."""
    return min(first * 2.0 ** min(failures - 1, 30), longest)
