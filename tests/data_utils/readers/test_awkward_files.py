"""Files that are easy to misread: each is read rightly, or refused with its cause."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import random
import zipfile
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import commands
import generate_samples
from arguments import PRETRAIN, Settings, parse
from data_utils.readers.records import read_rows, read_texts
from mastercopy import MastercopyError
from tasks.choices.task_file import TaskFile
from tests.support.launch import ROOT, launch
from tests.support.programs import assert_same_files, finetune, pretrain
from tests.tasks.test_choices import task_of

INPUTS = ROOT / "tests/fixtures/inputs"
TASK = ROOT / "config_tasks/example_task.json"
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def documents(path, content=None, encoding="utf-8"):
    if content is not None:
        Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [text for _, text in read_texts(Path(path), "text", encoding)]


def reviews(name, flags=""):
    task = task_of(str(TASK), f"--data-dir . {flags}")
    Path("val").with_suffix(Path(name).suffix).write_bytes((INPUTS / name).read_bytes())
    task.load("dev")
    return [tuple(example.fields.values()) for example in task.examples["dev"]]


def with_deepspeed_file(path):
    return parse(PRETRAIN, f"--train-data x --train-iters 1 --deepspeed --deepspeed_config {path}".split())


def test_several_streams_are_all_read_or_refused():
    assert len(documents(INPUTS / "corpus-padded-streams.txt.xz")) == 6
    assert len(documents(INPUTS / "corpus-pzstd.jsonl.zst")) == 5
    with pytest.raises(MastercopyError, match=r"second-stream\.txt\.bz2 is damaged"):
        documents(INPUTS / "corpus-damaged-second-stream.txt.bz2")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_an_archive_that_is_cut_or_damaged_never_loses_lines_in_silence(suffix):
    first, second = COMPRESSORS[suffix](b"one\ntwo\n"), COMPRESSORS[suffix](b"three\n")
    path = f"corpus.txt.{suffix}"
    assert documents(path, first + second) == ["one", "two", "three"]
    cut = [second[:end] for end in range(1, len(second))]
    with_bad_start = [second[:at] + b"?" + second[at + 1 :] for at in range(2)]
    for damaged in cut + with_bad_start:
        with pytest.raises(MastercopyError, match="is damaged"):
            documents(path, first + damaged)


def test_a_table_of_one_column_may_hold_commas():
    assert documents(INPUTS / "corpus-one-column.csv") == ["Hello, world.", "Plain."]
    assert documents(INPUTS / "corpus-text-like-header.csv") == ["Text. It is everywhere,", "Second."]
    assert documents("a.csv", 'text\nText, and more\n"Two,\nlines"\n') == ["Text, and more", "Two,\nlines"]
    assert documents("a.csv", "text\ntext\nText,\n") == ["text", "Text,"]
    assert documents("a.csv", "text\ntext;more\nlast\n") == ["text;more", "last"]
    assert documents("a.csv", 'text\n"Hello, you",\n,,\nBye\n') == ["Hello, you", "Bye"]


@pytest.mark.parametrize("name", ["text", "Text"])
def test_a_name_alone_on_its_line_is_a_title_or_the_header_of_one_column(name, capsys):
    for table in ("id;text\n1;a", "id, text\n1, a", "Exported today\nid,text\n1,a"):
        assert documents("a.csv", f"{name}\n{table}") == ["a"]
        assert "above the header" in capsys.readouterr().out
    for rows in (
        ["Welcome", "Home | Text | Images", "News | Sport | Weather"],
        ["Welcome", "Home|Text|Images", "News|Sport|Weather"],
        ["Fine", "Fast, text, cheap", "Big, heavy, loud"],
        ["Text; and more", "one; two", "three"],
    ):
        assert documents("a.csv", "\n".join([name, *rows])) == rows
        assert "is read as a text" in capsys.readouterr().out


def test_a_broken_table_loses_no_rows_in_silence():
    assert documents("a.csv", 'text,"label\n' + "a,b\n" * 300) == ["a"] * 300
    with pytest.raises(MastercopyError, match=r"a\.csv, line 3"):
        documents("a.csv", "Text\nid,text,label\n1,a\n2,b,0\n")


def test_a_header_may_span_lines():
    assert reviews("reviews-wrapped-header.csv") == [
        ("Solid", "Works well, mostly."),
        ("Broken", "Arrived in two pieces."),
    ]
    assert documents("a.csv", 'Export\n"id\n(new)";text\n1;a\n') == ["a"]
    assert documents("a.tsv", '"id\n(new)"\ttext\n1\ta\n') == ["a"]


def test_an_inch_mark_leaves_other_rows_alone():
    assert reviews("reviews-inch-mark.tsv") == [("A", 'say "hi"'), ("B", '5" disk')]


_TSV_ROWS = {
    '0\t"say ""hi"""': 'say "hi"',
    '0\t5" disk': '5" disk',
    '0\t"No," she said': '"No," she said',
    '0\t"two\nlines"': "two\nlines",
    '0\t"a\ttab"': "a\ttab",
    '0\t"Dear Sir,\n\tThank you."': "Dear Sir,\n\tThank you.",
    "0\tplain": "plain",
    "0\tpadded\t": "padded",
    '0\tshut"': 'shut"',
}


