"""How fast is it? `benchmark` verifies, warms up, and times the runners in interleaved rounds."""
