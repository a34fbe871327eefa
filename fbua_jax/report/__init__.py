"""Results as a CSV file, a page, PDF figures, LaTeX tables and terminal output."""
