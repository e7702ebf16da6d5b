"""The reports that the commands print in a terminal."""
