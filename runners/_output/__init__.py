"""Results, verdicts and profiles as a terminal shows them."""
