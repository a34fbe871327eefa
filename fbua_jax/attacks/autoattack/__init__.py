"""The four attacks of AutoAttack's standard version. The engine runs each on what the last left.

Croce and Hein, Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
Parameter-free Attacks, 2020, https://arxiv.org/abs/2003.01690.
"""

from fbua_jax.attacks.autoattack.apgd import apgd_ce, apgd_t
from fbua_jax.attacks.autoattack.fab import fab_t
from fbua_jax.attacks.autoattack.square import square

AUTOATTACK = "apgd_ce", "apgd_t", "fab_t", "square"

__all__ = ["AUTOATTACK", "apgd_ce", "apgd_t", "fab_t", "square"]
