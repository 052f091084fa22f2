"""How a hybrid model's memory is divided between its recurrent state and its KV cache."""

import json
from dataclasses import replace

import pytest

from tests.support.described import GIB, H100, setup_for
from turnout.bench.engine.floors import DecoderCosts
from turnout.bench.engine.workloads import StepShape
from turnout.engine.kv_cache.tensors import block_bytes
from turnout.engine.startup.memory import plan_memory
from turnout.platforms.presets import PRESETS

# The sizes of Qwen3.5-27B and Qwen3.5-0.8B.
LARGE = dict(
    num_hidden_layers=64,
    hidden_size=5120,
    intermediate_size=17408,
    num_attention_heads=24,
    num_key_value_heads=4,
    linear_num_value_heads=48,
    tie_word_embeddings=False,
)
SMALL = dict(
    num_hidden_layers=24,
    hidden_size=1024,
    intermediate_size=3584,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
)
LARGE_SLOT_BYTES = 48 * (48 * 128 * 128 * 4 + 4 * 10240 * 2)


@pytest.fixture
def sized(tiny, tmp_path):
    def write_config(sizes):
        config = json.loads((tiny("qwen3_5_text") / "config.json").read_text())
        config.update(sizes, vocab_size=248320, head_dim=256, max_position_embeddings=262144)
        config.update(linear_num_key_heads=16, linear_key_head_dim=128, linear_value_head_dim=128)
        config["rope_parameters"]["mrope_section"] = [11, 11, 10]
        pattern = ["linear_attention"] * 3 + ["full_attention"]
        config["layer_types"] = pattern * (sizes["num_hidden_layers"] // 4)
        config["full_attention_interval"] = 4
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write_config


def plan(folder, **settings):
    return plan_memory(setup_for(folder, load_format="dummy", **settings), H100.memory - GIB // 2)


@pytest.mark.parametrize(
    ("quantization", "min_seqs", "min_length"), [("fp8", 96, 262144), (None, 24, 65536)]
)
def test_concurrency_follows_from_the_memory_and_the_user_is_told(
    sized, quantization, min_seqs, min_length
):
    memory = plan(sized(LARGE), quantization=quantization)
    num_slots = memory.num_state_slots - 1
    assert min_seqs <= memory.max_num_seqs <= num_slots * 7 / 8
    assert memory.cache_length >= min_length
    assert memory.summary.endswith(f"GiB of recurrent state in {num_slots} slots")
    assert memory.warnings[0].startswith(
        f"max_num_seqs is limited to {memory.max_num_seqs} of 256, because each sequence takes 148"
    )


@pytest.mark.parametrize("num_bytes", [312 << 20, GIB, 20 * 10**9])
@pytest.mark.parametrize("max_num_seqs", [None, 1, 256])
def test_kv_cache_memory_bytes_covers_the_state_too(sized, num_bytes, max_num_seqs):
    settings = dict(kv_cache_memory_bytes=num_bytes, max_num_seqs=max_num_seqs)
    setup = setup_for(sized(LARGE), **settings)
    memory = plan_memory(setup, H100.memory)
    one_block = block_bytes(memory.kv_cache_spec, setup.requirements.paged_caches)
    used = (memory.num_blocks - 1) * one_block + memory.num_state_slots * LARGE_SLOT_BYTES
    assert num_bytes - one_block < used <= num_bytes
    assert 1 <= memory.max_num_seqs < memory.num_state_slots
    assert memory.cache_length >= 16


def test_the_user_s_max_num_seqs_takes_up_to_two_thirds(sized):
    settings = dict(
        kv_cache_memory_bytes=20 * 10**9, enable_prefix_caching=False, max_model_len=8192
    )
    counts = [
        plan(sized(LARGE), quantization="fp8", max_num_seqs=count, **settings).max_num_seqs
        for count in (None, 70, 256)
    ]
    assert counts == [63, 70, 85]


def test_the_state_takes_what_short_contexts_cannot_use(sized):
    memory = plan(sized(LARGE), quantization="fp8", max_model_len=128)
    assert memory.num_state_slots * LARGE_SLOT_BYTES > 30 * GIB
    assert memory.num_blocks - 1 == memory.max_num_seqs * 128 // 16


def test_the_user_s_context_comes_before_concurrency(sized):
    default = plan(sized(LARGE))
    memory = plan(sized(LARGE), max_model_len=default.cache_length + 30000)
    assert memory.cache_length == memory.max_model_len
    assert memory.max_num_seqs < default.max_num_seqs


def test_no_memory_is_kept_for_the_logits_of_sequences_that_cannot_run(sized):
    default = plan(sized(LARGE))
    explicit = plan(sized(LARGE), max_num_seqs=default.max_num_seqs)
    assert default.summary == explicit.summary


def test_a_tight_plan_names_the_sequences_that_it_ends_up_with(sized):
    memory = plan(sized(LARGE), gpu_memory_utilization=0.69)
    assert memory.warnings[0].startswith("memory is tight")
    assert memory.warnings[0].endswith(f"max_num_seqs {memory.max_num_seqs}")


@pytest.mark.parametrize(("gib", "num_snapshots"), [(4, 32), (2, 8)])  # a full context takes 3 GiB
def test_one_sequence_gives_up_context_for_only_a_few_snapshots(sized, gib, num_snapshots):
    memory = plan(sized(SMALL), kv_cache_memory_bytes=gib * GIB, max_num_seqs=1)
    assert memory.num_state_slots == 2 + num_snapshots


@pytest.mark.parametrize("caching", [True, False])
def test_the_user_is_told_if_no_snapshot_fits(sized, caching):
    memory = plan(sized(SMALL), kv_cache_memory_bytes=64 << 20, enable_prefix_caching=caching)
    assert memory.summary.endswith("in 1 slot")
    assert any("prefix caching has no effect" in line for line in memory.warnings) == caching


def test_a_cache_with_no_room_for_one_state_is_refused(sized):
    with pytest.raises(ValueError, match="smallest KV cache with recurrent state for this model"):
        plan(sized(LARGE), kv_cache_memory_bytes=200 << 20)


@pytest.mark.parametrize("gib", [16, 256])
def test_a_cpu_gives_the_state_at_most_2_gib(sized, gib):
    setup = setup_for(sized(SMALL), replace(PRESETS["cpu"], memory=gib * GIB))
    memory = plan_memory(setup, gib * GIB * 3 // 4)
    assert (memory.max_num_seqs, memory.cache_length >= 65536) == (64, True)
    assert "2.0 GiB of recurrent state" in memory.summary


def test_explain_shows_the_state_of_each_rank(sized, turnout):
    command = ["explain", sized(LARGE), "--platform", "h100"]
    report = json.loads(turnout(*command, "--json")[1])
    assert report["model"]["recurrent_state_bytes"] == LARGE_SLOT_BYTES
    _, out, _ = turnout(*command, "--tensor-parallel-size", "2")
    assert "73.9 MiB of recurrent state for each sequence and each snapshot" in out


def test_a_decode_s_floor_reads_and_writes_each_sequence_s_state(sized):
    costs = DecoderCosts(setup_for(sized(LARGE)))
    one, two = (costs.step_cost(StepShape(count, 1, is_decode=True)).bytes for count in (1, 2))
    assert two - one == pytest.approx(2 * LARGE_SLOT_BYTES, rel=0.01)