@given(st.lists(st.sampled_from(list(_TSV_ROWS))))
def test_a_tsv_row_reads_the_same_among_any_others(rows):
    assert documents("a.tsv", "\n".join(["id\ttext", *rows, ""])) == [_TSV_ROWS[row] for row in rows]


@pytest.mark.parametrize("before", [[], [[0, 'say "hi"']], [[0, "good,\nvery good"]]])
@pytest.mark.parametrize("text", ["It looked good,\nat first.\n\nThen\n\tit broke", "a\tb\nc"])
def test_a_tsv_that_ends_inside_a_quoted_cell_is_refused(before, text):
    with open("whole.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab", lineterminator="\n").writerows([["id", "text"], *before, [1, text]])
    whole = Path("whole.tsv").read_text()
    assert documents("whole.tsv")[-1] == text
    for end in range(whole.rindex('\t"') + 2, len(whole) - 1):
        with pytest.raises(MastercopyError, match=r"a\.tsv, line \d: a quoted cell is cut off"):
            documents("a.tsv", whole[:end])


@pytest.mark.parametrize(
    "texts",
    [
        ['"No," she said', '"Open'],
        ['"Open', "plain"],
        ['"Best film ever"', "plain"],
        ['"Yes, I said"', "Well, no"],
        ['"Open', 'shut"', '5" disk'],
    ],
)
def test_a_tsv_that_shows_that_it_does_not_quote_keeps_every_quotation_mark(texts):
    assert documents("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts
    assert documents("a.tsv", "text\tid\n" + "".join(f"{text}\t1\n" for text in texts)) == texts


def test_a_tsv_may_quote_every_text_or_those_with_a_comma():
    assert documents("a.tsv", '"id"\t"text"\n1\t"One"\n2\t"Two, three"\n3\tNA\n') == ["One", "Two, three", "NA"]
    assert documents("a.tsv", 'id\ttext\n1\tOne\n2\t"Two, three"\n') == ["One", "Two, three"]


def test_tsv_lines_that_may_be_one_text_or_several_rows_are_refused():
    untitled = 'title\ttext\tlabel\nA\t"I came\t1\n\tmiddle\t0\n\tit is 5"\t0\n'
    for content in ('id\ttext\n1\t"Open\n2\tshut"\n', 'id\ttext\n1\t"Dear Sir,\n\tThanks"\n\tno id\n', untitled):
        with pytest.raises(MastercopyError, match=r"a\.tsv, line 2: this may begin one quoted text"):
            documents("a.tsv", content)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", '"id","text" \n"1","a"\n'), ("a.csv", '"id" , "text"\n1, a\n'), ("a.tsv", '"Best" pick\ttext\n1\ta\n')],
)
def test_a_header_may_have_stray_quotes_and_spaces(name, content):
    assert documents(name, content) == ["a"]


