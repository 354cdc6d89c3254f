"""`label.calibrate` and `label.target_precision`, on a stand-in model that reads its logits from the prompt."""

import json

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binom, spearmanr
from sklearn.metrics import f1_score, precision_recall_fscore_support

from jobs.scoring import calibration, corrections, threshold
from pipeline.resume.writer import OutputWriter
from shardgen import JobError
from tests.support.commands import invoke
from tests.support.projects import Project
from tests.support.stand_in import without_ray

LABELS = ["a", "b", "c"]
BIAS = np.array([6.0, 0.0, -9.0])


def biased_rows(count, seed=0, skill=2.0, labels=LABELS, bias=BIAS, first_id=0):
    """The logits are twice the true ones, plus the bias."""
    generator = np.random.default_rng(seed)
    known = generator.integers(len(labels), size=count)
    logits = 2 * skill * (generator.normal(size=(count, len(labels))) + skill * np.eye(len(labels))[known]) + bias
    return [
        {"id": first_id + number, "prompt": json.dumps(each.round(3).tolist()), "known": labels[index]}
        for number, (each, index) in enumerate(zip(logits, known, strict=True))
    ]


def probabilities(rows, name="label_probabilities"):
    return np.array([list(row[name].values()) for row in rows])


@pytest.fixture
def asked(monkeypatch):
    return without_ray(monkeypatch)


@pytest.fixture
def project(zoo, tmp_path, asked):
    project = Project(tmp_path, zoo.path())
    project.overrides = ["task=label", "label.choices=[a,b,c]", "label.reference_column=known", "input.id_column=id"]
    project.write("a.jsonl", biased_rows(300))
    return project


def test_a_finished_folder_is_calibrated_to_its_prior_without_a_model(project, asked):
    plain = project.run()
    before = plain.table().to_pylist()
    asked.clear()
    summary = project.run("label.calibrate=prior", "label.prior={c: 0.3, a: 0.3, b: 0.4}")
    rows = summary.table().to_pylist()
    assert not asked
    assert list(rows[0]) == list(before[0])
    assert probabilities(rows).mean(0) == pytest.approx([0.3, 0.4, 0.3], abs=1e-4)
    bias = np.array(list(summary.labels["correction"]["bias"].values()))
    expected = softmax(np.array([json.loads(row["prompt"]) for row in rows]) + bias, axis=1)
    assert probabilities(rows) == pytest.approx(expected, abs=1e-5)
    assert [row["predicted_label"] for row in rows] == [LABELS[index] for index in expected.argmax(1)]
    assert [row["confidence"] for row in rows] == pytest.approx(expected.max(1), abs=1e-5)
    assert summary.metrics["accuracy"]["value"] == np.mean([row["accuracy"] for row in rows])
    assert summary.labels["uncalibrated"] == {"counts": plain.labels["counts"], "metrics": plain.metrics}
    assert summary.metrics["accuracy"]["value"] > plain.metrics["accuracy"]["value"] + 0.1
    project.assert_holds(project.fresh("label.calibrate=prior", "label.prior=[0.3,0.4,0.3]"))
    asked.clear()
    project.run()
    project.assert_holds(before)
    assert not asked


@pytest.mark.parametrize("method", ["prior", "references"])
def test_the_fit_is_frozen_until_it_is_asked_for_again(project, asked, method):
    project.overrides += [f"label.calibrate={method}", "label.target_precision=0.9"]
    first = project.run()
    before, parts = first.table().to_pylist(), project.parts()
    project.write("b.jsonl", biased_rows(200, seed=1, bias=-BIAS, first_id=1000))
    topped_up = project.run()
    assert topped_up.table().to_pylist()[:300] == before
    assert parts.items() <= project.parts().items()
    assert topped_up.labels["correction"] == first.labels["correction"]
    assert topped_up.labels["review"]["threshold"] == first.labels["review"]["threshold"]
    asked.clear()
    refitted = project.run("output.refit=true")
    assert not asked
    assert refitted.labels["correction"]["rows"] == 500
    project.assert_holds(project.fresh())


