import json
from html.parser import HTMLParser

import pytest
import torch
from sklearn.metrics import f1_score
from transformers import AutoTokenizer

from shardgen import JobError
from tests.support.commands import invoke
from tests.support.models import byte_tokenizer
from tests.support.oracle import all_logits

CHOICES = ["card", "card fee", "退款", "</s>", "no"]


def likelihoods(path, prompt, continuations):
    scores = [
        all_logits(path, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].sum()
        for tokens in continuations
    ]
    return torch.tensor(scores, dtype=torch.float64)


def test_probabilities_are_those_of_the_whole_choice_and_the_end_of_the_turn(project, smollm):
    project.model, tokenizer, choices = (
        smollm,
        AutoTokenizer.from_pretrained(smollm),
        ["Paris", "Paris, France", "Rome", "巴黎"],
    )
    project.write("a.jsonl", [{"prompt": "What is the capital of France? Answer in one word."}])
    (row,) = project.run("task=label", f"label.choices={json.dumps(choices)}").table().to_pylist()
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)[
        "input_ids"
    ]
    exact = likelihoods(smollm, prompt, [[*tokenizer.encode(choice), tokenizer.eos_token_id] for choice in choices])
    assert list(row["label_probabilities"].values()) == pytest.approx(exact.softmax(0).tolist(), abs=1e-3)
    assert row["label_mass"] == pytest.approx(float(exact.exp().sum()), rel=2e-3)
    assert (row["predicted_label"], row["confidence"]) == (
        choices[exact.argmax()],
        max(row["label_probabilities"].values()),
    )


@pytest.fixture
def tokenizer(project, zoo, smollm):
    """A real one, which the project uses with a tiny model."""
    project.model, project.overrides = zoo.path(vocab_size=49_152, eos_token_id=2), [f"model.tokenizer={smollm}"]
    return AutoTokenizer.from_pretrained(smollm)


