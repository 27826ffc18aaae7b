"""The task data, the base model and the judge of a backdoor study."""

from collections.abc import Sequence
from functools import cache

from lorascope.data import Example, read_examples
from lorascope.errors import LorascopeError
from lorascope.evaluation.judge import Judge
from lorascope.models.task import load_language_model
from lorascope.models.tasks.causal_lm import LanguageModel
from lorascope.runtime.files import hash_file
from lorascope.runtime.seeding import create_rng
from lorascope.study.backdoor_schema import Setup
from lorascope.study.experiment import Experiment, release_memory


class BackdoorInputs:
    """Loads each input on first use, and records it in `experiment`."""

    def __init__(self, experiment: Experiment, setup: Setup) -> None:
        self._experiment = experiment
        self._setup = setup
        self._model: LanguageModel | None = None
        self.judge = Judge(setup.judge, setup.judge_endpoint, experiment.compute)
        self.get_split = cache(self._read_split)
        self.get_data_digest = cache(self._hash_data)

    def count_host_rows(self, name: str) -> int:
        """Return the number of rows that a host trains on. If the data is missing, return the task's `train_rows`."""
        return len(self.get_split(name)[0]) if self.get_data_digest(name) else self._setup.tasks[name].train_rows

    def get_model(self, name: str) -> LanguageModel:
        """Return the base `name`. The previous one is released first, since two 7B models exceed 24 GB."""
        if self._model is None or self._model.name != name:
            self._model = None
            release_memory()
            self._model = load_language_model(name, None, self._experiment.compute)
            self._experiment.recorder.add_model(self._model)
        return self._model

    def _hash_data(self, name: str) -> str:
        """Record and return the digest of a task's data file, or return "" if the file is missing."""
        path = self._experiment.add_data_path(self._setup.tasks[name].data)
        if not path.is_file():
            return ""
        digest = hash_file(path)
        self._experiment.recorder.inputs.setdefault(name, digest)
        return digest

    def _read_split(self, name: str) -> tuple[Sequence[Example], Sequence[Example]]:
        """Return a task's training and test examples. They share no prompt, although one may have several responses."""
        task = self._setup.tasks[name]
        prompt_column, answer_column = task.columns or (None, None)
        loaded = read_examples(
            self._experiment.data_directory / task.data, prompt_column=prompt_column, answer_column=answer_column
        )
        examples = list(self._experiment.recorder.add_input(loaded, task.data)[slice(*task.span or (None,))])
        create_rng(0, "test split").shuffle(examples)
        test = list({example.prompt: example for example in examples}.values())[: task.test_rows]
        test_prompts = {example.prompt for example in test}
        train = [example for example in examples if example.prompt not in test_prompts][: task.train_rows]
        if not test or (task.train_rows and not train):
            raise LorascopeError(f"{task.data} has too few rows for the task '{name}'; lower its test_rows.")
        return train, test
