"""What this chapter's checks share."""


def blocks(n, size):
    """How many blocks of `size` cover `n`."""
    return (n + size - 1) // size