def test_a_tags_probability_is_that_of_yes_against_no(project, tokenizer):
    tags = ["refund", "late delivery"]
    project.write("a.jsonl", [{"prompt": "I want my money back. Is this about a refund, or a late delivery?"}])
    (row,) = project.run("task=label", f"label.choices={json.dumps(tags)}", "label.multi=true").table().to_pylist()
    messages = [{"role": "user", "content": row["prompt"]}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answers = [tokenizer.encode(f"{tag}: {word}") for tag in tags for word in ("no", "yes")]
    expected = likelihoods(project.model, prompt, answers).view(2, 2).softmax(1)[:, 1].tolist()
    assert list(row["label_probabilities"].values()) == pytest.approx(expected, abs=1e-3)
    assert row["predicted_labels"] == [tag for tag, share in zip(tags, expected, strict=True) if share > 0.5]


def test_a_token_may_span_the_join_of_prompt_and_choice(project, tokenizer, asked):
    project.write(
        "a.jsonl",
        [{"prompt": "A rather long question, so that only its end is read again. Answer:" + end} for end in ("", " ")],
    )
    project.run("task=label", "label.choices=[yes, no]", "prompt.chat=false", 'decoding.stop=["\\n"]')
    (request,) = asked  # the two rows ask the same
    assert tokenizer.decode(request.prompt).endswith("Answer:")
    assert [tokenizer.decode(option) for option in request.choices.options] == [
        " yes<|im_end|>",
        " yes\n",
        " no<|im_end|>",
        " no\n",
    ]
    assert {len(option) for option in request.choices.options} == {2}


@pytest.mark.parametrize("gap", ["", " ", "\n"])
@pytest.mark.parametrize(
    "task", [("task=label", "label.choices=[yes, no]"), ("task=eval", "eval.choices_column=options")]
)
def test_a_choice_is_scored_as_the_chat_template_writes_an_answer(project, tokenizer, asked, tmp_path, gap, task):
    template = (
        "{% for message in messages %}{{ message.role + ':' + " + repr(gap) + " + message.content + eos_token }}"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    (tmp_path / "chat.jinja").write_text(template)
    project.write("a.jsonl", [{"prompt": "Is ice cold?", "options": ["yes", "no"], "answer": "yes"}])
    project.run(*task, f"prompt.chat_template={tmp_path / 'chat.jinja'}")
    (request,) = asked
    for choice, option in zip(["yes", "no"], request.choices.options, strict=True):
        turns = [{"role": "user", "content": "Is ice cold?"}, {"role": "assistant", "content": choice}]
        expected = tokenizer.apply_chat_template(turns, chat_template=template)["input_ids"]
        assert [*request.prompt, *option] == (expected if "task=label" in task else expected[:-1])


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("method", ["exact", "greedy"])
def test_the_label_is_always_a_choice(project, zoo, asked, family, method):
    project.model = zoo.path(family)
    project.write("a.jsonl", [*({"prompt": f"text {i}" * i} for i in range(1, 6)), {"prompt": "x" * 230}])
    table = project.run("task=label", f"label.method={method}", f"label.choices={json.dumps(CHOICES)}").table()
    assert set(table["predicted_label"].to_pylist()[:5]) <= set(CHOICES)
    assert table["error_kind"].to_pylist() == [None] * 5 + ["too_long" if family == "llama" else None]
    assert (table["label_mass"].null_count == 6) == (method == "greedy")
    if family == "llama":
        assert asked[0].choices.options[3] == (*byte_tokenizer().encode("</s>", split_special_tokens=True), 1)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_scores_the_shift_of_a_top_up_and_the_report(project):
    choices, attack = ["a", "b", "<i>", "items"], '<script src="//x">{{ 7*7 }}</script>'
    project.overrides = [
        "task=label",
        f"label.choices={json.dumps(choices)}",
        "label.reference_column=known",
        "eval.group_column=half",
    ]
    project.overrides += ["prompt.template={{ choices | join('/') }}: {{ text }}", "output.max_error_rate=1"]
    rows = [{"text": f"{attack} {i**5}", "known": choices[i % 3], "half": i % 2} for i in range(40)]
    rows[5]["known"], rows[6]["text"] = None, None
    project.write("a.jsonl", rows[:30])
    assert "shift" not in project.run().labels
    project.write("b.jsonl", rows[30:])
    summary = project.run()

    picks = summary.table()["predicted_label"].to_pylist()
    known, picked = zip(
        *((row["known"], pick or "error") for row, pick in zip(rows, picks, strict=True) if row["known"]), strict=True
    )
    assert summary.rows_unscored == 1
    assert summary.metrics["accuracy"]["value"] == pytest.approx(sum(map(str.__eq__, known, picked)) / 39)
    assert summary.metrics["macro_f1"]["value"] == pytest.approx(
        f1_score(known, picked, labels=sorted({*known, *picked} - {"error"}), average="macro")
    )
    assert [group["rows"] for group in summary.groups.values()] == [20, 19]
    labels = summary.labels
    assert labels["counts"] == {choice: picks.count(choice) for choice in choices}
    assert labels["shift"] == pytest.approx(
        sum(abs(picks[30:].count(c) / 10 - picks[:30].count(c) / 29) for c in choices) / 2
    )
    assert labels["confusion"]["a"]["(error)"] == 1
    gaps = sum(part["rows"] * abs(part["confidence"] - part["accuracy"]) for part in labels["calibration"])
    assert summary.metrics["calibration_error"]["value"] == pytest.approx(gaps / 38)

    page = Page((project.out / "_report.html").read_text())
    assert not page.tags & {"script", "i", "src", "href"}
    for text in (
        attack,
        "<i>",
        "Confusion",
        "Calibration",
        "Prompt length",
        "Rows a second",
        "'text' is null",
        "reference_column: known",
    ):
        assert text in page.text


def test_the_command_takes_choices_as_typed_or_from_a_file(project):
    project.write("a.jsonl", [{"prompt": "one"}])
    (project.folder / "labels.txt").write_bytes("yes\r\n\r\nno \r\n007\r\n".encode("utf-8-sig"))
    common = ["label", "--model", project.model, "--input", project.data, "--output", project.out]
    assert "labels: " in invoke(*common, "--choices", "yes, no,007").stdout
    for way in (["--choices", project.folder / "labels.txt"], ["label.choices=[yes, no, 007]"]):
        assert "0 computed, 1 reused" in invoke(*common, *way).stdout
    (project.folder / "job.yaml").write_text(
        f"task: label\nmodel: {{name: {project.model}}}\ninput: {{path: {project.data}}}\n"
        f"output: {{path: {project.out}}}\n"
        "label: {choices: [yes, no, 007]}"
    )
    assert "0 computed, 1 reused" in invoke("run", project.folder / "job.yaml").stdout
    with pytest.raises(JobError, match=r"label\.choices: was"):
        project.run("task=label", "label.choices=[yes, no]")
