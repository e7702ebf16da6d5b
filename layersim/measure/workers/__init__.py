"""The processes in which everything is compiled and timed."""
