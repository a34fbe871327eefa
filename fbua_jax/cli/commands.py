"""The commands that use JAX. Each imports it only when it runs, so `--help` is instant."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from fbua_jax.options import (
    AuditOptions,
    CraftOptions,
    HardenOptions,
    Hosts,
    ShipOptions,
    TrainOptions,
    TransferOptions,
)
from fbua_jax.settings import check_seed

_CACHE_BYTES = 2**30


def start_jax(hosts: Hosts) -> bool:
    """Settings that a program may choose but a library may not. Says if cores became devices."""
    import jax
    import platformdirs

    from fbua_jax.core import devices

    if not jax.config.values["jax_compilation_cache_dir"]:
        cache = platformdirs.user_cache_path("fbua-jax") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if hosts.coordinator:
        devices.join_hosts(hosts.coordinator, hosts.processes, hosts.process)
        return False
    return devices.split_cores()


@dataclass(frozen=True, kw_only=True)
class Transfer(TransferOptions):
    """Craft universal perturbations on simulated chips, and score them on victims."""

    def run(self) -> None:
        from fbua_jax.studies.transfer.run import run

        run(self, start_jax(self.hosts))


@dataclass(frozen=True, kw_only=True)
class Ships(ShipOptions):
    """Attack a ship detector with NOE and its rivals, and train it against them."""

    def run(self) -> None:
        from fbua_jax.studies.ships.run import run

        run(self, start_jax(self.hosts))


@dataclass(frozen=True, kw_only=True)
class Train(TrainOptions):
    """Train a classifier or a detector. Run it again to resume."""

    def run(self) -> None:
        from fbua_jax.studies.train_one import run

        run(self, start_jax(self.hosts))


@dataclass(frozen=True, kw_only=True)
class Craft(CraftOptions):
    """Craft one universal perturbation."""

    def run(self) -> None:
        from fbua_jax.studies.craft_one import run

        run(self, start_jax(self.hosts))


@dataclass(frozen=True, kw_only=True)
class Audit(AuditOptions):
    """Find how easily your own classifier is fooled, and what access that takes."""

    def run(self) -> None:
        from fbua_jax.studies.audit.run import run

        if not run(self, start_jax(Hosts())):
            raise SystemExit(1)


@dataclass(frozen=True, kw_only=True)
class Harden(HardenOptions):
    """Train a classifier to withstand universal perturbations, and audit it before and after."""

    def run(self) -> None:
        from fbua_jax.studies.harden.run import run

        if not run(self, start_jax(Hosts())):
            raise SystemExit(1)


@dataclass(frozen=True, kw_only=True)
class Export:
    """Write a saved classifier as an ONNX file."""

    model: Path
    """The folder of a saved classifier."""
    out: Path
    """The .onnx file to write."""
    allow: tuple[str, ...] = ()
    """Plug-in architectures, package.module:name, that the model may load."""

    def run(self) -> None:
        from fbua_jax.studies.export_one import run

        run(self.model, self.out, self.allow)


@dataclass(frozen=True)
class Simulate:
    """Write simulated chips as train/ and test/ class folders, with a contact sheet."""

    out: Path
    """The folder to write."""
    seed: int = 0
    """Which world: its vehicles, terrain and brightness."""

    def run(self) -> None:
        from fbua_jax.studies.simulate_one import run

        start_jax(Hosts())
        run(self.out, check_seed(self.seed))


@dataclass(frozen=True)
class Prepare:
    """Build a TFDS data set, for use as tfds:NAME. TFDS_DATA_DIR sets where it goes."""

    name: Positional[Literal["mstar", "ssdd", "simulated_sar"]]
    data: Path | None = None
    """Your copy of MSTAR or SSDD."""

    def run(self) -> None:
        from fbua_jax.tfds import prepare

        print(f"Prepared tfds:{self.name} in {prepare(self.name, self.data).data_dir}.")
