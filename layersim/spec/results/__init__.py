"""What each command returns, and how saved results are read."""
