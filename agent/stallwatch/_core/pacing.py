"""How often a rank reports, and in how much detail."""

LONGEST_INTERVAL_S = 4  # between batches, if a busy server asks for it
DETAILED_RANKS = 1024  # in a job of up to this many, nothing is summarised
WIDE_READING_S = 4  # in a larger one, the readings of so many seconds become one


def reading_s(world_size: int) -> int:
    return WIDE_READING_S if world_size > DETAILED_RANKS else 1
