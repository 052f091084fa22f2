"""Measures whether `turnout bench compare` can be trusted on this machine, by the real clock.

    python benchmarks/calibration.py MODEL [--same 10] [--planted 3] [--minutes M] [FLAGS]

FLAGS are those of `bench compare`. It compares a setting with itself, and then with a copy that
wastes time in its steps. Every comparison starts its own engines, so starts take most of the time:
a small model and --starts 3 shorten it most. The last line printed is RESULT and a JSON object.
"""

import argparse
import json
import math
import time

from turnout.bench.compare.comparison import Comparison
from turnout.bench.compare.intervals import NO_DIFFERENCE, SLOWER
from turnout.bench.compare.report import describe_interval
from turnout.cli.bench_compare import add_comparison_flags, comparison_arguments


def slow_down(engine, fraction):
    """Makes an engine's steps take longer by a fraction.

    Overlap would hide a short wait behind the device's work, so there the waits are saved up for
    the steps that give first tokens, and for the last step. One step's work still hides, which
    makes the slowdown a little less than the fraction.
    """
    step = engine.step
    delay = 0.0

    def slow_step():
        nonlocal delay
        start = time.perf_counter()
        events = step()
        now = time.perf_counter()
        delay += fraction * (now - start)
        is_hidden = engine.overlap and engine.has_work
        gives_first_token = any(event.num_cached_tokens is not None for event in events)
        if gives_first_token or not is_hidden:
            while time.perf_counter() < now + delay:  # a sleep would overshoot
                pass
            delay = 0.0
        return events

    engine.step = slow_step


class Planted(Comparison):
    slowdown = 0.0

    def start_engine(self, side):
        engine = super().start_engine(side)
        if side == "b" and self.slowdown:
            slow_down(engine, self.slowdown)
        return engine


def count(reports, holds):
    """Returns in how many reports a condition holds for every metric."""
    return sum(all(map(holds, report["metrics"].values())) for report in reports)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--same", type=int, default=10, help="comparisons of the setting with itself"
    )
    parser.add_argument("--planted", type=int, default=3, help="comparisons with a slowdown")
    parser.add_argument("--slowdown", type=float, default=0.1)
    parser.add_argument("--setting", default="default", help="the settings of both sides")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="begin no comparison after this long"
    )
    add_comparison_flags(parser)
    arguments = parser.parse_args(argv)
    start = time.perf_counter()
    options = comparison_arguments(arguments, arguments.setting, arguments.setting)
    comparison = Planted(text=None, **options)

    # The two kinds are mixed evenly, so that both meet the same disturbances and deadline.
    counts = {"same": arguments.same, "planted": arguments.planted}
    order = [(index / total, kind) for kind, total in counts.items() for index in range(total)]
    reports = {"same": [], "planted": []}
    for _, kind in sorted(order):
        if time.perf_counter() - start > arguments.minutes * 60:
            break
        comparison.slowdown = arguments.slowdown if kind == "planted" else 0
        report = comparison.run(lambda phase, done: None)
        reports[kind].append(report)
        ratios = [
            f"{name} {metric['ratio']:.3f} ({describe_interval(metric)})"
            for name, metric in report["metrics"].items()
        ]
        elapsed = time.perf_counter() - start
        print(f"{elapsed:4.0f} s  {kind:7}", *ratios, report["verdict"], sep="  ", flush=True)

    same = reports["same"]
    planted = reports["planted"]
    result = {
        "same": len(same),
        "no_difference": sum(report["verdict"] == NO_DIFFERENCE for report in same),
        "intervals_hold_1": count(same, lambda metric: metric["low"] <= 1 <= metric["high"]),
        "planted": len(planted),
        "slower": sum(report["verdict"] == SLOWER for report in planted),
        "slower_by_every_metric": count(planted, lambda metric: metric["verdict"] == SLOWER),
    }
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
