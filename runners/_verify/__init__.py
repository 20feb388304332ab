"""Is it right? `verdict` reads from top to bottom: draw the inputs, run the oracle and each trial, score, decide."""
