"""A package, so that the parts of the scoreboard can import each other."""
