"""Figures from Gao et al., Research on an Adversarial Attack Noise Enhancement Data Method for the
SAR Ships Target Detection, 2022. All are in percent, and we read its mAP as AP50."""

from fbua_jax.report.results import CLEAN

Figures = dict[str, float]


def _row(precision: float, recall: float, ap50: float, **more: float) -> Figures:
    return {"precision": precision, "recall": recall, "ap50": ap50, **more}


TABLE_1 = {
    CLEAN: _row(97.02, 97.62, 97.88),
    "gaussian": _row(93.12, 93.36, 93.58, success=6.2),
    "fgsm": _row(18.65, 19.12, 19.21, success=79.23),
    "noe": _row(19.04, 19.57, 19.32, success=79.46),
}
TABLE_2 = {"fgsm": _row(95.28, 95.72, 95.94), "noe": _row(96.01, 96.57, 96.68)}
TABLE_3 = {"fgsm": _row(12.12, 12.23, 12.36), "noe": _row(13.04, 13.09, 12.58)}
TABLES_4_AND_5 = {
    "": _row(78.62, 78.82, 79.02),
    "fgsm": _row(78.63, 78.83, 79.03),
    "noe": _row(82.68, 82.76, 82.74),
}
