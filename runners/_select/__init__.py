"""From names, files and functions to the runners and the case of each comparison."""
