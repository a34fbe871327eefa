"""The studies that `--study` selects. Each lists its trials, and presents what they found."""

from fbua_jax.studies.options import ShipStudyName
from fbua_jax.studies.ships.outcomes import Study
from fbua_jax.studies.ships.sections import attacks, budgets, defence, generalisation

STUDIES: dict[ShipStudyName, Study] = {
    "attacks": Study("Attacks", attacks.series, attacks.present),
    "budgets": Study("Budgets", budgets.series, budgets.present),
    "defence": Study("Defence", defence.series, defence.present),
    "generalisation": Study("Generalisation", generalisation.series, generalisation.present),
}
