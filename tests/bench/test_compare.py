"""The command on tiny models, by a clock that only the engines' steps move."""

import json
import sys
import weakref
from types import SimpleNamespace

import pytest
from PIL import Image

from benchmarks import calibration
from tests.support.described import setup_for
from turnout.bench.compare.comparison import Comparison
from turnout.bench.compare.differences import kernel_differences, output_differences
from turnout.bench.compare.report import draw_plot
from turnout.bench.compare.workload import RoundWorkload
from turnout.engine.startup.memory import plan_memory
from turnout.models.vision import VisionTower
from turnout.platforms.backends import detect, open_device
from turnout.platforms.presets import PRESETS

SMALL = (
    "--no-trial",
    "--dtype=float32",
    "--starts=2",
    "--rounds=2",
    "--num-prompts=2",
    "--output-len=4",
)


@pytest.fixture
def fake_clock(monkeypatch):
    """Records the engines' steps, and makes each take `seconds(side, events)`.

    `change(side, events)` may tamper with a step's events.
    """
    fake_clock = SimpleNamespace(now=0.0, started=[], steps=[], events=[], alive=[], overlap=False)
    fake_clock.seconds = lambda side, events: 0.01
    fake_clock.change = lambda side, events: None
    start_engine = Comparison.start_engine
    runners = weakref.WeakSet()

    def watched(self, side):
        engine = start_engine(self, side)
        engine.overlap = fake_clock.overlap
        step = engine.step
        runners.add(engine.runner)
        fake_clock.started.append(side)
        fake_clock.alive.append(len(runners))

        def timed():
            events = step()
            fake_clock.change(side, events)
            fake_clock.steps.append(side)
            fake_clock.events += events
            fake_clock.now += fake_clock.seconds(side, events)
            return events

        engine.step = timed
        return engine

    monkeypatch.setattr(Comparison, "start_engine", watched)
    monkeypatch.setattr("turnout.bench.compare.rounds.perf_counter", lambda: fake_clock.now)
    return fake_clock


@pytest.fixture
def compare(turnout, tiny, fake_clock):
    return lambda *flags, family="qwen3": turnout(
        "bench", "compare", tiny(family), "--b", "default", *SMALL, "--no-quality", *flags
    )


def report_of(outcome):
    status, out, err = outcome
    assert status == 0, err
    return json.loads(out)


def is_prefill(events):
    return any(event.num_cached_tokens is not None for event in events)


@pytest.mark.exhaustive
def test_a_setting_against_itself_differs_in_nothing(compare):
    status, out, _ = compare()
    assert status == 0
    assert "No kernel differs" in out
    assert out.count("1.000 to 1.000   no detectable difference") == 3
    assert "the same: all 16 greedy tokens of 4 requests\n" in out
    assert "Verdict   No detectable difference. Differences under 1% do not count." in out


def test_a_slowdown_is_reported_with_each_metric_s_figures(compare, fake_clock):
    fake_clock.seconds = lambda side, events: (
        (0.05 if is_prefill(events) else 0.01) * (1.1 if side == "b" else 1)
    )
    report = report_of(compare("--json"))
    assert (report["version"], report["verdict"], report["kernels"]) == (1, "slower", [])
    for name, (a, ratio) in dict(
        throughput=(8 / 0.08, 1 / 1.1), ttft=(50, 1.1), tpot=(10, 1.1)
    ).items():
        metric = report["metrics"][name]
        figures = [metric[key] for key in ("a", "b", "low", "high")]
        assert figures == pytest.approx([a, a * ratio, ratio, ratio])
        assert metric["samples"]["a"] == [pytest.approx([a, a])] * 2


def test_faster_decoding_beside_a_slower_prefill_is_mixed(compare, fake_clock):
    fake_clock.seconds = lambda side, events: (
        0.01 if side == "a" else 0.013 if is_prefill(events) else 0.009
    )
    report = report_of(compare("--json"))
    verdicts = [metric["verdict"] for metric in report["metrics"].values()]
    assert verdicts == ["no detectable difference", "slower", "faster"]
    assert report["verdict"] == "mixed"


def test_fresh_engines_alternate_by_step_in_balanced_order_and_no_prefix_is_reused(
    compare, fake_clock
):
    compare()
    assert (fake_clock.started, fake_clock.alive) == (list("abba"), [1, 2, 1, 2])
    # A step for each token, and one that frees the blocks.
    assert "".join(fake_clock.steps) == ("ab" * 5 + "ba" * 5) * 3
    assert {event.num_cached_tokens for event in fake_clock.events} == {0, None}


