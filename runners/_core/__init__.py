"""The nouns that every other part uses: runner, comparison, outcome, and the result columns."""
