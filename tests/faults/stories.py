"""A seed's story: a job, and the commands that its user gives while the input and the job change."""

import copy
import itertools
import random
from dataclasses import dataclass

from pipeline.spec.loading import apply_overrides

LABEL = "ask: Which, choices: [a, b], reference_column: known"
JOBS = {
    "greedy": [],
    "samples": ["decoding.temperature=1", "decoding.n=2"],
    "eval": ["task=eval", "eval.reference_column=known"],
    "label": ["task=label", "label={choices: [a, b], reference_column: known}"],
    "calibration": [
        "task=label",
        "label={choices: [a, b], reference_column: known, calibrate: references, target_precision: 0.6}",
    ],
    "follow-ups": [
        f"questions.team={{{LABEL}}}",
        "questions.gist={ask: Gist, temperature: 1, n: 2}",
        "questions.why={after: team, when: \"team == 'a'\", ask: Why, temperature: 1}",
        "questions.more={after: why, ask: More}",
    ],
    "calibrated follow-up": [
        "decoding.max_new_tokens=4",
        f"questions.team={{{LABEL}, calibrate: prior}}",
        "questions.why={after: team, when: \"team == 'a'\", ask: Why}",
    ],
}


@dataclass(frozen=True)
class Command:
    name: str  # run, merge or prune
    settings: dict
    files: dict  # the input's rows, by file
    may_be_abandoned: bool = False  # the next command's output does not depend on whether this one finished

    @property
    def shard(self):
        return self.settings["input"].get("shard")

    @property
    def is_whole(self):
        return self.name != "prune" and not self.shard and "limit" not in self.settings["input"]


class Story:
    def __init__(self, seed, model, data, root, may_have_poison):
        """The input is in the folder `data`. The output and the exports are under `root`."""
        self._random = choose = random.Random(seed)
        self.job = choose.choice(list(JOBS))
        self.has_poison = may_have_poison and self._chance(0.15)
        self._removed_rows = choose.choice(["move", "move", "drop", "keep"])
        self._ids, self._gone = itertools.count(), []
        self._settings = {"model": {"name": model}, "input": {"path": str(data)}, "output": {"path": f"{root}/out"}}
        self._set("engine.max_sequences=4", "output.max_error_rate=1", *JOBS[self.job])
        self._set(f"output.removed_rows={self._removed_rows}", "cluster={cpus_per_actor: 1, hang_seconds: 4}")
        self._set(f"cluster.actors={choose.choice([1, 2, 2])}")
        if self._chance(0.7):
            self._set("input.id_column=id")
        if self._chance(0.35):
            exports = [{"path": f"{root}/all.{choose.choice(['jsonl', 'csv', 'parquet'])}"}]
            exports += [{"path": f"{root}/by_day", "partition_by": "day"}]
            self._settings["export"] = choose.sample(exports, choose.randint(1, 2))
        count = choose.choice([1, 2, 6])
        self._files = {f"{number}.jsonl": self._rows(24 // count) for number in range(count)}
        self.commands = self._next_commands(is_first=True)
        for _ in range(choose.choice([1, 1, 2])):
            self.commands += self._next_commands(is_first=False)
        if self._chance(0.3):
            self.commands.append(self._command("prune"))

    def _next_commands(self, is_first):
        keys = [] if is_first else self._change()
        if self.job != "calibrated follow-up" and self._chance(0.4):
            total = self._random.choice([2, 2, 3])
            shards = [self._command("run", f"input.shard={number}/{total}", *keys) for number in range(total)]
            return [*self._random.sample(shards, total), self._command("merge")]
        trials = [self._command("run", "input.limit=7")] if not keys and self._chance(0.2) else []
        leaves_no_trace = not keys and "calibrat" not in self.job and self._removed_rows != "keep"
        return [*trials, self._command("run", *keys, may_be_abandoned=leaves_no_trace)]

    def _change(self):
        """Returns the keys that only the next run has."""
        choose, files = self._random, self._files
        for _ in range(choose.randint(1, 3)):
            rows = files[name := choose.choice(sorted(files))]
            match choose.choice(["new file", "new rows", "edit", "remove", "remove file", "return"]):
                case "new file":
                    files[f"{choose.randrange(9)}-{next(self._ids)}.jsonl"] = self._rows(5)
                case "edit":
                    choose.choice(rows)["prompt"] = self._prompt()
                case "remove" if len(rows) > 1:
                    self._gone.append(rows.pop(choose.randrange(len(rows))))
                case "remove file" if len(files) > 2:
                    self._gone += files.pop(name)
                case "return" if self._gone:
                    rows.append(self._gone.pop())
                case _:
                    rows[(place := choose.randint(0, len(rows))) : place] = self._rows(3)
        if self._chance(0.6):
            return []
        match self.job:
            case "samples":
                self._set(f"decoding.n={self._settings['decoding']['n'] + 1}")
            case "greedy":
                self._set("output.columns=[id, day, sample_index, generated_text]")
            case "follow-ups":
                self._set(f"questions.q{next(self._ids)}={{ask: New}}")
            case "calibration" | "calibrated follow-up":
                return ["output.refit=true"]
            case _:
                self._set(f"prompt.system=Version {next(self._ids)}")
                return ["output.overwrite=true"]
        return []

    def _rows(self, count):
        choose = self._random.choice
        return [
            {"id": next(self._ids), "prompt": self._prompt(), "known": choose("ab"), "day": choose("xyz")}
            for _ in range(count)
        ]

    def _prompt(self):
        """Some are equal, and a null makes an error row. The list gives the stand-in engine a label's logits."""
        if self._chance(0.06):
            return "[1, 1] POISON" if self.has_poison and self._chance(0.5) else None
        number = self._random.randrange(40)
        return f"[{number % 7 / 2}, 1.2] text {number}"

    def _command(self, name, *keys, may_be_abandoned=False):
        settings = copy.deepcopy(self._settings)
        apply_overrides(settings, keys)
        return Command(name, settings, copy.deepcopy(self._files), may_be_abandoned)

    def _set(self, *keys):
        apply_overrides(self._settings, keys)

    def _chance(self, probability):
        return self._random.random() < probability
