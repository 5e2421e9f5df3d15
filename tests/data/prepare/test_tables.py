"""CSV, TSV and Arrow, as spreadsheets and libraries save them."""

import gzip
import io
import json
import tarfile

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from backports import zstd

from k3train.posttrain.environments.answers import Answers
from tests.support.chats import conversations
from tests.support.commands import k3
from tests.support.corpora import documents, prepare, write_jsonl

TEXTS = ["salt, pepper; oil", 'say "hi"\nthen go', "007", "NA", " é "]
CSV = 'id,text\n1,"salt, pepper; oil"\n2,"say ""hi""\nthen go"\n3,007\n4,NA\n5, é \n6,\n'
SEMICOLONS = 'id;text\n1;"salt, pepper; oil"\n2;"say ""hi""\nthen go"\n3;007\n4;NA\n5; é \n'
TSV = 'id\ttext\n1\tsalt, pepper; oil\n2\t"say ""hi""\nthen go"\n3\t007\n4\tNA\n5\t é '


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV.encode()),
        ("A.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mac.csv", CSV.replace("\n", "\r").encode()),
        ("a.csv.gz", gzip.compress(CSV.encode())),
        ("europe.csv", ("sep=;\n" + SEMICOLONS).encode()),
        ("title.csv", ("Export of May,\n,\n" + CSV.replace("id,text", "ID,Text ") + ",\n\n").encode()),
        ("wide.csv", 'id,text,,\n1,"salt, pepper; oil",,\n2,"say ""hi""\nthen go"\n3,007,,\n4,NA,\n5, é ,,'.encode()),
        ("one.csv", 'text\nsalt, pepper; oil\n"say ""hi""\nthen go"\n007\nNA\n é \n'.encode()),
        ("named.csv", ("Text\n" + CSV).encode()),
        ("dated.csv", ("Exported,2024\n\n" + CSV).encode()),
        ("quoted.csv", CSV.replace("id,", '"size, cm",').encode()),
        ("a.tsv", TSV.replace("\n", "\r\n").encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_as_people_save_it(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    assert documents(prepare(tmp_path / name, tmp_path / "out")) == TEXTS


def test_quotes_in_a_tsv_file_that_has_no_quoting_stay_text(tmp_path):
    texts = ['"Go," she said.', '"Unclosed', "plain", '6" nail', '"It begins', "middle", 'it is 5"', '"Again']
    (tmp_path / "a.tsv").write_text("text\tid\n" + "".join(f"{text}\t{n}\n" for n, text in enumerate(texts)))
    assert documents(prepare(tmp_path / "a.tsv", tmp_path / "out")) == texts


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"id,text\n1,a\n2,salt, pepper\n", "a.csv:3: the row has 3 cells, and the header 2"),
        (b"id,text\n1,one\nline two\n", "a.csv:3: the row has 1 cells"),
        (b'id,text\n1,"a\nb"\n2,"cut', "a.csv:4: not valid CSV"),
        (b"id,text\n1,caf\xe9\n", "a.csv:2: byte 0xe9 is not UTF-8"),
        (b"text,text\na,b\n", "a.csv:1: two columns are named text"),
        (b"review;kind\na;text\n", "a.csv:2: no field 'text'; the record has review, kind"),
        (b"sentence\nhello\ntext\nbye\n", "a.csv:2: no field 'text'"),
        (b"PK\x03\x04", "is a ZIP archive"),
    ],
    ids=range(8),
)
def test_a_broken_table_names_its_line(data, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        prepare(tmp_path / "a.csv", tmp_path / "out")


def test_a_table_of_conversations_or_problems(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("Question;Answer;Label\r\n2+2?;4;TRUE\r\n2+3?;6;FALSE\r\n")
    (found,) = conversations(prepare(file, tmp_path / "out"))
    assert "2+2?" in found and "«4‹" in found
    assert Answers(str(file), chat=False).start(1).prompt == "2+3?"


def test_a_table_that_only_lies_beside_a_corpus_is_skipped(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    write_jsonl(folder / "a.jsonl", ["one"])
    (folder / "b.csv").write_text("text\ntwo\n")
    (folder / "stats.csv").write_text(f"input,rows\n{'a' * 200_000},1\n")
    (folder / "cut.csv.gz").write_bytes(gzip.compress(b"file,rows\n" * 9)[:-12])
    assert "stats.csv" in k3("data", "prepare", folder, "--out", tmp_path / "out", "--tokenizer", "bytes").stderr
    assert documents(prepare([folder / "a.jsonl", folder / "b.csv"], tmp_path / "out")) == ["one", "two"]


def write_stream(path, table):
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 2)


def save_to_disk(folder, **columns):
    folder.mkdir(parents=True)
    write_stream(folder / "data-00000-of-00001.arrow", pyarrow.table(columns))
    write_stream(folder / "cache-0123.arrow", pyarrow.table({"text": ["stale"]}))
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    (folder / "dataset_info.json").write_text("{}")


def test_both_forms_of_arrow_with_nulls(tmp_path):
    table = pyarrow.table({"id": range(6), "text": [None, *TEXTS]})
    write_stream(tmp_path / "a.arrow", table)
    pyarrow.feather.write_feather(table, tmp_path / "a.feather")
    (tmp_path / "shard").write_bytes(gzip.compress((tmp_path / "a.arrow").read_bytes()))
    write_jsonl(tmp_path / "a.jsonl", [{"text": float("nan")}, *table.to_pylist()])
    for file in list(tmp_path.iterdir()):
        assert documents(prepare(file, tmp_path / f"out-{file.name}")) == TEXTS
    (tmp_path / "cut.arrow").write_bytes((tmp_path / "a.arrow").read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"cut.arrow.*(cut short|not a readable)"):
        prepare(tmp_path / "cut.arrow", tmp_path / "cut")


def test_a_saved_dataset_gives_its_own_rows_and_no_test_split_unasked(tmp_path):
    save_to_disk(tmp_path / "set/train", text=TEXTS, question=["q"] * 5, answer=[1] * 5)
    save_to_disk(tmp_path / "set/test", text=["secret"])
    for number, name in enumerate(["set/train", "set/train/*", "set/tr*"]):
        assert documents(prepare(tmp_path / name, tmp_path / f"out{number}")) == TEXTS
    assert len(Answers(str(tmp_path / "set/train"))) == 5
    (tmp_path / "set/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    for name in ("set", "set/*"):
        with pytest.raises(ValueError, match=r"has the splits train, test.*set/train"):
            prepare(tmp_path / name, tmp_path / "both")


def test_the_columns_that_are_not_loaded_are_named(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"Text": ["a"], "url": ["u"], "weight": [0.5]}), tmp_path / "a.parquet")
    done = k3("data", "prepare", tmp_path / "a.parquet", "--out", tmp_path / "out", "--tokenizer", "bytes")
    assert "have no effect: url, weight" in done.stderr


def test_members_of_a_tar_in_any_compression_and_encoding(tmp_path):
    members = {"1.txt.zst": zstd.compress(b"one"), "2.json.gz": gzip.compress('{"text": "two"}'.encode("utf-16"))}
    members |= {"3.TXT.GZ": gzip.compress(b"three")[:-9]}
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    with pytest.raises(ValueError, match=r"sample 3: 3.TXT.GZ cannot be unpacked"):
        prepare(tmp_path / "a.tar", tmp_path / "out")
    assert documents(prepare(tmp_path / "a.tar", tmp_path / "out", skip_bad=True)) == ["one", "two"]


def test_lists_and_numbers_as_pandas_writes_them_into_cells(tmp_path):
    asking = "\"[{'content': 'Hi', 'role': 'system'}\n {'content': 'Q', 'role': 'user'}]\""
    (tmp_path / "a.csv").write_text(f"prompt,choices,answer,weight\n{asking},,Yo,1.00\nQ,['x' 'y z'],1,\nQ,,No,0.00\n")
    listed, chosen = conversations(prepare(tmp_path / "a.csv", tmp_path / "out"))
    assert 'role="system"›Hi‹' in listed and "A. x\nB. y z‹" in chosen and "«B‹" in chosen
    (tmp_path / "b.csv").write_text('tokens\n"[65, 66]"\n')
    assert documents(prepare(tmp_path / "b.csv", tmp_path / "ids", text_field="tokens")) == ["AB"]
