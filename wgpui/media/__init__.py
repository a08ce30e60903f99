"""Reading start images, and writing and reading videos."""
