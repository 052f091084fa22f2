"""Toy lm_eval tasks in local files, and a quick way to run them with no network.

folder = write_tasks(tmp_path)
results = run_tasks(folder, "local-completions", dict(base_url=...), tasks=[CHOICE])
responses(results, CHOICE)
"""

import importlib.util
import json
from contextlib import contextmanager
from functools import partialmethod
from unittest.mock import patch

import pytest

needs_lm_eval = pytest.mark.skipif(
    not importlib.util.find_spec("lm_eval"), reason="needs the eval extra"
)

CHOICE, GENERATION, PERPLEXITY = TASKS = ("toy_choice", "toy_generation", "toy_perplexity")
QUESTIONS = [
    dict(question="What colour is grass?", choices=["green", "red", "blue"], label=0),
    dict(question="How many legs has a cat?", choices=["two", "four", "nine"], label=1),
    dict(question="Which is a drink?", choices=["sand", "a café table", "tea"], label=2),
    dict(question="What is 2 + 3?", choices=["5", "6", "23"], label=0),
]
_ASKING = dict(doc_to_text="Q: {{question}}\nA:", fewshot_split="test")
_DEFINITIONS = {
    CHOICE: dict(
        _ASKING,
        output_type="multiple_choice",
        doc_to_choice="choices",
        doc_to_target="label",
        metric_list=[dict(metric="acc", aggregation="mean", higher_is_better=True)],
    ),
    GENERATION: dict(
        _ASKING,
        output_type="generate_until",
        doc_to_target="{{choices[label]}}",
        generation_kwargs=dict(
            until=["\n", "Q:"], do_sample=False, temperature=0.0, max_gen_toks=8
        ),
        metric_list=[dict(metric="exact_match", aggregation="mean", higher_is_better=True)],
    ),
    PERPLEXITY: dict(
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="{{question}} {{choices | join(' or ')}}",
        metric_list=[
            dict(metric="bits_per_byte", aggregation="bits_per_byte", higher_is_better=False)
        ],
    ),
}


def write_tasks(folder):
    """Returns the folder, which is what lm_eval's --include_path takes."""
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
    source = dict(data_files=dict(test=str(data)), cache_dir=str(folder / "datasets"))
    for name, definition in _DEFINITIONS.items():
        task = dict(
            task=name, dataset_path="json", dataset_kwargs=source, test_split="test", **definition
        )
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder


@contextmanager
def offline():
    """Keeps lm_eval off the network, and from spending seconds on listing tasks and packages."""
    from lm_eval.tasks import TaskManager

    with (
        patch("datasets.config.HF_HUB_OFFLINE", True),
        patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False),
        patch("lm_eval.evaluator.add_env_info"),
        patch.object(
            TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False)
        ),
    ):
        yield


def run_tasks(folder, model, model_args=None, tasks=(CHOICE, GENERATION), **options):
    """Runs `lm_eval.simple_evaluate` with `options`, on a backend's name or an instance."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    with offline():
        manager = TaskManager(include_path=folder)
        return simple_evaluate(
            model=model,
            model_args=model_args,
            tasks=list(tasks),
            task_manager=manager,
            bootstrap_iters=0,
            **options,
        )


def responses(results, task):
    """Returns a task's texts, or its log-probabilities of each choice or whole text, in order."""
    answers = [answer for sample in results["samples"][task] for (answer,) in sample["resps"]]
    return [logprob for logprob, _ in answers] if task == CHOICE else answers