def test_references_give_back_the_bias_and_the_temperature():
    rows = biased_rows(5000, skill=1.0)
    shares = softmax(np.array([json.loads(row["prompt"]) for row in rows]), axis=1)[:, None]
    fitted = corrections.fit_to_references(shares, np.array([[LABELS.index(row["known"])] for row in rows]))
    assert fitted.temperature == pytest.approx([2], abs=0.1)
    assert fitted.bias[0] == pytest.approx(-(BIAS - BIAS.mean()) / 2, abs=0.25)


def test_a_prior_is_reached_from_probabilities_that_are_all_but_one_hot():
    generator = np.random.default_rng(0)
    logits = 15 * generator.normal(size=(400, 1, 30)) + 12 * generator.normal(size=30)
    shares, prior = np.maximum(softmax(logits, axis=2), 1e-38), generator.dirichlet([5] * 30, 1)
    means = corrections.corrected(shares, corrections.fit_to_prior(shares, prior)).mean(0)
    assert means == pytest.approx(prior, abs=1e-4)


def test_scores_do_not_profit_from_what_the_fit_has_seen(project):
    labels = [f"l{number}" for number in range(30)]
    generator = np.random.default_rng(1)
    rows = [
        {"id": number, "prompt": json.dumps(generator.normal(size=30).round(1).tolist()), "known": label}
        for number, label in enumerate(labels * 2)
    ]
    project.write("a.jsonl", rows)
    summary = project.run(f"label.choices={json.dumps(labels)}", "label.calibrate=references")
    fit = json.loads((project.out / "_job.json").read_text())["fits"]["0"]["correction"]
    shares = softmax(np.array([json.loads(row["prompt"]) for row in rows]), axis=1)[:, None]
    known, folds = np.arange(60)[:, None] % 30, corrections.folds_of(shares)
    picks = np.zeros(60)
    for fold in set(folds.tolist()):
        others = corrections.fit_to_references(shares[folds != fold], known[folds != fold])
        picks[folds == fold] = corrections.corrected(shares[folds == fold], others).argmax(2)[:, 0]
        assert fit["folds"][fold]["bias"][0] == pytest.approx(others.bias[0], abs=0.02)
    assert summary.metrics["accuracy"]["value"] == (picks == known[:, 0]).mean()
    assert summary.metrics["accuracy"]["value"] < np.mean(summary.table()["accuracy"].to_pylist())


def test_with_too_few_rows_it_says_so_and_fits_once_there_are_enough(project, caplog):
    project.write("a.jsonl", biased_rows(10))
    plain = project.fresh()
    summary = project.run("label.calibrate=prior", "label.target_precision=0.9")
    assert "needs 20 rows, and has only 10" in caplog.text
    assert summary.table().to_pylist() == [row | {"needs_review": True} for row in plain]
    project.write("b.jsonl", biased_rows(100, first_id=1000))
    project.run("label.calibrate=prior", "label.target_precision=0.9")
    project.assert_holds(project.fresh("label.calibrate=prior", "label.target_precision=0.9"))


def test_a_trials_fit_is_not_kept_and_a_trial_uses_the_whole_runs(project):
    project.overrides.append("label.calibrate=prior")
    assert project.run("input.limit=40").labels["correction"]["rows"] == 40
    whole = project.run()
    assert whole.labels["correction"]["rows"] == 300
    files = project.whole_run()
    assert project.run("input.limit=40").labels["correction"] == whole.labels["correction"]
    assert project.run("input.limit=40", "label.calibrate=references").labels["correction"]["rows"] == 40
    assert project.whole_run() == files
    assert project.run().labels["correction"] == whole.labels["correction"]


def test_rows_whose_labels_were_skipped_are_computed_again(project, asked):
    skipping = project.run("label.skip_unlikely=true").table().to_pylist()
    num_with_zeros = int((probabilities(skipping) == 0).any(1).sum())
    assert 0 < num_with_zeros < 300
    planned = invoke("plan", project.job_file("label.calibrate=prior"))
    assert f"{num_with_zeros} finished rows are computed again" in planned.stdout
    asked.clear()
    project.run("label.calibrate=prior")
    assert len(asked) == num_with_zeros
    assert not list(project.out.glob("_state/set_aside/*"))
    project.assert_holds(project.fresh("label.calibrate=prior"))


