"""Hardware that is not here, and models that have only a config."""

from dataclasses import replace

from turnout.config.engine import EngineConfig
from turnout.engine.setup import make_setup
from turnout.platforms.platform import Platform

GIB = 1 << 30
H100 = Platform(
    kind="cuda",
    arch="sm_90",
    name="H100",
    memory=80 * GIB,
    processors=132,
    shared_memory=232448,
    graphs=True,
    libraries={"torch": "2.11.0", "triton": "3.6.0"},
)


def card(arch, gib, shared_memory=101376):
    return replace(
        H100,
        arch=arch,
        name=arch,
        memory=int(gib * GIB),
        shared_memory=shared_memory,
        bfloat16=arch != "sm_75",
    )


def setup_for(folder, platform=H100, **settings):
    return make_setup(EngineConfig.from_arguments(folder, **settings), platform)


def without(platform, library):
    return replace(
        platform,
        libraries={name: each for name, each in platform.libraries.items() if name != library},
    )
