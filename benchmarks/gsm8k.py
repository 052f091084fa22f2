"""Answers GSM8K with lm_eval's hf backend and with Turnout's, on SmolLM2-135M in float32.

    python gsm8k.py FOLDER

FOLDER has GSM8K's train.jsonl and test.jsonl. The task is lm_eval's own, with its five shots. Each
question whose responses differ is printed. The last line is RESULT and a JSON object.
"""

import argparse
import json
from importlib.resources import files
from pathlib import Path

import datasets
import lm_eval
import yaml
from lm_eval.tasks import TaskManager

import turnout.integrations.lm_eval  # noqa: F401 (registers the backend)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILTERS = ("strict-match", "flexible-extract")


def evaluate(backend, arguments, **options):
    """Returns a backend's responses, what each filter extracts from them, and its scores."""
    task_file = files("lm_eval.tasks") / "gsm8k" / "gsm8k.yaml"
    task = yaml.safe_load(task_file.read_text(encoding="utf-8"))
    splits = {split: str(arguments.folder / f"{split}.jsonl") for split in ("train", "test")}
    task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": splits}}
    results = lm_eval.simple_evaluate(
        model=backend,
        model_args={"pretrained": MODEL, "dtype": "float32"},
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        limit=arguments.limit,
        device=arguments.device,
        **options,
    )
    evaluation = {"scores": {}}
    for name in FILTERS:
        samples = [sample for sample in results["samples"]["gsm8k"] if sample["filter"] == name]
        evaluation["responses"] = [sample["resps"][0][0] for sample in samples]  # before filters
        evaluation[name] = [sample["filtered_resps"][0] for sample in samples]
        evaluation["scores"][name] = float(results["results"]["gsm8k"][f"exact_match,{name}"])
    return evaluation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit", type=int, default=50, help="how many questions, from the first")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--hf-cache", metavar="PATH", help="keep hf's responses here, and reuse them in a later run"
    )
    arguments = parser.parse_args()
    # It would report even local files over the network.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

    theirs = evaluate("hf", arguments, batch_size=1, use_cache=arguments.hf_cache)
    ours = evaluate("turnout", arguments, batch_size="auto")
    response_pairs = zip(theirs["responses"], ours["responses"], strict=True)
    for index, (expected, response) in enumerate(response_pairs):
        if response != expected:
            print(f"question {index}\n  hf:      {expected!r}\n  turnout: {response!r}")
    agree = {
        name: sum(a == b for a, b in zip(theirs[name], ours[name], strict=True))
        for name in ("responses", *FILTERS)
    }
    scores = {"hf": theirs["scores"], "turnout": ours["scores"]}
    result = {"questions": len(ours["responses"]), "agree": agree, "scores": scores}
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
