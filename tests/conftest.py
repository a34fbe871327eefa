import os
import tempfile
from importlib.util import find_spec

import pytest
from hypothesis import settings

# One cache for the whole run, and never the user's own.
_CACHE = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _CACHE.name
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(_CACHE.name, "compiled")  # noqa: PTH118
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each subprocess compiles JAX's source anew
# Two devices on any machine, so that jobs run side by side and batches are split, as for users.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
# On a GPU, comparisons with NumPy need true float32, and those between runs the same order of sums.
if find_spec("jax_plugins"):
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def compile_quickly(request):
    """Toy programs take far longer to optimise than to run, so most files do without."""
    import jax

    quickly = not request.node.get_closest_marker("optimised")
    if quickly != jax.config.read("jax_disable_most_optimizations"):
        jax.clear_caches()  # the two kinds of program round differently, so they must not mix
    jax.config.update("jax_disable_most_optimizations", quickly)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quickly)


@pytest.fixture
def fbua(capsys):
    """Run the command line in this process, and return (exit status, output, errors)."""
    from fbua_jax.cli import main

    def run(*arguments):
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def chips_folder(tmp_path_factory):
    from toys import write_chips

    return write_chips(tmp_path_factory.mktemp("data") / "measured", seed=1)


@pytest.fixture(scope="session")
def other_folder(tmp_path_factory):
    from toys import write_chips

    return write_chips(tmp_path_factory.mktemp("data") / "synthetic", seed=2)


@pytest.fixture(scope="session")
def shortcut_folder(tmp_path_factory):
    from toys import shortcut_chips, write_chips

    return write_chips(tmp_path_factory.mktemp("data") / "shortcut", 3, shortcut_chips)
