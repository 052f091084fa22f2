"""A pretended machine: a vendor's chip whose tensors stay on the host, and the stand-ins installed on it."""

import dataclasses
from pathlib import Path

import torch

from tests.support.engines import PICTURES, TEXTS, greedy, prompt_logprobs_of, small_llm, turn
from tests.support.kernels import bind, copied, floats
from tests.support.plugins import pretend
from turnout.platforms.device import Device
from turnout.platforms.presets import PRESETS, preset_platform

STANDINS = Path(__file__).parent / "standins"
LIBRARIES = {
    "flashinfer": "flashinfer_python",
    "aiter": "amd_aiter",
    "torch_npu": "torch_npu",
}  # and pip's names
OLD_GEMM, NEW_GEMM = "aiter/ops/triton/gemm_a16w16.py", "aiter/ops/triton/gemm/basic/gemm_a16w16.py"
AITERS = {
    "0.1.5": (OLD_GEMM, "without_bias.py"),
    "0.1.7": (OLD_GEMM, "with_bias.py"),
    "0.1.10": (NEW_GEMM, "with_bias.py"),
    "0.1.20": (NEW_GEMM, "with_backend.py"),
}


class Machine:
    def __init__(self, monkeypatch, folder, preset):
        self.monkeypatch, self.folder, self.preset = monkeypatch, folder, preset
        self.name = pretend(monkeypatch, folder, preset)
        monkeypatch.setenv("STAND_IN_ARCH", PRESETS[preset].arch)
        monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(folder / "home"))

    def install(self, library, version, files):
        """`files` are texts, by path. Every folder among them becomes a package."""
        site = self.folder / library
        info = f"{LIBRARIES[library]}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {LIBRARIES[library]}\nVersion: {version}\n"
        packages = {
            f"{folder}/__init__.py": "" for path in files for folder in Path(path).parents[:-1]
        }
        for path, text in (
            packages | files | {f"{info}/METADATA": metadata, f"{info}/top_level.txt": library}
        ).items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text)
        self.monkeypatch.syspath_prepend(site)
        return self

    def with_flashinfer(self, version="0.7.6.post1", prebuilt=True, **changed):
        """`changed` adds text to the end of modules."""
        files = (STANDINS / "flashinfer").glob("*.py")
        texts = {
            f"flashinfer/{file.name}": file.read_text() + changed.get(file.stem, "")
            for file in files
        }
        if prebuilt:
            texts["flashinfer/data/aot/fused_moe_90/fused_moe_90.so"] = ""
        return self.install("flashinfer", version, texts)

    def with_aiter(self, version):
        path, signature = AITERS[version]
        files = {"aiter/product.py": "product.py", path: signature}
        return self.install(
            "aiter",
            version,
            {to: (STANDINS / "aiter" / at).read_text() for to, at in files.items()},
        )

    def with_torch_npu(self, version="2.14.0"):
        return self.install(
            "torch_npu", version, {"torch_npu/__init__.py": (STANDINS / "torch_npu.py").read_text()}
        )

    def llm(self, folder, **settings):
        return small_llm(folder, **dict(device=self.name, dtype="bfloat16") | settings)

    def bind(self, op, spec, provider):
        return bind(op, spec, provider, Device(preset_platform(self.preset, add=LIBRARIES)))

    def errors(self, op, spec, provider, arguments):
        """The provider's error and the reference's own at that dtype, as the worst row's over its largest value."""

        def outcome(spec, provider, arguments):
            result = self.bind(op, spec, provider)(*arguments)
            return floats(arguments if result is None else result)

        exact = outcome(
            dataclasses.replace(spec, dtype=torch.float32),
            "reference",
            copied(arguments, torch.float32),
        )

        def error(provider):
            worst = []
            for found, wanted in zip(
                outcome(spec, provider, copied(arguments)), exact, strict=True
            ):
                assert (found.dtype, found.shape) == (spec.dtype, wanted.shape)
                found, wanted = (
                    each.masked_fill(wanted.isnan(), 0) for each in (found, wanted)
                )  # padding
                worst.append(
                    ((found - wanted).abs().amax(-1) / wanted.abs().amax(-1).clamp(min=1e-30)).max()
                )
            return torch.stack(worst).max().item()

        return error(provider), error("reference")


def choices(plan, op):
    return [choice for choice in plan.choices if choice.kernel.op.name == op]


def providers(plan, op):
    return {choice.kernel.provider for choice in choices(plan, op)}


def reasons(plan, op, provider):
    return {
        reason
        for choice in choices(plan, op)
        for name, reason in choice.rejected
        if name == provider
    }


def plan_of(llm):
    return llm._engine.setup.plan


def scores(llm, pictures=False):
    """The log-probability of every prompt token, which no near tie can send down another path. It decodes too."""
    run, prompts = (llm.chat, [turn(TEXTS[2], PICTURES[:2])]) if pictures else (llm.generate, TEXTS)
    outputs = run(prompts, greedy(2, prompt_logprobs=0), use_tqdm=False)
    assert all(len(output.outputs[0].token_ids) == 2 for output in outputs)
    return torch.tensor([each for output in outputs for each in prompt_logprobs_of(output)])


def distance(found, wanted):
    """The median, because rounding now and then sends a token to another expert."""
    assert found.isfinite().all()
    return (found - wanted).abs().median().item()
