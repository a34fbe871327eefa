"""The transfer study: perturbations crafted on substitutes, scored on victims."""
