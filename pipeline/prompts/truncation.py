"""Finds how much of a text fits, in a few tokenisations."""

from collections.abc import Callable

TOLERANCE = 0.005  # of the budget


def longest_that_fits(length: int, count_tokens: Callable[[int], int], budget: int) -> int | None:
    """A number of characters, given that `length` of them are too many. None if even one is."""
    low, high = 1, length
    at_low, at_high = count_tokens(low), count_tokens(high)
    if at_low > budget:
        return None
    if at_high <= budget:
        return high
    while high - low > 1 and budget - at_low > TOLERANCE * budget:
        # Tokens grow about evenly with characters; the margin bounds the steps where they do not.
        margin = max((high - low) // 16, 1)
        guess = min(max(low + (high - low) * (budget - at_low) // (at_high - at_low), low + margin), high - margin)
        if (count := count_tokens(guess)) <= budget:
            low, at_low = guess, count
        else:
            high, at_high = guess, count
    return low
