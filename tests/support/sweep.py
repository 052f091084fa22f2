"""Edits a tiny checkpoint's JSON files, and compares Turnout with transformers after each edit.

Building a model is the slow part, so neither side builds one where the result cannot differ from an
earlier one. Turnout's result depends only on its `ModelConfig`. transformers' depends only on the
processor's outputs and on the attributes that it reads from the config, which are recorded.
"""

import contextlib
import copy
import functools
import gc
import json
import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.engines import assert_same, greedy, small_llm
from tests.support.media_cases import Case, frames, sound
from tests.support.oracle import Oracle, load_model, picture
from tests.support.record import TOO_OLD
from tests.support.tiny import PLACEHOLDERS
from turnout.checkpoint.files import ModelFiles
from turnout.models.hf_config import read_model_config

ABSENT = "<absent>"  # As a key's value, it removes the key.
COUNT = 2  # The second token comes from the KV cache.
TEXT = "Why is the sky blue?"
SHAPE_REFUSAL = re.compile("the config implies|lacks the tensor|has no place for")
# A refusal may name the field that a key stands for, or the size that follows from it.
OTHER_NAMES = dict(
    hidden_size=["head_dim", "d_model"],
    num_attention_heads=["head_dim", "num_heads"],
    num_hidden_layers=["depth"],
    image_token_id=["image_token_index"],
    video_token_id=["video_token_index"],
    audio_token_id=["audio_token_index"],
)


def declared_keys(schema):
    return {
        *schema.defaults,
        *schema.extras,
        *schema.restricted,
        *schema.inert,
        *schema.aliases,
        *schema.aliases.values(),
    }


def names_a_key(refusal, keys):
    names = [name for key in keys for name in (key, *OTHER_NAMES.get(key, ()))]
    return any(re.search(rf"\b{name}\b", str(refusal)) for name in names)


def edit_json(path, changes, level=()):
    """Sets keys of the object that `level` leads to."""
    content = json.loads(path.read_text()) if path.exists() else {}
    section = content
    for key in level:
        section = section.setdefault(key, {})
    section.update(changes)
    for key, value in changes.items():
        if value == ABSENT:
            del section[key]
    path.write_text(json.dumps(content))


def prompt_for(family, **options):
    """Returns a short prompt with every kind of media that the family takes."""
    if family not in PLACEHOLDERS:
        return TEXT
    parts = [picture(150, 130, 1)]
    if not TOO_OLD:  # An older transformers gives video other positions.
        parts.append((frames(4, 40, 50, 2), dict(fps=3.0)))
    if family == "qwen2_5_omni":
        parts.append(sound(35_000, 3))
    return Case(*parts, "Why?", **options).prompt(family)


def turnout_output(folder, prompt):
    llm = small_llm(
        folder,
        kernels="reference",
        enforce_eager=True,
        max_model_len=None,
        kv_cache_memory_bytes=8 << 20,
    )
    return llm.generate(prompt, greedy(COUNT), use_tqdm=False)[0]


def transformers_config(folder):
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder)


def all_configs(config):
    """Returns a config and those nested in it."""
    configs = [config]
    for key in config.sub_configs:
        nested = getattr(config, key)
        if nested is not None:
            configs += all_configs(nested)
    return configs


@contextlib.contextmanager
def recording_reads(reads):
    """Adds to `reads`, by config class, the name of each attribute that is asked for."""
    from transformers import PreTrainedConfig

    get_attribute = PreTrainedConfig.__getattribute__

    def record(config, name):
        if not name.startswith("_"):
            reads.setdefault(type(config), set()).add(name)
        return get_attribute(config, name)

    with mock.patch.object(PreTrainedConfig, "__getattribute__", record):
        yield


