"""Decides the scheme of each of a model's linear layers.

The config predicts them, which is enough to plan the kernels and the memory before any weight is
fetched. Once the files' headers are known, each layer's own tensors decide among the schemes that
the config declares, because the config's lists of layers are often spelt otherwise or incomplete.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from turnout.config.model import ModelConfig
from turnout.config.quantization import QuantizationConfig
from turnout.layers.quantization.formats import FORMATS, find_format
from turnout.layers.quantization.kv_scales import find_kv_scales
from turnout.layers.quantization.online import ONLINE_SCHEMES
from turnout.layers.quantization.scheme import Declaration, LayerName, Scheme
from turnout.layers.stored import FLOAT_DTYPES, Header

_SCALE_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}  # Any other is held in float32.
_ROUTER_NAMES = (".mlp.router", ".mlp.gate", ".mlp.shared_expert_gate")
# Gated DeltaNet's two gates. They are small, and an error in them builds up in the recurrent state.
_STATE_GATE_NAMES = (".linear_attn.in_proj_a", ".linear_attn.in_proj_b")


@dataclass(frozen=True)
class ModelQuantization:
    """How a model's linear layers are quantized, by its checkpoint or by the user's setting."""

    name: str  # the setting if it converts layers, or else the checkpoint's method
    config: ModelConfig
    declaration: Declaration
    online: Scheme | None = None  # for the decoder's layers, if the checkpoint has them in 16 bits
    headers: Mapping[str, Header] | None = None  # by the model's names; None until they are read

    def scheme_for(
        self, name: str, outputs: int, inputs: int, stored: Mapping[str, Header] | None = None
    ) -> Scheme | None:
        """Returns a layer's scheme, or None if the layer is not quantized.

        `stored` has the layer's headers by `tensor_names`, if they are not under its own name.
        """
        if name == self.config.family.embed_tokens:  # a tied LM head
            return None
        layer = LayerName(self._spellings(name), self._part(name))
        # A router is small, and a small error in it picks another expert. So quantizers leave it
        # alone, although their configs often do not say so.
        is_router = name.endswith(_ROUTER_NAMES)
        if self.online:
            is_sensitive = is_router or name.endswith(_STATE_GATE_NAMES)
            return self.online if layer.part == "decoder" and not is_sensitive else None

        if stored is None:
            stored = self._stored_tensors(name)
        predicted = self.declaration.predict(layer)
        # A checkpoint with no quantized tensor at all contradicts its config. The loader then
        # names the first tensor that is not as predicted.
        if not self.has_quantized_tensors:
            return None if is_router else predicted and self._with_scale_dtype(predicted, stored)
        if not self._shows_quantized(stored):
            return None
        candidates = [predicted] if predicted else []
        candidates += self.declaration.schemes
        closest = min(candidates, key=lambda scheme: _mismatches(scheme, stored, outputs, inputs))
        return self._with_scale_dtype(closest, stored)

    def is_stored_quantized(self, name: str) -> bool:
        """Returns whether the headers show codes or scales for a layer."""
        return self._shows_quantized(self._stored_tensors(name))

    @cached_property
    def has_quantized_tensors(self) -> bool:
        """Whether the headers show codes or scales for any layer."""
        if not self.declaration.schemes:
            return False
        for name, header in (self.headers or {}).items():
            tensor = name.rpartition(".")[2]
            if tensor in ("weight", "gate_up_proj"):  # Stacked experts' weights have no module.
                if header.dtype not in FLOAT_DTYPES:
                    return True
            elif tensor in self.tensor_names:
                return True
        return False

    def kv_scale_names(self, name: str) -> tuple[str, str] | None:
        """Returns the names of an attention module's scales for an FP8 cache, if it has any."""
        stated = self.config.quantization
        if stated is None or stated.kv_cache == "other":
            return None
        return find_kv_scales(name, self.headers or ())

    @cached_property
    def tensor_names(self) -> set[str]:
        """The names that a layer's tensors have in 16 bits, or in any of the declared schemes."""
        schemes = self.declaration.schemes
        return {"weight", *(name for scheme in schemes for name in scheme.tensors(1, 1))}

    def _stored_tensors(self, name: str) -> dict[str, Header]:
        headers = self.headers or {}
        full_names = {tensor: f"{name}.{tensor}" for tensor in self.tensor_names}
        return {tensor: headers[full] for tensor, full in full_names.items() if full in headers}

    def _shows_quantized(self, stored: Mapping[str, Header]) -> bool:
        """Returns whether a layer's headers have anything but a 16-bit weight."""
        return bool(self.declaration.schemes) and any(
            tensor != "weight" or header.dtype not in FLOAT_DTYPES
            for tensor, header in stored.items()
        )

    def _with_scale_dtype(self, scheme: Scheme, stored: Mapping[str, Header]) -> Scheme:
        """Returns the scheme with the dtype of a layer's scales, which is usually the model's."""
        if scheme.weight_type == "fp4":
            return scheme
        header = stored.get(scheme.scale_name)
        if header:
            return replace(scheme, scale_dtype=_SCALE_DTYPES.get(header.dtype, torch.float32))
        by_name = {"float16": torch.float16, "float32": torch.float32}
        return replace(scheme, scale_dtype=by_name.get(self.config.dtype or "", torch.bfloat16))

    def _part(self, name: str) -> Literal["decoder", "head", "tower"]:
        family = self.config.family
        if name == family.lm_head:
            return "head"
        return "decoder" if name.startswith(f"{family.prefix}.layers.") else "tower"

    def _spellings(self, name: str) -> tuple[str, ...]:
        """Returns a layer's name, and those that other versions of transformers give it."""
        dotted = f"{name}."
        spellings = [name, name.removeprefix("model.")]
        for other_prefix, own_prefix in self.config.family.weight_renames.items():
            if dotted.startswith(own_prefix):
                spellings.append((other_prefix + dotted.removeprefix(own_prefix))[:-1])
        return tuple(dict.fromkeys(spellings))