def test_an_array_may_end_every_row_with_a_comma():
    assert documents("a.json", '[\n{"text": "a,]"},\n{"text": "b"},\n]\n') == ["a,]", "b"]


def test_a_field_that_is_there_twice_in_an_array_is_named_by_its_values():
    with pytest.raises(MastercopyError, match=r"a\.json, line 3, row 2: the field 'text' .* as 'b' and 'c'"):
        documents("a.json", '[\n{"text": "a"},\n{"text": "b", "text": "c"}\n]')


@pytest.mark.parametrize("place", ["cpu", "none"])
def test_a_deepspeed_file_may_hold_the_nulls_that_accelerate_writes(place):
    zero = {"stage": 3, "offload_param": {"device": place, "nvme_path": None}, "offload_optimizer": None}
    Path("ds.json").write_text(json.dumps({"zero_optimization": zero}))
    settings = with_deepspeed_file("ds.json")
    assert (settings.zero_stage, settings.cpu_optimizer) == (3, False)
    assert settings.deepspeed_extra["zero_optimization"] == {"offload_param": {"device": place}}


def test_errors_name_the_line_after_rows_that_span_lines():
    with open("a.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([["id\nof row", "text"], [0, "a\nb\nc"], [], [1]])
    with pytest.raises(MastercopyError, match=r"a\.tsv, line 7: 1 cells"):
        documents("a.tsv")


def test_numbers_and_dates_are_texts_as_written():
    assert reviews("reviews-numeric-title.jsonl") == [("1984", "A classic.")]
    assert documents("a.jsonl", '{"text": 1.10}\n{"text": true}\n{"text": -0.0}') == ["1.10", "true", "-0.0"]
    pyarrow.parquet.write_table(pyarrow.table({"text": [datetime.date(1984, 4, 4)]}), "a.parquet")
    assert documents("a.parquet") == ["1984-04-04"]


def test_a_legacy_encoding_is_read_once_it_is_named():
    with pytest.raises(MastercopyError, match=r'val\.csv, line 2: .*"CSV UTF-8".*--data-encoding'):
        reviews("reviews-windows-1252.csv")
    rows = reviews("reviews-windows-1252.csv", "--data-encoding cp1252")
    assert (len(rows), rows[0][0]) == (3, "Caf\u00e9")
    assert documents("a.txt", "\u4e2d\u6587".encode("gb18030"), "gb18030") == ["\u4e2d\u6587"]
    assert documents("a.txt", "\u4e00\u4e2a".encode("utf-16-le"), "utf-16-le") == ["\u4e00\u4e2a"]
    for unicode in ("utf-8-sig", "utf-16"):
        assert documents("a.txt", "Caf\u00e9".encode(unicode), "cp1252") == ["Caf\u00e9"]


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(MastercopyError, match=r"--data-encoding .* is not a known encoding"):
        parse("", ["--data-encoding", name])


def test_every_program_reads_the_named_encoding():
    for name in ("corpus.txt", "cb/train.jsonl", "cb/val.jsonl"):
        text = Path(name).read_text().replace("river", "rivi\u00e8re")
        Path(name).write_text(text)
        Path("old", name).parent.mkdir(exist_ok=True)
        Path("old", name).write_text(text, "cp1252")
    legacy = "--data-encoding cp1252"
    pretrain("--train-iters 1 --experiment-name new").succeeded()
    pretrain(f"--train-iters 1 --experiment-name old --train-data old/corpus.txt {legacy}").succeeded()
    assert_same_files("ck/new/1", "ck/old/1")
    pretrain("--train-iters 1 --train-data old/corpus.txt").refused("--data-encoding")  # the cached tokens do not serve

    finetune("--epochs 1 --experiment-name new-cb").succeeded()
    old = "--epochs 1 --experiment-name old-cb --data-dir old/cb"
    finetune(f"{old} {legacy}").succeeded()
    assert_same_files("ck/new-cb/best", "ck/old-cb/best")
    finetune(f"{old} --resume --data-encoding cp1251").refused("the train data")

    launch(commands.main, 1, f"predict ck/old-cb old/cb/train.jsonl --output out.jsonl {legacy}".split()).succeeded()
    assert "rivi\u00e8re" in Path("out.jsonl").read_text()
    Path("prompts.txt").write_text("\u00e8 [MASK]", "cp1252")
    flags = f"--load-pretrained ck/old --input-file prompts.txt --tgt-seq-length 2 {legacy}"
    assert "\u00e8" in launch(generate_samples.main, 1, flags.split()).succeeded().output


def test_a_binary_file_is_not_told_to_be_saved_as_utf_8():
    with zipfile.ZipFile("sheet.csv", "w") as archive:
        archive.writestr("a.xml", "text")
    rng = random.Random(0)
    token_ids = b"\x0f\0\x02\x31" * 99 + b"\0"
    pictures = [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"%PDF-1.4\n%\xe2\xe3\n" + b"a\n" * 9000,
        token_ids,
        *(rng.randbytes(999) for _ in range(20)),
    ]
    for content in (Path("sheet.csv").read_bytes(), *pictures):
        for encoding in ("utf-8", "latin-1"):
            with pytest.raises(MastercopyError, match=r"binary data|or not text"):
                documents("a.txt", content + b"\0", encoding)


def test_a_task_file_that_gives_away_the_label_is_refused():
    with pytest.raises(MastercopyError, match=r"the pattern holds \{label\}"):
        TaskFile(INPUTS / "task-leaks-label.json", Settings())
    task = json.loads(TASK.read_text()) | {"fields": None, "pattern": "{review} { Sentiment} [MASK]"}
    with pytest.raises(MastercopyError, match="the label that the model is to find"):
        TaskFile(TASK, Settings(), task)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((INPUTS / "deepspeed-misplaced-lr.json").read_text(), "optimizer.lr. Move it to optimizer.params.lr"),
        ('{"lr": 0.5}', "lr. Move it to optimizer.params.lr"),
        ('{"params": {"lr": 0.5}}', "params. Move it to optimizer.params"),
        ('{"optimizer": {"adam_w_mode": false}}', "Move it to optimizer.params.adam_w_mode"),
        ('{"stage": 2}', "stage. Move it to zero_optimization.stage"),
        ('{"offload_optimizer": {"device": "cpu"}}', "Move it to zero_optimization.offload_optimizer"),
        ('{"fp16": {"gradient_clipping": 0}}', "fp16.gradient_clipping. Move it to the top level"),
        ('{"optimizer": {"params": {"loss_scale": 8}}}', "Move it to fp16.loss_scale"),
    ],
)
def test_a_misplaced_deepspeed_key_is_refused(content, message):
    Path("ds.json").write_text(content)
    with pytest.raises(MastercopyError, match=message):
        with_deepspeed_file("ds.json")


def test_an_unknown_deepspeed_key_gets_a_notice(capsys):
    Path("ds.json").write_text('{"learning_rate": 1, "optimizer": {"rate": 1}, "wall_clock_breakdown": true}')
    assert with_deepspeed_file("ds.json").deepspeed_extra == {"wall_clock_breakdown": True}
    assert "Notice: optimizer.rate, learning_rate have no effect in ds.json" in capsys.readouterr().out


def test_a_tsv_file_is_read_in_one_way_and_a_quoted_empty_text_is_a_row():
    assert documents("a.tsv", 'text\n"Hello, world"\nplain\n"Hi"\n') == ['"Hello, world"', "plain", '"Hi"']
    assert documents("a.tsv", 'text\n"Hello, world"\nplain\n') == ["Hello, world", "plain"]
    Path("a.csv").write_text('text\na\n""\n\nb\n')
    assert [row.text("text") for row in read_rows(Path("a.csv"), "text")] == ["a", "", "b"]
