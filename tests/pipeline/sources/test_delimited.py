import csv
import random

import pytest

from pipeline.errors import JobError
from tests.support.reading import faults, read, saved


def column(path, name="prompt", **keys):
    return [row[name] for row in read(path, **keys)]


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_two_stray_quotes_never_swallow_the_rows_between_them(tmp_path, name, delimiter):
    prompts = ['"I loved it', "fine", 'screen is 5"', "ok"]
    path = saved(tmp_path / name, "".join(f"{n}{delimiter}{text}\n" for n, text in enumerate(["prompt", *prompts])))
    with pytest.raises(JobError, match=r"lines 2 to 4: one row .* or several rows.*input\.quoting"):
        read(path)
    assert column(path, quoting=False) == prompts
    assert column(path, quoting=True) == [f"I loved it\n2{delimiter}fine\n3{delimiter}screen is 5", "ok"]


def test_prose_over_two_lines_raises_no_doubt(tmp_path):
    assert column(saved(tmp_path / "a.csv", 'id,prompt\n1,"Hello\nYes, please"\n')) == ["Hello\nYes, please"]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_the_csv_module_writes_is_read_back(tmp_path, delimiter):
    generator = random.Random(0)
    rows = [{"id": f"r{n}", "prompt": "".join(generator.choices('ab ,;\t|"\n\r', k=6))} for n in range(500)]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "prompt"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert read(tmp_path / "a.csv") == rows


def test_text_after_a_closing_quote_stays_as_typed(tmp_path):
    path = saved(tmp_path / "a.csv", 'id,prompt\n"1,5","Hi" she said\n2,"Hi" she said, twice\n3,"a ""b"""\n')
    assert read(path)[::2] == [{"id": "1,5", "prompt": '"Hi" she said'}, {"id": "3", "prompt": 'a "b"'}]
    assert [row for row, _ in faults(path)] == [1]
    assert [row for row, _ in faults(path, quoting=True)] == [0, 1]
    with pytest.raises(JobError, match=r"line 2: .*input\.quoting=false"):
        read(saved(path, 'id,prompt\n1,"a "b" c\nd"\n'))


def test_one_column_keeps_its_header_whatever_its_rows_hold(tmp_path):
    lines = ["red;green", "up;down", "left;right"]
    assert column(saved(tmp_path / "a.csv", "\n".join(["prompt", *lines]))) == lines
    assert column(saved(tmp_path / "a.csv", "\n".join(["My prompts", *lines])), "My prompts", header_line=1) == lines


def test_a_file_without_a_header(tmp_path, caplog):
    path = saved(tmp_path / "a.csv", '"1";"Early, as ever."\n"2";"Rain."\n"1";"Late."\n')
    assert len(read(path)) == 2
    assert "if it is a row, set input.column_names" in caplog.text
    assert column(path, column_names=["label", "prompt"]) == ["Early, as ever.", "Rain.", "Late."]
    assert column(path, column_names=["label", "prompt"], header_line=1) == ["Rain.", "Late."]
    with pytest.raises(JobError, match="has 3 names"):
        read(path, column_names=["a", "b", "c"])


def test_the_delimiter_can_be_named(tmp_path):
    path = saved(tmp_path / "a.csv", "a,b;c\n1,2;3\n")
    with pytest.raises(JobError, match=r"as well at ',' as at ';'; set input\.delimiter"):
        read(path)
    assert read(path, delimiter=";") == [{"a,b": "1,2", "c": "3"}]
    assert read(saved(path, "prompt\nYes, please\n"), delimiter="tab") == [{"prompt": "Yes, please"}]


def test_columns_of_one_name_are_all_kept_and_none_under_it(tmp_path):
    assert read(saved(tmp_path / "a.csv", "note,prompt,note\nx,y,z\n")) == [
        {"note_1": "x", "prompt": "y", "note_3": "z"}
    ]


@pytest.mark.parametrize(
    ("header", "last_line"),
    [
        ("id,prompt,price\n,,$", 2),
        ("id,prompt,price\n,,-", 2),
        ("Ticket,,Values\nid,prompt,price", 2),
        ('id,prompt,price\nNumber,What happened?,What did it cost?\n{"ImportId":1},{"ImportId":2},{"ImportId":3}', 3),
    ],
)
def test_a_header_that_may_go_on_is_refused_with_the_keys_for_both_readings(tmp_path, header, last_line):
    path = saved(tmp_path / "a.csv", f"{header}\n1,a,2.5\n2,b,\n3,c,3\n")
    with pytest.raises(JobError, match=rf"line 2: a row, .*header_line=1\. .*header_line={last_line}, "):
        read(path)
    assert len(read(path, header_line=1)) == 2 + last_line
    assert column(path, header_line=last_line, column_names=["id", "prompt", "price"]) == ["a", "b", "c"]


