"""Times that are looked up, not run: stored op measurements and link tables."""
