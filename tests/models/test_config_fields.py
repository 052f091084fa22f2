"""Every field of config.json gives transformers' result, or a refusal that names it."""

import dataclasses
import functools
import json
import shutil

import pytest

from tests.support.cases import exhaustive
from tests.support.engines import assert_same
from tests.support.record import TOO_OLD
from tests.support.sweep import ABSENT, Sweep, check_each, declared_keys, edit_json
from tests.support.tiny import ARCHITECTURES, FAMILIES, decoder_config
from turnout.config.schema import Schema
from turnout.models import families

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning:transformers"),
    pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated:FutureWarning"),
]

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256)
LLAMA3 = dict(YARN, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
# Other values for every key that any family knows. Each is tried at each level of each family.
CHANGES = dict(
    transformers_version=["4.40.0"],
    architectures=[["LLaMAForCausalLM"]],
    dtype=["float16"],
    torch_dtype=["float32"],
    quantization_config=[dict(quant_method="mxfp4")],
    compression_config=[dict(sparsity_config=dict(format="dense"))],
    output_hidden_states=[True],
    return_dict=[False],
    chunk_size_feed_forward=[2],
    is_encoder_decoder=[True],
    id2label=[{"0": "a", "1": "b", "2": "c"}],
    label2id=[{"a": 0}],
    problem_type=["regression"],
    initializer_range=[0.5],
    per_layer_config=[{"1": {"rms_norm_eps": 0.5}}],
    configuration_files=[["config.4.0.0.json"]],
    is_causal=[False, True],
    kv_sharing_modes=[["own", "reuse"]],
    # The decoder
    vocab_size=[300],
    hidden_size=[384],
    intermediate_size=[64],
    num_hidden_layers=[1, 7],
    num_attention_heads=[8],
    num_key_value_heads=[1],
    head_dim=[16],
    hidden_act=["swish", "gelu", "relu2"],
    max_position_embeddings=[4096],
    rms_norm_eps=[0.1],
    use_cache=[False],
    pad_token_id=[65],
    bos_token_id=[66],
    eos_token_id=[67],
    pretraining_tp=[2],
    tie_word_embeddings=[True, False],
    attention_bias=[True, False],
    attention_dropout=[0.5],
    mlp_bias=[True],
    use_sliding_window=[True, False],
    sliding_window=[5, 100_000],
    max_window_layers=[0],
    layer_types=[
        ["full_attention", "sliding_attention"],
        ["full_attention"] * 2,
        ["linear_attention"] * 2,
    ],
    attention_chunk_size=[4],
    rope_theta=[50.0],
    rope_scaling=[dict(rope_type="dynamic", factor=2.0)],
    rope_parameters=[dict(rope_type="default", rope_theta=70.0)],
    partial_rotary_factor=[0.5],
    original_max_position_embeddings=[32],
    # Linear attention
    full_attention_interval=[1, 3],
    linear_num_key_heads=[2, 4],
    linear_num_value_heads=[3],
    linear_key_head_dim=[32],
    linear_value_head_dim=[16],
    linear_conv_kernel_dim=[3],
    output_gate_type=["swish", "sigmoid"],
    # The experts
    num_local_experts=[4],
    num_experts=[4],
    num_experts_per_tok=[2],
    moe_intermediate_size=[64],
    shared_expert_intermediate_size=[64],
    norm_topk_prob=[False],
    decoder_sparse_step=[2, 0],
    mlp_only_layers=[[], [0], [1, 7], 1],
    swiglu_alpha=[1.0],
    swiglu_limit=[2.0],
    router_aux_loss_coef=[0.5],
    output_router_logits=[True],
    # The config that holds the towers
    image_token_id=[270],
    video_token_id=[271],
    audio_token_id=[272],
    image_token_index=[270],
    video_token_index=[271],
    audio_token_index=[272],
    vision_start_token_id=[273],
    vision_end_token_id=[274],
    audio_start_token_id=[275],
    audio_end_token_id=[276],
    user_token_id=[68],
    position_id_per_seconds=[10],
    seconds_per_chunk=[1],
    # The vision tower
    depth=[4, 6],
    num_heads=[4],
    in_channels=[1],
    patch_size=[8],
    spatial_merge_size=[1],
    temporal_patch_size=[1],
    tokens_per_second=[7],
    window_size=[56],
    out_hidden_size=[32],
    fullatt_block_indexes=[[0]],
    num_position_embeddings=[49],
    deepstack_visual_indexes=[[3, 0, 1], [1, 1, 2]],
    # The audio tower
    num_mel_bins=[80],
    encoder_layers=[1],
    encoder_attention_heads=[4],
    encoder_ffn_dim=[32],
    d_model=[32],
    dropout=[0.5],
    activation_function=["gelu_new", "relu"],
    activation_dropout=[0.5],
    scale_embedding=[True],
    max_source_positions=[200],
    n_window=[50],
    output_dim=[32],
)
ROPE_CHANGES = dict(
    rope_theta=[50.0],
    rope_type=["default", "linear", "longrope"],
    type=["linear"],
    partial_rotary_factor=[0.5],
    factor=[2.0, 0.5],
    original_max_position_embeddings=[32, 32768],
    attention_factor=[1.5],
    beta_fast=[8.0, 0, 0.5],
    beta_slow=[4.0],
    short_factor=[[2.0]],
    long_factor=[[2.0]],
    low_freq_factor=[2.0, 8.0],
    high_freq_factor=[16.0],
    mscale=[2.0],
    mscale_all_dim=[3.0],
    truncate=[False],
    mrope_section=[[16, 8, 8], [1, 2, 3]],
    mrope_interleaved=[True, False],
)
SWEPT_FAMILIES = [
    *FAMILIES,
    "qwen3_moe",
    *map(exhaustive, ["qwen3_vl_moe", "qwen3_5_moe", "qwen3_5_text"]),
]
SUB_CONFIGS = {"text_config", "vision_config", "audio_config"}
# Attributes that transformers looks for in configs whose schema need not declare them.
HARMLESS_READS = {
    "transformers_weights",  # which test_loading.py covers
    "auto_map",  # remote code, which is never trusted
    "fusion_config",  # the same maths in other modules
    "head_dim",  # sizes only the rotary table there, so that any other value fails
    "max_position_embeddings",  # a warning about the length
    "tie_word_embeddings",  # of a part that has no head
    "number_of_conv_states",  # of its cache, whose further states no layer would use
    # For training
    "gradient_checkpointing",
    "init_std",
    "output_router_logits",
    "initializer_factor",
    # Places to look for the decoder's config
    "decoder",
    "generator",
    "text_config",
    "text_encoder",
    # Other families' arguments
    "vision_aspect_ratio",
    "vision_feature_layer",
    "vision_feature_select_strategy",
}


@pytest.fixture(scope="module")
def sweeps(tiny, tmp_path_factory):
    """Returns a family's sweep. YaRN and the window are on, so that their settings count."""

    @functools.cache
    def sweep(family):
        changes = dict(num_hidden_layers=2)
        if family == "gpt_oss":
            changes |= dict(layer_types=None, num_local_experts=6)
        changes["rope_scaling"] = (decoder_config(family)["rope_scaling"] or {}) | YARN
        if family not in ("llama", "gpt_oss", "qwen3_5", "qwen3_vl", "qwen3_vl_moe"):
            changes |= dict(use_sliding_window=True, sliding_window=8, max_window_layers=1)
        folder = shutil.copytree(tiny(family, **changes), tmp_path_factory.mktemp("sweep") / family)
        if family != "qwen2_5_omni":
            return Sweep(folder)
        # Left alone, Omni pads sound to 30 seconds and enlarges each frame to 128 tokens.
        edit_json(folder / "preprocessor_config.json", dict(chunk_length=3))
        return Sweep(folder, min_pixels=3136, max_pixels=20_000)

    yield sweep
    sweep.cache_clear()


def schemas_by_level(name):
    """Returns a family's schemas, by the path to their object in config.json."""
    family = families.find_family({"model_type": name})
    if family.composite_schema is None:
        return {(): family.schema}
    outer = (family.composite_key,) if family.composite_key else ()
    schemas = {outer: family.composite_schema, (*outer, "text_config"): family.schema}
    for key, tower in (("vision_config", family.vision), ("audio_config", family.audio)):
        if tower:
            schemas[(*outer, key)] = tower.schema
    return schemas


def schemas_and_classes(name):
    """Yields each of a family's schemas with the class that it mirrors."""
    from transformers import CONFIG_MAPPING

    for path, schema in schemas_by_level(name).items():
        config_class = CONFIG_MAPPING[name]
        for key in path:
            config_class = config_class.sub_configs[key]
        yield schema, config_class


def levels(section, path=()):
    """Returns the path to each config in config.json, with its content."""
    result = [(path, section)]
    for key in section:
        if key in SUB_CONFIGS or key == "thinker_config":
            result += levels(section[key], (*path, key))
    return result


def decoder_level(sweep):
    """Returns the path to the decoder's config, and its content."""
    config = json.loads((sweep.folder / "config.json").read_text())
    (level,) = [(path, section) for path, section in levels(config) if "vocab_size" in section]
    return level


def test_every_family_has_a_tiny_checkpoint():
    assert sorted(family.model_types[0] for family in families.FAMILIES) == sorted(ARCHITECTURES)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_field_of_transformers_is_declared_with_its_default(family):
    from transformers.modeling_rope_utils import RopeParameters

    for schema, config_class in schemas_and_classes(family):
        defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
        assert set(defaults) <= declared_keys(schema) <= set(CHANGES) | SUB_CONFIGS, config_class
        if TOO_OLD:  # Its classes lack some of the fields and aliases
            continue
        as_json = json.loads(json.dumps({key: defaults[key] for key in schema.defaults}))
        assert schema.defaults == as_json, config_class
        assert schema.aliases == config_class.attribute_map, config_class
        if "rope_theta" in schema.extras:
            assert schema.extras["rope_theta"] == config_class.default_theta, config_class
    assert set(RopeParameters.__annotations__) <= set(ROPE_CHANGES)


@pytest.mark.skipif(TOO_OLD, reason="the schemas follow transformers 5.27")
@pytest.mark.parametrize("family", SWEPT_FAMILIES)
def test_every_key_that_transformers_reads_is_declared(sweeps, family):
    """Its code also reads keys that are no fields, such as is_causal."""
    from transformers import GenerationConfig

    generation_keys = set(GenerationConfig().to_dict())
    for schema, config_class in schemas_and_classes(family):
        reads = sweeps(family).reads[config_class]
        non_fields = {name for name in reads if not hasattr(config_class, name)}
        undeclared = non_fields - HARMLESS_READS - generation_keys - declared_keys(schema)
        assert sorted(undeclared) == [], config_class


def ignored_by_older_transformers(key, path):
    if key == "num_hidden_layers":
        return "vision_config" in path
    return key in ("swiglu_alpha", "swiglu_limit")


def field_cases(sweep, family, declared):
    """Returns changes to config.json, each with the path to its level.

    With `declared`, they are to the keys of that level's class, and at the decoder's level to those
    of any family's decoder. Otherwise they are to all other keys.
    """
    decoder_keys = {key for other in families.FAMILIES for key in declared_keys(other.schema)}
    cases = []
    for path, section in levels(json.loads((sweep.folder / "config.json").read_text())):
        level_keys = declared_keys(schemas_by_level(family).get(path, Schema()))
        if "vocab_size" in section:
            level_keys |= decoder_keys
        for key, values in CHANGES.items():
            if (key in level_keys) != declared:
                continue
            if TOO_OLD and ignored_by_older_transformers(key, path):
                continue
            for value in (*values, None, ABSENT):
                if value != section.get(key, ABSENT):
                    cases.append(({key: value}, path))
    return cases


@pytest.mark.parametrize("family", SWEPT_FAMILIES)
def test_each_field_changed_left_out_or_null(sweeps, family):
    sweep = sweeps(family)
    assert_same(sweep.output(), sweep.baseline)
    check_each(sweep.check_config, field_cases(sweep, family, declared=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_each_field_at_a_level_where_it_does_not_belong(sweeps, family):
    check_each(sweeps(family).check_config, field_cases(sweeps(family), family, declared=False))


@pytest.mark.parametrize(
    ("family", "base"),
    [("llama", LLAMA3), ("qwen3", YARN), ("qwen2_5_vl", None), ("qwen3_vl", None)],
)
def test_each_rope_parameter_changed_left_out_or_null(sweeps, family, base):
    sweep = sweeps(family)
    path, section = decoder_level(sweep)
    keys = ROPE_CHANGES if base else ["rope_type", "mrope_section", "mrope_interleaved"]
    with sweep.edited("config.json", dict(rope_scaling=base or section["rope_scaling"]), path):
        cases = [
            ({key: value}, (*path, "rope_scaling"))
            for key in keys
            for value in (*ROPE_CHANGES[key], None, ABSENT)
        ]
        check_each(sweep.check_config, cases)


def test_a_partial_rotation_has_transformers_precedence(sweeps):
    """The factor in rope_parameters wins, then the one beside them, then the family's quarter."""
    sweep = sweeps("qwen3_5")
    path, _ = decoder_level(sweep)
    half = dict(YARN, rope_theta=10.0, mrope_section=[6, 5, 5])
    quarter = dict(half, mrope_section=[3, 3, 2])
    for changes in [
        dict(rope_parameters=dict(half, partial_rotary_factor=0.5), partial_rotary_factor=1.0),
        dict(rope_parameters=half, partial_rotary_factor=0.5),
        dict(rope_parameters=quarter),
        dict(rope_scaling=quarter),
    ]:
        with sweep.edited("config.json", changes, path):
            assert_same(sweep.output(), sweep.expected())


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen2_5_vl", "qwen3_vl"])
def test_rope_settings_in_several_places_have_transformers_precedence(sweeps, family):
    sweep = sweeps(family)
    path, section = decoder_level(sweep)
    sections = {
        key: value for key, value in section["rope_scaling"].items() if key == "mrope_section"
    }
    saved = dict(sections, rope_type="default", rope_theta=70.0)
    added = dict(sections, type="yarn", factor=4.0, original_max_position_embeddings=256)
    for changes in [
        dict(rope_parameters=saved, rope_scaling=added),
        dict(rope_parameters=saved, rope_scaling=added, rope_theta=ABSENT),
        dict(rope_parameters=saved, rope_scaling={}, partial_rotary_factor=0.5),
        dict(rope_parameters=sections, rope_scaling=None),
    ]:
        with sweep.edited("config.json", changes, path):
            assert_same(sweep.output(), sweep.expected())


def test_a_theta_that_rope_scaling_displaces_is_reported(sweeps, caplog):
    sweep = sweeps("llama")
    with sweep.edited(
        "config.json", dict(rope_parameters=dict(rope_type="default", rope_theta=70.0))
    ):
        sweep.output()
    assert "their rope_theta of 70.0 is not used; copy it into rope_scaling" in caplog.text


def test_text_config_hides_the_flat_fields_beside_it(sweeps):
    sweep = sweeps("qwen2_5_vl")
    _, flat = decoder_level(sweep)
    nested = {
        key: flat[key]
        for key in flat
        if key not in ("rms_norm_eps", "rope_theta", "model_type", *SUB_CONFIGS)
    }
    changes = dict(text_config=nested, rms_norm_eps=0.1, rope_theta=50.0, rope_scaling=None)
    with sweep.edited("config.json", changes):
        assert_same(sweep.output(), sweep.expected())


@pytest.mark.parametrize(
    "changes",
    [
        dict(architectures=ABSENT),
        dict(architectures=["LLaMAForCausalLM"]),
        dict(model_type=ABSENT),
        dict(hidden_act="swish"),
        dict(unsloth_version="2025.1", _name_or_path="a/b", num_experts=4, is_causal=True),
        dict(sliding_window=8192, use_sliding_window=False),
    ],
    ids=str,
)
def test_what_changes_nothing_does_not_stop_a_start(sweeps, changes):
    sweep = sweeps("llama")
    with sweep.edited("config.json", changes):
        assert_same(sweep.output(), sweep.baseline)
