import jax
import matplotlib
import pytest

matplotlib.use("Agg")
jax.config.update("jax_num_cpu_devices", 4)  # for the tests of sharded rows


@pytest.fixture
def compilations():
    """A list that grows by one for each XLA compilation."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def quick_compilation():
    """Small fits spend most of their time in XLA's optimiser."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Hundreds of compiled programs in one process can exhaust the kernel's memory maps."""
    yield
    jax.clear_caches()
