"""Models as data: their blocks and sizes, the shipped catalog, and the import of Hugging Face configs."""
