"""Integer rounding of element and byte counts to hardware granularities."""


def divide_ceil(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def round_down_to_power_of_two(value: int) -> int:
    """Return the largest power of two that is at most `value`, or 1 if `value` is less than 1."""
    return 1 << max(value, 1).bit_length() - 1
