import keras
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """Optimizing these tiny programs takes XLA far longer than running them."""
    if keras.backend.backend() != "jax":
        yield
        return
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