def test_engines_that_overlap_their_steps_alternate_by_round(compare, fake_clock):
    fake_clock.overlap = True
    report = report_of(compare("--json"))
    assert "".join(fake_clock.steps) == ("a" * 5 + "b" * 10 + "a" * 5) * 3
    assert report["metrics"]["tpot"]["a"] == pytest.approx(10)


def test_the_first_round_of_an_engine_is_not_counted(compare, fake_clock):
    fake_clock.seconds = lambda side, events: 1 if (len(fake_clock.steps) - 1) % 30 < 10 else 0.01
    samples = report_of(compare("--json"))["metrics"]["tpot"]["samples"]["b"]
    assert samples == [pytest.approx([10, 10])] * 2


def test_weights_that_fit_only_once_are_compared_one_engine_at_a_time(
    compare, fake_clock, monkeypatch
):
    monkeypatch.setattr(type(open_device(detect())), "free_memory", lambda self: 900 << 20)
    fake_clock.seconds = lambda side, events: 0.01 if side == "a" else 0.008
    outcome = compare("--json")
    report = report_of(outcome)
    assert "two engines do not fit in memory" in outcome[2]
    assert (fake_clock.started, fake_clock.alive) == (list("abba"), [1] * 4)
    assert (report["method"]["interleaved"], report["verdict"]) == (False, "faster")


def test_the_kernels_that_differ_are_listed_and_default_ignores_the_variable(compare, monkeypatch):
    monkeypatch.setenv("TURNOUT_KERNELS", "attention=reference")
    status, out, _ = compare("--device=cpu", "--a=-attention.torch,-attention.numba")
    assert status == 0
    rows = [line.split() for line in out.splitlines() if line.startswith(("attention", "linear"))]
    assert rows == [["attention", "prefill,", "decode", "any", "reference", "numba"]]


def test_kernels_differ_only_over_the_token_counts_where_they_do(tiny):
    a, b = (
        setup_for(tiny("qwen3"), PRESETS["cpu"], kernels=kernels).plan
        for kernels in ("", "linear=torch")
    )
    found = kernel_differences(a, b)
    assert {(difference["op"], difference["a"], difference["b"]) for difference in found} == {
        ("linear", "numba", "torch")
    }
    qkv_ranges = [
        (difference["min_tokens"], difference["max_tokens"])
        for difference in found
        if "qkv" in difference["roles"]
    ]
    assert qkv_ranges == [(1, 512)]


def test_outputs_that_differ_are_counted_and_placed(compare, fake_clock):
    def change(side, events):
        if side == "b" and events and events[-1].finish_reason:
            events[-1].token_ids[-1] = 999

    fake_clock.change = change
    _, out, _ = compare()
    assert "differ in 2 of 4 requests (2 of 16 greedy tokens), first at token 3 of request 1" in out
    assert "B has 999\n" in out


def test_the_earliest_difference_is_first_and_a_setting_that_does_not_repeat_is_named():
    a = [[1, 2, 3], [4, 5, 6]]
    b = [[1, 2, 0], [4, 0, 0]]
    found = output_differences([a, a], [b, a])
    assert (found["differing_tokens"], found["first"]) == (3, dict(position=1, request=1, a=5, b=0))
    assert found["repeatable"] == dict(a=True, b=False)


def test_logits_that_are_not_finite_name_their_side(compare, fake_clock):
    def drop_token(side, events):
        if side == "b" and events:
            events[0].token_ids.clear()

    fake_clock.change = drop_token
    status, _, err = compare()
    assert status == 1
    assert "error: with --b, the model's logits are not finite" in err


def test_every_request_s_image_goes_through_the_tower_in_every_round(compare, monkeypatch):
    shapes = []
    call = VisionTower.__call__

    def watched(self, items, device):
        shapes.extend(item.shape for item in items)
        return call(self, items, device)

    monkeypatch.setattr(VisionTower, "__call__", watched)
    report = report_of(
        compare("--image-size=96x64", "--rounds=1", "--device=cpu", "--json", family="qwen3_vl")
    )
    assert report["workload"]["image_size"] == [96, 64]
    # There are two each of requests, sides, starts, and rounds with the warm-up.
    assert shapes == [(1, 64, 96, 3)] * 16


