"""The studies that `--study` selects. Each lists its jobs, and presents what they found."""

from fbua_jax.studies.options import StudyName
from fbua_jax.studies.transfer.outcomes import Study
from fbua_jax.studies.transfer.sections import (
    budgets,
    classes,
    features,
    gallery,
    interference,
    matrix,
    model_table,
    targeted,
)

STUDIES: dict[StudyName, Study] = {
    "models": Study("Models", model_table.jobs, model_table.present),
    "transfer": Study("Transfer", matrix.jobs, matrix.present),
    "gallery": Study("Perturbations", gallery.jobs, gallery.present),
    "budgets": Study("Budgets", budgets.jobs, budgets.present),
    "interference": Study("Interference", interference.jobs, interference.present),
    "classes": Study("Classes", classes.jobs, classes.present),
    "features": Study("Spurious features", features.jobs, features.present),
    "targeted": Study("Choosing classes", targeted.jobs, targeted.present),
}
