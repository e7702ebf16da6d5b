"""What is a faster kernel worth in the whole model?"""
