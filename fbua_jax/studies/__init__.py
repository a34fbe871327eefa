"""The two papers' studies: presets as trials, and the sections of their reports."""
