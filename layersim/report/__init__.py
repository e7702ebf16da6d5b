"""Reports of results. `terminal/` and `html/` lay them out, and the files here hold what both share."""
