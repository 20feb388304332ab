"""The stepped back end, for any core."""
