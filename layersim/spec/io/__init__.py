"""Reading the files and numbers that users write, and writing files safely."""
