"""Random edits, removals, trials, changes of questions and kills, against a fresh run after each."""

import itertools
import os
import random

import pytest

from tests.support.commands import invoke
from tests.support.kills import run_until

WORDINGS = ["One", "Two", "Three {{ note }}", "Four"]
NUM_STEPS = 10


class History:
    def __init__(self, project, seed):
        self.project, self.random = project, random.Random(seed)
        self.has_ids, is_sampled, has_questions = (bool(seed >> bit & 1) for bit in range(3))
        project.overrides = [f"decoding.temperature={int(is_sampled)}", *["input.id_column=id"] * self.has_ids]
        self.files, self.gone, self.ids = {}, [], itertools.count()
        self.n, self.questions = 1, {"a": "One"} if has_questions else {}

    def chance(self, probability):
        return self.random.random() < probability

    def change_input(self):
        name, kept = self.random.choice("abc"), []
        for row in self.files.pop(name, []):
            (self.gone if self.chance(0.2) else kept).append(row)
        if self.files and self.chance(0.15):
            self.gone += kept
            (self.project.data / f"{name}.jsonl").unlink(missing_ok=True)
            return
        while self.gone and self.chance(0.5):
            kept.append(self.gone.pop(self.random.randrange(len(self.gone))))
        kept += ({"id": next(self.ids)} for _ in range(self.random.randrange(1, 5)))
        for row in kept:
            if "prompt" not in row or self.chance(0.15):
                row |= {"prompt": f"text {self.random.randrange(12)}", "note": self.random.choice("xy")}
        if self.chance(0.3):
            self.random.shuffle(kept)
        self.files[name] = kept
        self.project.write(f"{name}.jsonl", kept)

    def other_questions(self):
        """It adds, drops, renames and edits them."""
        count = self.random.randint(1, 3) if self.questions else 0
        return dict(zip(self.random.sample("abcd", count), self.random.sample(WORDINGS, count), strict=True))

    def keys(self, questions, n, removed_rows="move"):
        keys = [f"decoding.n={n}", f"output.removed_rows={removed_rows}"]
        keys += (f"questions.{name}.ask={ask}" for name, ask in questions.items())
        return keys + [f"output.redo=[{','.join(questions)}]"] * bool(questions)


def taken(asked):
    """The answers that the model was asked for since the last call."""
    answers = {
        (tuple(request.prompt), request.identity, sample)
        for request in asked
        for sample in range(request.first_sample, request.decoding.n)
    }
    asked.clear()
    return answers


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDGEN_TEST_HISTORIES", "8"))))
def test_any_history_gives_a_fresh_runs_rows_and_computes_no_answer_twice(project, asked, monkeypatch, seed):
    history, computed, answered_ids = History(project, seed), set(), set()

    def run(*keys):
        summary, answers = project.run(*keys), taken(asked)
        assert not answers & computed
        computed.update(answers)
        return summary

    for step in range(NUM_STEPS):
        history.change_input()
        trial = f"input.{history.random.choice(['limit', 'sample'])}={history.random.randint(1, 4)}"
        if history.chance(0.4):
            keys = [*history.keys(history.other_questions(), history.n), trial]
            before = project.whole_run() if (project.out / "_SUCCESS").exists() else None
            summary = run(*keys)
            if not summary.trial:  # the input has fewer rows
                answered_ids |= {row["id"] for row in project.listed()}
            assert not (summary.trial and before) or project.whole_run() == before
        if history.chance(0.4):
            keys = history.keys(history.other_questions(), history.n) + [trial] * history.chance(0.3)
            if run_until(project, monkeypatch, history.random.randrange(30), *keys):
                computed |= taken(asked)
            taken(asked)  # a kill may lose the last two seconds' answers
            if (project.out / "_manifest.json").exists():
                answered_ids |= {row["id"] for row in project.listed()}
            if history.chance(0.5):
                continue
        if history.chance(0.5):
            history.questions = history.other_questions()
        history.n += "decoding.temperature=1" in project.overrides and step % 5 == 4
        removed_rows = "drop" if history.chance(0.15) else "move"
        keys = history.keys(history.questions, history.n, removed_rows)
        run(*keys)
        expected, needed = project.fresh(*keys), taken(asked)
        project.assert_holds(expected)

        ids = {row["id"] for row in expected}
        removed = [row["id"] for row in project.removed() if not row.get("sample_index")]
        if history.has_ids and removed_rows == "move":
            assert len(removed) == len(set(removed) - ids)
            assert answered_ids - ids <= set(removed)
        answered_ids |= ids
        computed |= needed
        is_pruned = history.chance(0.1) and invoke("prune", project.out).exit_code == 0
        if is_pruned or removed_rows == "drop":
            computed &= needed
            answered_ids = ids
