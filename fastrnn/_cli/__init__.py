"""The flags and the planning that the commands share."""