@pytest.mark.parametrize("method", ["_write_part", "_publish"])
def test_a_run_that_dies_as_it_applies_the_fit_resumes(project, asked, monkeypatch, method):
    project.write("b.jsonl", biased_rows(50, first_id=1000))
    project.overrides += ["label.calibrate=references", "output.columns=[id,predicted_label]"]
    expected, original = project.fresh(), getattr(OutputWriter, method)

    def dying(writer, *arguments):
        if writer.record.fits[0].correction:
            raise KeyboardInterrupt
        return original(writer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(OutputWriter, method, dying)
        with pytest.raises(KeyboardInterrupt):
            project.run()
    assert not (project.out / "_SUCCESS").exists()
    asked.clear()
    project.run()
    assert not asked
    project.assert_holds(expected)


def test_kept_and_returning_rows_are_corrected_from_the_models_own_answers(project, asked):
    project.write("b.jsonl", later := biased_rows(20, first_id=1000))
    project.run("label.calibrate=references")
    expected = project.fresh("label.calibrate=prior")
    asked.clear()
    (project.data / "b.jsonl").unlink()
    project.run("label.calibrate=prior", "output.removed_rows=keep")
    project.assert_holds(expected)
    project.run("label.calibrate=prior")
    project.write("b.jsonl", later)
    project.run("label.calibrate=prior")
    project.assert_holds(expected)
    assert not asked


@pytest.mark.parametrize("before", ["label.calibrate=prior", "output.columns=[id]"])
def test_a_fit_to_a_finished_folder_equals_a_first_runs(project, before):
    project.run(before, "label.reference_column=null")
    for keys in (["label.calibrate=references"], ["label.target_precision=0.8"]):
        project.run(*keys)
        project.assert_holds(project.fresh(*keys))


def test_a_large_output_is_fitted_on_a_sample(project, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_PROBABILITIES", 3 * 40)
    for number in range(1, 4):
        project.write(f"b{number}.jsonl", biased_rows(100, seed=number, first_id=1000 * number))
    assert project.run("label.calibrate=prior").labels["correction"]["rows"] == 40


def test_needs_review_follows_the_threshold_and_errors_always_need_it(project):
    rows = biased_rows(600, skill=1.5, bias=0)
    project.write("a.jsonl", [*rows[:400], *(row | {"known": None} for row in rows[400:]), {"id": -1}])
    summary = project.run("label.target_precision=0.9")
    review, (*written, failed) = summary.labels["review"], summary.table().to_pylist()
    assert failed["needs_review"]
    assert [row["needs_review"] for row in written] == [row["confidence"] < review["threshold"] for row in written]
    accepted = [row["accuracy"] for row in written[:400] if not row["needs_review"]]
    assert 0 < len(accepted) < 400
    assert binom.cdf(accepted.count(0), len(accepted), 0.1) <= 0.05
    assert review["precision"] == pytest.approx(np.mean(accepted))
    assert review["share_accepted"] == pytest.approx(sum(not row["needs_review"] for row in written) / 601)


def test_a_target_that_cannot_be_shown_says_how_many_references_would_do(project, caplog):
    project.write("a.jsonl", biased_rows(12, bias=0))
    assert all(project.run("label.target_precision=0.9").table()["needs_review"].to_pylist())
    assert "That takes 29 if all of them are right" in caplog.text
    rows = [{"id": number, "prompt": "[3,0,0]", "known": "b" if number % 20 == 0 else "a"} for number in range(400)]
    project.write("a.jsonl", rows[:40])
    summary = project.run("label.target_precision=0.9", "output.overwrite=true")
    needed = summary.labels["review"]["references_needed"]
    assert all(summary.table()["needs_review"].to_pylist())
    assert f"About {needed} references like them would be enough" in caplog.text
    project.write("a.jsonl", rows[: needed + 20])
    assert not any(project.run("label.target_precision=0.9", "output.refit=true").table()["needs_review"].to_pylist())


@pytest.mark.parametrize(
    ("chance_of_right", "min_share"),
    [
        (lambda confidence: 0.895 + 0 * confidence, 0),  # every threshold falls just short
        (lambda confidence: np.where(confidence > 0.5, 0.89, 0.905), 0),  # and the least confident rows are best
        (lambda confidence: 0.6 + 0.4 * np.sqrt(confidence), 0.3),
    ],
)
def test_the_threshold_misses_its_target_in_at_most_one_trial_of_twenty(chance_of_right, min_share):
    generator, grid = np.random.default_rng(0), np.linspace(0, 1, 2001)
    misses, naive_misses, shares = 0, 0, []
    for _ in range(1000):
        confidence = generator.random(600)
        candidates = threshold.Candidates.of(confidence, generator.random(600) < chance_of_right(confidence))
        index = threshold.lowest_passing(candidates, 0.9)
        naive = np.flatnonzero(binom.cdf(candidates.mistakes, candidates.rows, 0.1) <= 0.05)[-1:]
        naive_misses += any(chance_of_right(grid[grid >= candidates.confidence[each]]).mean() < 0.9 for each in naive)
        if index is not None:
            misses += chance_of_right(grid[grid >= candidates.confidence[index]]).mean() < 0.9
        shares.append(0 if index is None else 1 - candidates.confidence[index])
    assert misses <= 50
    assert np.mean(shares) >= min_share
    assert min_share or naive_misses > 100  # so the simulation can tell


def test_each_label_has_its_precision_and_recall_and_the_report_shows_the_worst_mistakes(project):
    rows = [row | {"prompt": f"{row['prompt']} <b>row {row['id']}"} for row in biased_rows(300, skill=1.0)]
    project.write("a.jsonl", rows[:100])
    project.write("b.jsonl", rows[100:])
    summary = project.run("label.calibrate=prior", "label.target_precision=0.7")
    written = summary.table().to_pylist()
    known, picked = ([row[name] for row in written] for name in ("known", "predicted_label"))
    expected = zip(*precision_recall_fscore_support(known, picked), strict=True)
    assert [list(each.values()) for each in summary.labels["by_label"].values()] == [
        pytest.approx([precision, recall, support]) for precision, recall, _, support in expected
    ]
    for point in summary.labels["precision_curve"]:
        accepted = [row["accuracy"] for row in written if row["confidence"] >= point["threshold"]]
        assert (point["share_accepted"], point["precision"]) == pytest.approx((len(accepted) / 300, np.mean(accepted)))
    worst = sorted((row for row in written if not row["accuracy"]), key=lambda row: -row["confidence"])[:10]
    assert [each["row"] for each in summary.labels["confident_mistakes"]] == [row["id"] for row in worst]
    page = (project.out / "_report.html").read_text()
    assert all(f"&lt;b&gt;row {row['id']}<" in page for row in worst)
    assert "<polyline" in page


def test_questions_are_calibrated_as_plain_jobs_are(project, asked):
    keys = {"choices": LABELS, "reference_column": "known", "calibrate": "references", "target_precision": 0.9}
    plain = project.run(f"label={json.dumps(keys)}")
    project.overrides, project.out = ["input.id_column=id"], project.folder / "questions"
    project.run("questions={team: {ask: Which, choices: [a,b,c]}, gist: {ask: Why}}")
    asked.clear()
    summary = project.run(f"questions={json.dumps({'team': {'ask': 'Which'} | keys, 'gist': {'ask': 'Why'}})}")
    assert not asked
    ours, theirs = summary.table(), plain.table()
    for name, plain_name in {"team": "predicted_label", "team_needs_review": "needs_review"}.items():
        assert ours[name] == theirs[plain_name]
    assert not [name for name in ours.column_names if "held_out" in name or "uncalibrated" in name]
    assert summary.questions["team"]["metrics"] == plain.metrics
    assert summary.questions["team"]["labels"] == plain.labels


@pytest.mark.parametrize("reference", ["known", "score"])
def test_choices_that_are_numbers_give_an_expected_score(project, reference):
    rows = biased_rows(60, skill=1.0, labels=["1", "2", "5"], bias=0)
    project.write("a.jsonl", [{**row, reference: float(row.pop("known")), "half": row["id"] % 2} for row in rows])
    summary = project.run("label.choices=[1,2,5]", f"label.reference_column={reference}", "eval.group_column=half")
    table = summary.table()
    scores, known = np.array(table["expected_score" if reference == "score" else "score"]), np.array(table[reference])
    assert scores == pytest.approx(probabilities(table.to_pylist()) @ [1, 2, 5])
    assert summary.metrics["mean_absolute_error"]["value"] == pytest.approx(abs(scores - known).mean())
    correlation = summary.metrics["rank_correlation"]
    assert correlation["low"] < correlation["value"] == pytest.approx(spearmanr(scores, known)[0], abs=1e-3)
    of_odd_rows = summary.groups["1"]["metrics"]["rank_correlation"]["value"]
    assert of_odd_rows == pytest.approx(spearmanr(scores[1::2], known[1::2])[0], abs=1e-3)


@pytest.mark.parametrize("forms", [[list], [", ".join, json.dumps, repr, lambda tags: str(np.array(tags))]])
def test_tags_are_scored_against_references_in_any_usual_form(project, forms):
    generator = np.random.default_rng(0)
    applies = generator.random((80, 3)) < [0.2, 0.5, 0.9]
    applies[~applies.any(1), 0] = True
    logits = (generator.normal(size=(80, 3)) + 3 * applies).round(2)
    rows = [
        {"id": number, "prompt": json.dumps([[0, each] for each in logits[number]]).replace("], [", ",")[1:-1]}
        | {"known": forms[number % len(forms)](np.array(LABELS)[applies[number]].tolist())}
        for number in range(80)
    ]
    project.write("a.jsonl", rows)
    summary = project.run("label.multi=true")
    assert summary.table()["predicted_labels"].to_pylist() == [list(np.array(LABELS)[row > 0]) for row in logits]
    assert summary.metrics["accuracy"]["value"] == ((logits > 0) == applies).all(1).mean()
    for average in ("micro", "macro"):
        expected = f1_score(applies, logits > 0, average=average)
        assert summary.metrics[f"{average}_f1"]["value"] == pytest.approx(expected)
    if forms == [list]:
        shifted = project.run("label.multi=true", "label.calibrate=prior", "label.prior=[0.2,0.5,0.9]")
        assert probabilities(shifted.table().to_pylist()).mean(0) == pytest.approx([0.2, 0.5, 0.9], abs=1e-4)
        fitted = project.run("label.multi=true", "label.calibrate=references", "label.target_precision=0.6")
        assert fitted.metrics["accuracy"]["value"] > summary.metrics["accuracy"]["value"] + 0.2
        assert fitted.labels["review"]["share_accepted"] > 0.5


def test_a_tags_share_is_of_the_rows(project):
    only_a, nothing = "[0,9,9,0,9,0]", "[9,0,9,0,9,0]"  # no and yes, for each tag
    project.write("a.jsonl", [{"id": number, "prompt": nothing if number else only_a} for number in range(8)])
    command = "run", project.job_file("label.multi=true", "label.reference_column=null")
    assert "labels: a 12.5%" in invoke(*command).stdout
    project.write("b.jsonl", [{"id": 8, "prompt": f"{only_a} new"}, {"id": 9, "prompt": f"{nothing} new"}])
    assert "away from the others: a 50.0%" in invoke(*command).stdout
    page = (project.out / "_report.html").read_text()
    assert "The 2 new rows" in page
    assert "<td>a</td><td>2</td><td>20.0%</td>" in page


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["label.calibrate=prior", "label.method=greedy"], "need method exact"),
        (["label.calibrate=prior", "label.skip_unlikely=true"], "remove skip_unlikely"),
        (["label.prior=[0.5,0.3,0.2]"], "only with calibrate: prior"),
        (["label.calibrate=prior", "label.prior=[0.5,0.5]"], "2 shares for 3 labels"),
        (["label.calibrate=prior", "label.prior={a: 0.5, b: 0.5}"], "no share for 'c'"),
        (["label.calibrate=prior", "label.prior=[0.5,0.5,0.5]"], "add up to 1.5"),
        (["label.calibrate=prior", "label.multi=true"], "needs label.prior for tags"),
        (["label.target_precision=95"], "less than 1"),
        (["label.target_precision=0.9", "label.reference_column=null"], "needs a reference_column"),
        (["output.refit=true"], "output.refit needs"),
    ],
)
def test_wrong_settings_are_refused_before_any_row_runs(project, asked, overrides, message):
    with pytest.raises(JobError, match=message):
        project.run(*overrides)
    assert not asked
