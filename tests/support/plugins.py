"""Packages that a test puts on the path as if they were installed, for child processes too."""

import itertools
import textwrap

_NUMBERS = itertools.count()


def install(monkeypatch, folder, source, group="turnout.kernels", target="PLUGIN"):
    """Installs a module with this source and one entry point, and returns the module's file.

    Its name is new each time, because this process remembers what it has imported.
    """
    name = f"planted_{next(_NUMBERS)}"
    info = folder / name / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {name}:{target}\n")
    file = info.parent / f"{name}.py"
    file.write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(info.parent)
    return file


def pretend(monkeypatch, folder, preset):
    """Installs a platform that claims to be a preset's chip, and returns its `device` name.

    It keeps its tensors on the host, and has no graphs and no Triton.
    """
    source = f"""
        from dataclasses import replace
        from turnout.dispatch import Backend, Device
        from turnout.platforms.backends import detect
        from turnout.platforms.presets import PRESETS

        def find(index):
            memory = min(detect("cpu").memory, 16 << 30)
            chip = replace(PRESETS[{preset!r}], graphs=False, asynchronous=False)
            return replace(chip, memory=memory, libraries=dict(triton="0"))

        PLUGIN = Backend(name="pretend", detect=find, open=Device)
    """
    install(monkeypatch, folder, source, "turnout.platforms")
    return "pretend"
