"""How often a rank reports, and in how much detail."""

# Between batches, at most, if a busy server asks for it; the second in a job of more than so many.
BUSY_INTERVAL_S, LONGEST_INTERVAL_S, HUGE_RANKS = 4, 8, 8192
DETAILED_RANKS = 1024  # in a job of up to this many, nothing is summarised
WIDE_READING_S = 4  # in a larger one, the readings of so many seconds become one


def reading_s(world_size: int) -> int:
    return WIDE_READING_S if world_size > DETAILED_RANKS else 1


def longest_interval_s(ranks: int) -> int:
    return LONGEST_INTERVAL_S if ranks > HUGE_RANKS else BUSY_INTERVAL_S
