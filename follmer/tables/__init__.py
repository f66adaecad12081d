"""Reading tables, turning their columns into model inputs, and writing results."""
