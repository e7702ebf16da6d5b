"""Estimates times from stored op measurements and link tables, without running anything."""