def test_the_cache_holds_the_whole_workload_and_little_more(tiny):
    def limits(**settings):
        return plan_memory(setup_for(tiny("qwen3"), PRESETS["h100"], **settings), 70 << 30)

    config = RoundWorkload(16, 256, 64).engine_config(setup_for(tiny("qwen3"), PRESETS["h100"]))
    blocks = limits(max_model_len=config.max_model_len, max_num_seqs=config.max_num_seqs).num_blocks
    assert blocks == 16 * (320 // 16 + 1) + 1


def test_the_plot_shows_the_report_s_intervals(compare, fake_clock, tmp_path):
    fake_clock.seconds = lambda side, events: (
        0.01 if side == "a" else 0.02 + len(fake_clock.started) * 1e-5
    )
    report = report_of(compare("--json", "--plot", tmp_path / "ab.PNG"))
    with Image.open(tmp_path / "ab.PNG") as image:
        assert image.format == "PNG"
    (axes,) = draw_plot(report).axes
    drawn = [bars.get_segments()[0][:, 0].tolist() for bars in axes.collections]
    assert drawn == [
        pytest.approx([metric["low"], metric["high"]]) for metric in report["metrics"].values()
    ]
    assert axes.get_title("left") == "B is slower than A"


def test_the_seed_chooses_the_prompts(compare, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        Comparison,
        "run",
        lambda self, progress: drawn.append(self._prompts_by_round[0]["a"][0].token_ids),
    )
    assert [compare("--json", *flags)[0] for flags in ([], ["--seed=0"], ["--seed=1"])] == [0, 0, 0]
    assert list(drawn[0]) == list(drawn[1]) != list(drawn[2])


def test_a_plot_that_fails_at_the_end_loses_no_result(compare, fake_clock, tmp_path):
    fake_clock.change = lambda side, events: (tmp_path / "ab.svg").mkdir(exist_ok=True)
    status, out, err = compare("--plot", tmp_path / "ab.svg")
    assert (status, "Verdict" in out, "cannot write" in err) == (1, True, True)


def test_an_earlier_plot_is_kept(compare, fake_clock, tmp_path):
    (tmp_path / "ab.svg").write_text("old")
    assert compare("--plot", tmp_path / "ab.svg")[0] == 0
    assert (tmp_path / "ab.1.svg").read_text() == "old"
    assert "<svg" in (tmp_path / "ab.svg").read_text()


def test_a_missing_matplotlib_is_refused_before_the_run(compare, fake_clock, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, err = compare("--plot", tmp_path / "ab.png")
    assert (status, fake_clock.started) == (1, [])
    assert "pip install matplotlib" in err


def test_a_refused_run_neither_makes_a_plot_nor_spoils_an_old_one(compare, tmp_path):
    (tmp_path / "old.png").write_text("old")
    for name in ("old.png", "new.png"):
        assert compare("--plot", tmp_path / name, "--starts=1")[0] == 1
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("old.png", "old")]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--plot=ab.bmp", "must end in one of .png, .svg, .pdf"),
        ("--plot=no/such/folder/ab.png", "cannot write no/such/folder/ab.png: No such file"),
        ("--b=rope=fast", "'fast' is not a known provider of rope"),
        ("--kernels=reference", "--kernels cannot go with bench compare"),
        ("--plan=plan.json", "--plan cannot go with bench compare"),
        ("--starts=1", "--starts must be an integer of at least 2"),
        ("--rounds=0", "--rounds must be an integer of at least 1"),
        ("--threshold=5", "--threshold must be a finite number from 0 to 1"),
        ("--num-prompts=0", "--num-prompts must be an integer of at least 1"),
        ("--output-len=1", "--output-len must be an integer of at least 2"),
        (
            "--input-len=9999999",
            "each request has 10000003 tokens of prompt and reply, but max_model_len is",
        ),
        ("--max-model-len=20", "but max_model_len is 20"),
        ("--image-size=64x64", "the model takes only text"),
        ("--image-size=0x64", "must be WIDTHxHEIGHT"),
    ],
)
def test_bad_input_is_refused_before_any_engine_starts(compare, fake_clock, flag, message):
    status, out, err = compare(flag)
    assert (status > 0, out, fake_clock.started) == (True, "", [])
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("overlap", [False, True])
def test_the_calibration_counts_quiet_reports_and_found_slowdowns(
    tiny, fake_clock, monkeypatch, capsys, overlap
):
    def ticking():  # so that waiting for the clock ends
        fake_clock.now += 1e-6
        return fake_clock.now

    fake_clock.overlap = overlap
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=ticking))
    calibration.main([str(tiny("qwen3")), "--same=1", "--planted=1", *SMALL])
    planted, _, result = capsys.readouterr().out.splitlines()
    assert "ttft 1.100" in planted
    assert "tpot 1.100" in planted
    assert set(json.loads(result.removeprefix("RESULT")).items()) >= {
        ("no_difference", 1),
        ("slower", 1),
    }
