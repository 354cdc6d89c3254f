import re

from tests.support.projects import Project
from tests.support.stand_in import without_ray


def test_a_long_cell_shows_both_its_ends_and_opens(zoo, tmp_path, monkeypatch):
    without_ray(monkeypatch)
    project = Project(tmp_path, zoo.path())
    texts = [f"start {'a' * 500} middle {number} {'b' * 500} <end {number}>" for number in range(2)]
    project.write("a.jsonl", [{"text": text} for text in [*texts, f"{'c' * 10**6} last"]])
    project.run("prompt.template={{ text[:9] }}")
    page = (project.out / "_report.html").read_text()
    *cells, (_, huge) = re.findall("<details><summary><span>(.*?)</span></summary>(.*?)</details>", page)
    assert [opened for _, opened in cells] == [text.replace("<", "&lt;").replace(">", "&gt;") for text in texts]
    for number, (closed, _) in enumerate(cells):
        assert re.fullmatch(f"start a+ \u2026 b+ &lt;end {number}&gt;", closed)
    assert huge.endswith("c last")
    assert len(page) < 50_000
