"""Times our kernels against their peers, and draws the table and the picture of docs/scoreboard.md."""