@pytest.mark.parametrize("first", ["a,NA", "a,", 'a,"1,000"', "a,$5", r"a,\frac{1}{2}", "a,-", "a,#DIV/0!"])
def test_a_first_row_whose_number_is_missing_or_formatted_is_a_row(tmp_path, first):
    assert column(saved(tmp_path / "a.csv", f"prompt,price\n{first}\nb,2\nc,3\nd,4\n")) == list("abcd")


@pytest.mark.parametrize("others", [("T9", "T10", "T11"), ("bug", "billing", "bug")])
def test_a_first_row_that_is_like_the_others_elsewhere_is_a_row(tmp_path, others):
    content = "other,price\n{},ask Ann\n{},2\n{},3\n".format(*others)
    assert column(saved(tmp_path / "a.csv", content), "other") == list(others)


def test_a_total_is_no_row_and_one_that_does_not_add_up_is_refused(tmp_path):
    path, table = tmp_path / "a.csv", "id,prompt,price\n1,a,0.1\n2,b,0.2\n"
    for end in ("Total,,0.3\n", ",Grand total:,0.3\n\nMade on Monday\n"):
        assert column(saved(path, table + end)) == ["a", "b"]
    assert column(path, footer_rows=2) == ["a", "b"]
    for end in ("Total,,$0.30\n", "Total,,2\n"):
        with pytest.raises(JobError, match=r"line 4: a total, or a row\? Set input\.footer_rows"):
            read(saved(path, table + end))
        assert column(path, footer_rows=1) == column(path, limit=2) == ["a", "b"]
        assert column(path, footer_rows=0) == ["a", "b", ""]
    for end in ("3,Total,0.3\n", "Total,Summe,0.3\n", ",Total,\n", "Total,,0.3\n4,d,1\n"):
        assert len(read(saved(path, table + end))) == 2 + end.count("\n")


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (r'"It says \"declined\" again"', 'It says "declined" again'),
        (r'"\"Express\""', '"Express"'),
        (r'"A 27\" screen"', 'A 27" screen'),
        (r'"27\""', '27"'),
        (r'"27\", or so"', '27", or so'),
        ('"one\n\\"two\\" in C:\\\\"', 'one\n"two" in C:\\'),
    ],
)
def test_backslashes_escape_quotes_as_spark_writes_them(tmp_path, field, text):
    plain = [r"C:\temp", *["a"] * 60]
    path = saved(tmp_path / "a.csv", "\n".join(["id,text", *(f"1,{cell}" for cell in plain), f"2,{field}", '3,"a, b"']))
    for keys in ({}, {"escape": "\\"}):
        assert [row["text"] for row in read(path, **keys)] == [*plain, text, "a, b"]


def test_a_backslash_is_text_unless_it_is_known_to_escape(tmp_path):
    path = tmp_path / "a.csv"
    assert read(saved(path, 'a,b\n"C:\\","\\\\host"\n')) == [{"a": "C:\\", "b": r"\\host"}]
    assert read(saved(path, 'a,b\n\\\\host\\,"\\"x"\n')) == [{"a": "\\\\host\\", "b": '"x'}]
    bare = saved(path, 'a,b\nx\\,y,say \\"hi\\" \\\\\n')
    for quoting in ("auto", False):
        assert read(bare, escape="backslash", quoting=quoting) == [{"a": "x,y", "b": 'say "hi" \\'}]


def test_a_footer_is_no_rows_but_a_cut_row_is_one(tmp_path, caplog):
    path, table = tmp_path / "a.csv", '"id","text"\n"1","a"\n"2","b"\n'
    assert len(read(saved(path, table + '\n\n"Open cases"\n"Copyright, 2026"\n\n"Example Ltd"\n'))) == 2
    assert caplog.text.count("not reading the footer, 3 lines") == 1
    for content in (table + '"3"\n', table + '\n"3"\n"4","d"\n', table.replace("\n", "\n\n") + '"3"\n'):
        assert [row for row, _ in faults(saved(path, content))] == [2]
