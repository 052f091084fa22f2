"""Whether `turnout bench compare` can be trusted on this machine, by the real clock.

    python benchmarks/calibration.py MODEL [--same 10] [--planted 3] [--minutes M] [the flags of bench compare]

It compares a setting with itself, and then with a copy that wastes time in its steps. Every comparison starts its own
engines, so starts take most of the time: a small model and --starts 3 shorten it most. The last line printed is RESULT
and a JSON object.
"""

import argparse
import json
import math
import time

from turnout.bench.compare.comparison import DEFAULT_PLAN, Comparison
from turnout.bench.compare.intervals import NO_DIFFERENCE, SLOWER
from turnout.cli.bench_compare import add_comparison_flags, comparison_arguments


def slow_down(engine, share):
    """Make an engine's steps take `share` longer.

    Overlap would hide a short wait behind the device's work, so there the waits are saved up for the steps that give
    first tokens and for the last. One step's work still hides, which makes the slowdown a little less than `share`.
    """
    step, owed = engine.step, 0.0

    def slow_step():
        nonlocal owed
        start = time.perf_counter()
        events = step()
        now = time.perf_counter()
        owed += share * (now - start)
        if not (engine.overlap and engine.has_work) or any(
            event.num_cached_tokens is not None for event in events
        ):
            while time.perf_counter() < now + owed:  # a sleep would overshoot
                pass
            owed = 0.0
        return events

    engine.step = slow_step


class Planted(Comparison):
    slowdown = 0.0

    def start_engine(self, side):
        engine = super().start_engine(side)
        if side == "b" and self.slowdown:
            slow_down(engine, self.slowdown)
        return engine


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--same", type=int, default=10, help="comparisons of the setting with itself"
    )
    parser.add_argument("--planted", type=int, default=3, help="comparisons with a slowdown")
    parser.add_argument("--slowdown", type=float, default=0.1)
    parser.add_argument("--setting", default=DEFAULT_PLAN, help="the kernels of both sides")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="begin no comparison after this long"
    )
    add_comparison_flags(parser)
    arguments, began = parser.parse_args(argv), time.perf_counter()
    comparison = Planted(
        a=arguments.setting, b=arguments.setting, **comparison_arguments(arguments)
    )
    counts = {"same": arguments.same, "planted": arguments.planted}
    reports = {kind: [] for kind in counts}
    # Mixed evenly, so that both kinds meet the same disturbances and the same deadline.
    for _, kind in sorted(
        (index / count, kind) for kind, count in counts.items() for index in range(count)
    ):
        if time.perf_counter() - began > arguments.minutes * 60:
            break
        comparison.slowdown = arguments.slowdown if kind == "planted" else 0
        reports[kind].append(report := comparison.run(lambda phase, done: None))
        ratios = (
            f"{name} {each['ratio']:.3f} ({report.interval(each)})"
            for name, each in report["metrics"].items()
        )
        print(
            f"{time.perf_counter() - began:4.0f} s  {kind:7}",
            *ratios,
            report["verdict"],
            sep="  ",
            flush=True,
        )
    same, planted = reports.values()
    result = {
        "same": len(same),
        "no_difference": sum(each["verdict"] == NO_DIFFERENCE for each in same),
        "intervals_hold_1": sum(
            all(m["low"] <= 1 <= m["high"] for m in each["metrics"].values()) for each in same
        ),
        "planted": len(planted),
        "slower": sum(each["verdict"] == SLOWER for each in planted),
        "slower_by_every_metric": sum(
            all(m["verdict"] == SLOWER for m in e["metrics"].values()) for e in planted
        ),
    }
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
