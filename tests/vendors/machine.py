"""A simulated machine: a vendor's chip whose tensors stay on the host, with stand-in libraries."""

import dataclasses
from pathlib import Path

import torch

from tests.support.engines import PICTURES, TEXTS, greedy, prompt_logprobs_of, small_llm, turn
from tests.support.kernels import bind, copied, floats
from tests.support.plugins import pretend
from turnout.dispatch.trial.check import relative_errors
from turnout.platforms.device import Device
from turnout.platforms.presets import PRESETS, preset_platform

STANDINS = Path(__file__).parent / "standins"
# The name that each library is imported by, and the one that pip knows.
LIBRARIES = {"flashinfer": "flashinfer_python", "aiter": "amd_aiter", "torch_npu": "torch_npu"}
OLD_GEMM = "aiter/ops/triton/gemm_a16w16.py"
NEW_GEMM = "aiter/ops/triton/gemm/basic/gemm_a16w16.py"
AITERS = {
    "0.1.5": (OLD_GEMM, "without_bias.py"),
    "0.1.7": (OLD_GEMM, "with_bias.py"),
    "0.1.10": (NEW_GEMM, "with_bias.py"),
    "0.1.20": (NEW_GEMM, "with_backend.py"),
}


class Machine:
    """A preset's platform, on which stand-in libraries can be installed for one test."""

    def __init__(self, monkeypatch, folder, preset):
        self.monkeypatch = monkeypatch
        self.folder = folder
        self.preset = preset
        self.name = pretend(monkeypatch, folder, preset)
        monkeypatch.setenv("STAND_IN_ARCH", PRESETS[preset].arch)
        monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(folder / "home"))

    def install(self, library, version, files):
        """Installs `files`, which are texts by path. Every folder among them becomes a package."""
        site = self.folder / library
        info = f"{LIBRARIES[library]}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {LIBRARIES[library]}\nVersion: {version}\n"
        packages = {
            f"{folder}/__init__.py": "" for path in files for folder in Path(path).parents[:-1]
        }
        dist_info = {f"{info}/METADATA": metadata, f"{info}/top_level.txt": library}
        for path, text in (packages | files | dist_info).items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text)
        self.monkeypatch.syspath_prepend(site)
        return self

    def with_flashinfer(self, version="0.7.6.post1", prebuilt=True, **changed):
        """Installs the FlashInfer stand-in. `changed` adds text to the end of its modules."""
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
        """Returns the worst relative error of the provider, and that of the reference."""

        def outputs(spec, provider, arguments):
            result = self.bind(op, spec, provider)(*arguments)
            return floats(arguments if result is None else result)

        float32_spec = dataclasses.replace(spec, dtype=torch.float32)
        all_exact = outputs(float32_spec, "reference", copied(arguments, torch.float32))

        def worst_error(provider):
            errors = []
            all_actual = outputs(spec, provider, copied(arguments))
            for actual, exact in zip(all_actual, all_exact, strict=True):
                assert (actual.dtype, actual.shape) == (spec.dtype, exact.shape)
                # The trial spares rows that are small. Scaling them up holds them to the same
                # bound.
                scale = exact.nan_to_num().abs().amax(-1, keepdim=True).clamp(min=1e-30)
                errors.append(relative_errors(actual / scale, exact / scale).worst)
            return torch.tensor(errors).max().item()  # which keeps a NaN

        return worst_error(provider), worst_error("reference")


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
    """Returns the log-probability of every prompt token, from a run that also decodes.

    Unlike generated tokens, these cannot be sent down another path by a near tie.
    """
    params = greedy(2, prompt_logprobs=0)
    if pictures:
        outputs = llm.chat([turn(TEXTS[2], PICTURES[:2])], params, use_tqdm=False)
    else:
        outputs = llm.generate(TEXTS, params, use_tqdm=False)
    assert all(len(output.outputs[0].token_ids) == 2 for output in outputs)
    return torch.tensor([logprob for output in outputs for logprob in prompt_logprobs_of(output)])


def distance(actual, expected):
    """Returns the median difference, since rounding sometimes sends a token to another expert."""
    assert actual.isfinite().all()
    return (actual - expected).abs().median().item()
