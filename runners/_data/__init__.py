"""Result frames, and one reader and one writer for each format."""
