import pytest


@pytest.fixture(scope="module")
def assert_builds(tmp_path_factory):
    """Compiles into an empty cache."""
    from cute_kernels.runtime import cache

    def check(kernels):
        assert kernels
        for kernel in kernels:
            assert callable(cache.load(kernel))
            # The host's object file, and the GPU's inside it.
            assert cache.entry_path(kernel).read_bytes().count(b"\x7fELF") >= 2

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLOCKOPS_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setattr(cache, "_LOADED", {})
        yield check
