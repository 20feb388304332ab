class Unsupported(RuntimeError):
    """This implementation cannot take this case, or cannot run here. Its runner is skipped, with the message."""
