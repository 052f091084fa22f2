"""Hardware that is not here, and models that have only a config."""

from dataclasses import replace

from turnout.config.engine import EngineConfig
from turnout.engine.startup.model_setup import make_setup
from turnout.platforms.presets import PRESETS

GIB = 1 << 30
H100 = PRESETS["h100"]


def card(arch, gib, shared_memory=101376):
    """Returns an NVIDIA GPU of another architecture and size."""
    capability = int(arch.removeprefix("sm_"))
    return replace(
        H100,
        arch=arch,
        name=arch,
        memory=int(gib * GIB),
        shared_memory=shared_memory,
        bfloat16=capability >= 80,
        dependent_launch=capability >= 90,
    )


def setup_for(folder, platform=H100, **settings):
    """Returns a model's setup and untried plan on a platform, with no weights loaded."""
    return make_setup(EngineConfig.from_arguments(folder, **settings), platform)


def without(platform, library):
    """Returns the platform with a library uninstalled."""
    libraries = dict(platform.libraries)
    libraries.pop(library, None)
    return replace(platform, libraries=libraries)
