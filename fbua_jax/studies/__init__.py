"""What users run: lists of small jobs, and what is made of their results."""
