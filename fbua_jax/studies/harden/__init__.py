"""`fbua harden`: train a classifier against perturbations, and audit it before and after."""
