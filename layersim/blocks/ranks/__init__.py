"""What the blocks do differently when ranks share the experts or a sequence's tokens."""