class Sweep:
    """Compares edited versions of the checkpoint in `folder`, which it may write to."""

    def __init__(self, folder, **processor_options):
        self.folder = folder
        self.oracle = Oracle(folder)
        self.prompt = prompt_for(self.oracle.family, **processor_options)
        self.reads = {}
        config = transformers_config(folder)
        with recording_reads(self.reads):
            self.baseline = self._generate_with(config)
        self._baseline_fingerprint = self._fingerprint(config)
        self._expected = {self._baseline_fingerprint: self.baseline}
        self._outputs = {}

    @contextlib.contextmanager
    def edited(self, name, changes, level=()):
        """Applies `edit_json` to one of the checkpoint's files, and then restores the file."""
        path = self.folder / name
        original = path.read_text() if path.exists() else None
        edit_json(path, changes, level)
        try:
            yield
        finally:
            path.unlink()
            if original is not None:
                path.write_text(original)

    def check_config(self, changes, level=()):
        """Requires transformers' result, or a refusal that names a changed key or a tensor."""
        with self.edited("config.json", changes, level):
            output = self.output()
            if isinstance(output, ValueError) and names_a_key(output, changes):
                return
            try:
                config = transformers_config(self.folder)
            except Exception:
                return  # transformers has no model for this folder.
            if isinstance(output, ValueError):
                assert SHAPE_REFUSAL.search(str(output)), f"the refusal names no key: {output}"
                changes_the_model = self._fingerprint(config) != self._baseline_fingerprint
                assert changes_the_model, f"a needless refusal: {output}"
                return
            expected = self._result_or_none(self.expected, config)
            if expected:
                assert_same(output, expected)

    def check_processor(self, name, changes, level=()):
        """Requires transformers' result, or a refusal that names a changed key."""
        with self.edited(name, changes, level):
            output = self.output()
            if isinstance(output, ValueError):
                assert names_a_key(output, changes), f"the refusal names no key: {output}"
                return
            expected = self._result_or_none(self.reprocessed, name == "tokenizer_config.json")
            if expected:
                assert_same(output, expected)

    def output(self):
        """Returns Turnout's output for the folder as it is, or its refusal."""
        try:
            model = read_model_config(ModelFiles.find(str(self.folder)))
            key = repr(replace(model, family=None, dtype=None))
            if key not in self._outputs:
                self._outputs[key] = turnout_output(self.folder, self.prompt)
        except ValueError as refusal:
            return refusal
        return self._outputs[key]

    def expected(self, config=None):
        """Returns transformers' result with config.json as it is."""
        config = config or transformers_config(self.folder)
        fingerprint = self._fingerprint(config)
        if fingerprint not in self._expected:
            self._expected[fingerprint] = self._generate_with(config)
        return self._expected[fingerprint]

    def reprocessed(self, new_tokenizer=False):
        """Returns transformers' result with the processor files as they are."""
        from transformers import AutoTokenizer

        oracle = copy.copy(self.oracle)
        vars(oracle).pop("processor", None)
        if new_tokenizer:
            oracle.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        inputs = oracle.processor(self.prompt)
        tensors = [value for value in inputs.values() if torch.is_tensor(value)]
        fingerprint = tuple(hash(tensor.numpy().tobytes()) for tensor in tensors)
        if fingerprint not in self._expected:
            oracle.processor = lambda prompt: dict(inputs)
            self._expected[fingerprint] = oracle.greedy(self.prompt, count=COUNT)
        return self._expected[fingerprint]

    @functools.cached_property
    def _processed_prompt(self):
        """The processor's outputs, which config.json does not affect."""
        return self.oracle.processor(self.prompt)

    def _generate_with(self, config):
        oracle = copy.copy(self.oracle)
        oracle.processor = lambda prompt: copy.deepcopy(self._processed_prompt)
        oracle.model, report = load_model(self.folder, copy.deepcopy(config))
        assert not report["missing_keys"], f"transformers fills {report['missing_keys']} at random"
        return oracle.greedy(self.prompt, count=COUNT, raw=True)

    def _fingerprint(self, config):
        """Returns the values of all the attributes that transformers reads from a config."""
        values = []
        for part in all_configs(config):
            stored = vars(part)
            names = {part.attribute_map.get(name, name) for name in self.reads.get(type(part), ())}
            for name in sorted(names - set(part.sub_configs)):
                values.append((name, stored.get(name, ABSENT)))
        return repr(values)

    @staticmethod
    def _result_or_none(compute, *arguments):
        """Returns None if transformers fails, which leaves no result to agree with."""
        try:
            return compute(*arguments)
        except AssertionError:
            raise
        except Exception:
            return None


@contextlib.contextmanager
def _quick_model_building():
    """Removes overheads that, for hundreds of tiny models, take longer than the models do."""
    from transformers import PreTrainedConfig

    from turnout.platforms import plugins

    # The collector would walk transformers' modules, which are imported by now, again and again.
    gc.collect()
    gc.freeze()
    with (
        # transformers formats every config that it makes, for a log.
        mock.patch.object(PreTrainedConfig, "__repr__", object.__repr__),
        # It would start a pool of threads for each checkpoint.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        # Each engine looks for plugins in the metadata of every installed package.
        mock.patch.object(plugins, "entry_points", functools.cache(plugins.entry_points)),
    ):
        yield


def check_each(check, cases):
    """Runs every case, and fails with the list of those that failed."""
    failures = []
    with _quick_model_building():
        for case in cases:
            try:
                check(*case)
            except AssertionError as error:
                failures.append(f"{case}: {str(error)[:200]}")
    if failures:
        pytest.fail("\n".join(failures))
