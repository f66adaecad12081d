"""What follmer raises and warns about when the cause lies in the caller's input."""


class FollmerError(ValueError):
    """A mistake that the user can correct. The message names the cause and, where it can, the fix."""


class FollmerWarning(UserWarning):
    """The result stands, but the user should know how it came about."""
