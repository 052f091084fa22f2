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
from turnout.engine.memory import plan_memory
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
def lab(monkeypatch):
    """A step takes `seconds(side, events)`, and `change(side, events)` may tamper with what it gives."""
    lab = SimpleNamespace(now=0.0, started=[], steps=[], events=[], alive=[], overlap=False)
    lab.seconds, lab.change = lambda side, events: 0.01, lambda side, events: None
    start_engine, runners = Comparison.start_engine, weakref.WeakSet()

    def watched(self, side):
        engine = start_engine(self, side)
        engine.overlap, step = lab.overlap, engine.step
        runners.add(engine.runner)
        lab.started.append(side)
        lab.alive.append(len(runners))

        def timed():
            lab.change(side, events := step())
            lab.steps.append(side)
            lab.events += events
            lab.now += lab.seconds(side, events)
            return events

        engine.step = timed
        return engine

    monkeypatch.setattr(Comparison, "start_engine", watched)
    monkeypatch.setattr("turnout.bench.compare.rounds.perf_counter", lambda: lab.now)
    return lab


@pytest.fixture
def compare(turnout, tiny, lab):
    return lambda *flags, family="qwen3": turnout(
        "bench", "compare", tiny(family), "--b", "default", *SMALL, *flags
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


def test_a_slowdown_is_reported_with_each_metric_s_figures(compare, lab):
    lab.seconds = lambda side, events: (
        (0.05 if is_prefill(events) else 0.01) * (1.1 if side == "b" else 1)
    )
    report = report_of(compare("--json"))
    assert (report["version"], report["verdict"], report["kernels"]) == (1, "slower", [])
    for name, (a, ratio) in dict(
        throughput=(8 / 0.08, 1 / 1.1), ttft=(50, 1.1), tpot=(10, 1.1)
    ).items():
        metric = report["metrics"][name]
        assert [metric[key] for key in ("a", "b", "low", "high")] == pytest.approx(
            [a, a * ratio, ratio, ratio]
        )
        assert metric["samples"]["a"] == [pytest.approx([a, a])] * 2


def test_faster_decoding_beside_a_slower_prefill_is_mixed(compare, lab):
    lab.seconds = lambda side, events: (
        0.01 if side == "a" else 0.013 if is_prefill(events) else 0.009
    )
    report = report_of(compare("--json"))
    assert [each["verdict"] for each in report["metrics"].values()] == [
        "no detectable difference",
        "slower",
        "faster",
    ]
    assert report["verdict"] == "mixed"


def test_fresh_engines_alternate_by_step_in_balanced_order_and_no_prefix_is_reused(compare, lab):
    compare()
    assert (lab.started, lab.alive) == (list("abba"), [1, 2, 1, 2])
    assert (
        "".join(lab.steps) == ("ab" * 5 + "ba" * 5) * 3
    )  # a step for each token, and one that frees the blocks
    assert {event.num_cached_tokens for event in lab.events} == {0, None}


def test_engines_that_overlap_their_steps_alternate_by_round(compare, lab):
    lab.overlap = True
    report = report_of(compare("--json"))
    assert "".join(lab.steps) == ("a" * 5 + "b" * 10 + "a" * 5) * 3
    assert report["metrics"]["tpot"]["a"] == pytest.approx(10)


def test_the_first_round_of_an_engine_is_not_counted(compare, lab):
    lab.seconds = lambda side, events: 1 if (len(lab.steps) - 1) % 30 < 10 else 0.01
    assert (
        report_of(compare("--json"))["metrics"]["tpot"]["samples"]["b"]
        == [pytest.approx([10, 10])] * 2
    )


def test_weights_that_fit_only_once_are_compared_one_engine_at_a_time(compare, lab, monkeypatch):
    monkeypatch.setattr(type(open_device(detect())), "free_memory", lambda self: 900 << 20)
    lab.seconds = lambda side, events: 0.01 if side == "a" else 0.008
    report = report_of(outcome := compare("--json"))
    assert "two engines do not fit in memory" in outcome[2]
    assert (lab.started, lab.alive) == (list("abba"), [1] * 4)
    assert (report["method"]["interleaved"], report["verdict"]) == (False, "faster")


def test_the_kernels_that_differ_are_listed_and_default_ignores_the_variable(compare, monkeypatch):
    monkeypatch.setenv("TURNOUT_KERNELS", "attention=reference")
    status, out, _ = compare("--device=cpu", "--a=-attention.torch,-attention.numba")
    assert status == 0
    rows = [line.split() for line in out.splitlines() if line.startswith(("attention", "linear"))]
    assert rows == [["attention", "prefill,", "decode", "any", "reference", "numba"]]


def test_kernels_differ_only_over_the_token_counts_where_they_do(tiny):
    a, b = (
        setup_for(tiny("qwen3"), PRESETS["cpu"], kernels=each).plan for each in ("", "linear=torch")
    )
    found = kernel_differences(a, b)
    assert {(each["op"], each["a"], each["b"]) for each in found} == {("linear", "numba", "torch")}
    assert [
        (each["min_tokens"], each["max_tokens"]) for each in found if "qkv" in each["roles"]
    ] == [(1, 512)]


def test_outputs_that_differ_are_counted_and_placed(compare, lab):
    def change(side, events):
        if side == "b" and events and events[-1].finish_reason:
            events[-1].token_id = 999

    lab.change = change
    _, out, _ = compare()
    assert "differ in 2 of 4 requests (2 of 16 greedy tokens), first at token 3 of request 1" in out
    assert "B has 999\n" in out


def test_the_earliest_difference_is_first_and_a_setting_that_does_not_repeat_is_named():
    a, b = [[1, 2, 3], [4, 5, 6]], [[1, 2, 0], [4, 0, 0]]
    found = output_differences([a, a], [b, a])
    assert (found["differing_tokens"], found["first"]) == (3, dict(position=1, request=1, a=5, b=0))
    assert found["repeatable"] == dict(a=True, b=False)


def test_logits_that_are_not_finite_name_their_side(compare, lab):
    lab.change = lambda side, events: (
        side == "b" and events and setattr(events[0], "token_id", None)
    )
    status, _, err = compare()
    assert status == 1
    assert "error: with --b, the model's logits are not finite" in err


def test_every_request_s_image_goes_through_the_tower_in_every_round(compare, monkeypatch):
    shapes, call = [], VisionTower.__call__

    def watched(self, pieces, device):
        shapes.extend(piece.shape for piece in pieces)
        return call(self, pieces, device)

    monkeypatch.setattr(VisionTower, "__call__", watched)
    report = report_of(
        compare("--image-size=96x64", "--rounds=1", "--device=cpu", "--json", family="qwen3_vl")
    )
    assert report["workload"]["image_size"] == [96, 64]
    assert (
        shapes == [(1, 64, 96, 3)] * 16
    )  # 2 each of requests, sides, starts, and rounds with the warm-up


def test_the_cache_holds_the_whole_workload_and_little_more(tiny):
    def limits(**settings):
        return plan_memory(setup_for(tiny("qwen3"), PRESETS["h100"], **settings), 70 << 30)

    config = RoundWorkload(16, 256, 64).engine_config(setup_for(tiny("qwen3"), PRESETS["h100"]))
    blocks = limits(max_model_len=config.max_model_len, max_num_seqs=config.max_num_seqs).blocks
    assert blocks == 16 * (320 // 16 + 1) + 1


def test_the_plot_shows_the_report_s_intervals(compare, lab, tmp_path):
    lab.seconds = lambda side, events: 0.01 if side == "a" else 0.02 + len(lab.started) * 1e-5
    report = report_of(compare("--json", "--plot", tmp_path / "ab.PNG"))
    with Image.open(tmp_path / "ab.PNG") as image:
        assert image.format == "PNG"
    (axes,) = draw_plot(report).axes
    drawn = [bars.get_segments()[0][:, 0].tolist() for bars in axes.collections]
    assert drawn == [
        pytest.approx([each["low"], each["high"]]) for each in report["metrics"].values()
    ]
    assert axes.get_title("left") == "B is slower than A"


def test_the_seed_chooses_the_prompts(compare, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        Comparison,
        "run",
        lambda self, progress: drawn.append(self._prompts_by_round[0][0].token_ids),
    )
    assert [compare("--json", *flags)[0] for flags in ([], ["--seed=0"], ["--seed=1"])] == [0, 0, 0]
    assert list(drawn[0]) == list(drawn[1]) != list(drawn[2])


def test_a_plot_that_fails_at_the_end_loses_no_result(compare, lab, tmp_path):
    lab.change = lambda side, events: (tmp_path / "ab.svg").mkdir(exist_ok=True)
    status, out, err = compare("--plot", tmp_path / "ab.svg")
    assert (status, "Verdict" in out, "cannot write" in err) == (1, True, True)


def test_an_earlier_plot_is_kept(compare, lab, tmp_path):
    (tmp_path / "ab.svg").write_text("old")
    assert compare("--plot", tmp_path / "ab.svg")[0] == 0
    assert (tmp_path / "ab.1.svg").read_text() == "old"
    assert "<svg" in (tmp_path / "ab.svg").read_text()


def test_a_missing_matplotlib_is_refused_before_the_run(compare, lab, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, err = compare("--plot", tmp_path / "ab.png")
    assert (status, lab.started) == (1, [])
    assert "pip install matplotlib" in err


def test_a_refused_run_neither_makes_a_plot_nor_spoils_an_old_one(compare, tmp_path):
    (tmp_path / "old.png").write_text("old")
    for name in ("old.png", "new.png"):
        assert compare("--plot", tmp_path / name, "--starts=1")[0] == 1
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("old.png", "old")]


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
def test_bad_input_is_refused_before_any_engine_starts(compare, lab, flag, message):
    status, out, err = compare(flag)
    assert (status > 0, out, lab.started) == (True, "", [])
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("overlap", [False, True])
def test_the_calibration_counts_quiet_reports_and_found_slowdowns(
    tiny, lab, monkeypatch, capsys, overlap
):
    def ticking():  # so that waiting for the clock ends
        lab.now += 1e-6
        return lab.now

    lab.overlap = overlap
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=ticking))
    calibration.main([str(tiny("qwen3")), "--same=1", "--planted=1", *SMALL])
    planted, _, result = capsys.readouterr().out.splitlines()
    assert "ttft 1.100" in planted
    assert "tpot 1.100" in planted
    assert set(json.loads(result.removeprefix("RESULT")).items()) >= {
        ("no_difference", 1),
        ("slower", 1),
    }