def _mismatches(scheme: Scheme, stored: Mapping[str, Header], outputs: int, inputs: int) -> int:
    """Counts a layer's tensors that a scheme would find missing, misshapen or left over."""
    left_over = dict(stored)
    count = 0
    for tensor, expected in scheme.tensors(outputs, inputs).items():
        header = left_over.pop(tensor, None)
        count += expected.required if header is None else bool(expected.objection(header))
    return count + len(left_over)


def read_quantization(
    config: ModelConfig, setting: str | None, model_name: str
) -> ModelQuantization | None:
    """Returns how a model is quantized, or None if it is not.

    Raises ValueError for a variant that is not supported, and for a `quantization` setting that
    the checkpoint contradicts.
    """
    method = None
    accepted: tuple[str, ...] = ()
    declaration = Declaration()
    if config.quantization:
        method = config.quantization.method
        checkpoint_format = find_format(method)
        if checkpoint_format is None:
            supported = ", ".join(known.names[0] for known in FORMATS)
            raise ValueError(
                f"{model_name}: quantization {method} is not supported; "
                f"Turnout supports {supported}"
            )
        try:
            declaration = checkpoint_format.read_config(config.quantization.values)
        except ValueError as error:
            raise ValueError(
                f"{model_name}: quantization {method} is not supported "
                f"as it stands in {config.quantization.source}: {error}"
            ) from error
        accepted = checkpoint_format.names
        if {scheme.weight_type for scheme in declaration.schemes} == {"fp8"}:
            accepted += ("fp8",)

    if setting in ONLINE_SCHEMES and not declaration.schemes:
        return ModelQuantization(setting, config, declaration, ONLINE_SCHEMES[setting])
    if setting is not None and setting not in accepted:
        check_quantization_name(setting)
        raise _setting_error(setting, config.quantization, model_name)
    return ModelQuantization(method, config, declaration) if method else None


def check_quantization_name(setting: str) -> None:
    """Raises ValueError for a `quantization` setting that suits no checkpoint."""
    if setting not in ONLINE_SCHEMES and find_format(setting) is None:
        conversions = ", ".join(ONLINE_SCHEMES)
        formats = ", ".join(known.names[0] for known in FORMATS)
        raise ValueError(
            f"quantization {setting!r} is not supported; Turnout converts a 16-bit checkpoint to "
            f"{conversions}, and needs no setting to load {formats}"
        )


def _setting_error(setting: str, stated: QuantizationConfig | None, model_name: str) -> ValueError:
    conversions = ", ".join(ONLINE_SCHEMES)
    if stated is None:
        return ValueError(
            f"quantization is {setting}, but {model_name} is not stored that way; "
            f"a 16-bit checkpoint can be converted to {conversions}"
        )
    return ValueError(
        f"quantization is {setting}, but {model_name} is already quantized, as {stated.method} "
        f"(according to {stated.source}); leave the setting out"
    )
