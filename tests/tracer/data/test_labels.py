import numpy as np
import pytest

import tracer.backends.tensor_files  # noqa: F401  (it brings the readers of .pt and .pb files)
from tracer.core.errors import InputError
from tracer.data import Sampling, labels_for, load_data, load_labels, tables
from tracer.data.labels import as_classes

LABELS = [3, 0, 12]


@pytest.mark.parametrize(
    "text",
    [
        "3\n0\n12",
        "\ufefflabel\r\n3\r\n\r\n0\r\n12\r\n",
        "3.0e+00\n0.0\n1.2e1\n",
        "3, 0, 12\n",
        "# made by a script\ndigit\n3\n0\n12\n",
        "Results of 2024\n\nid;Label;score\n1;3;0,5\n2;0;1,5\n;;\n3;12;2,5\n",
        ",label\n0,3\n1,0\n2,12\n",
        'file,y\n"a, b.png",3\nc.png,0\nd.png,12\n',
        "a.png 3\nb.png   0\nc.png 12\n",
        "3\tgood film\n0\tbad, dull\n12\tso so\n",
    ],
)
def test_text_gives_the_same_labels_however_it_is_saved(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    np.testing.assert_array_equal(load_labels(tmp_path / "labels.txt", 3), np.array(LABELS, np.int64), strict=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5,3\n7,0\n9,12\n", "Cannot tell which column"),
        ("1,cat\n2,dog\n3,cat\n", "Cannot tell which column"),
        ("id\n0\n1\n2\n", "Cannot tell which column"),
        ("label;weight\n3;0,5\n1.200;2\n7;1\n", "Line 3 .* '1.200' .* thousands"),
        ("a,b\n5,3\n7,0\n9,12\n", "Cannot tell which of the columns"),
        ("label\nabout 3\n0\n12\n", "Line 2 .* 'about 3'"),
        ("NaN\n0\n12\n", "Line 1 .* 'NaN'"),
        ("id,label\n1,\n2,\n3,\n", "Line 2 .* ''"),
        ("label\n1,5\n2,5\n3,5\n", "more cells than the header"),
        ("id,label\n1,3\n2,0\nTotal,3\n", "is a total"),
        ("\n\n", "holds no labels"),
        ("3\n0\n", "2 labels .* for 3 samples"),
    ],
)
def test_ambiguous_text_is_refused(tmp_path, text, cause):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_labels(tmp_path / "labels.csv", 3)


def test_arrays_give_the_same_labels(tmp_path):
    np.save(tmp_path / "column.npy", np.array(LABELS, float)[:, None])
    np.savez(tmp_path / "both.npz", x=np.zeros(3), Labels=LABELS)
    for source in (LABELS, tmp_path / "column.npy", tmp_path / "both.npz"):
        np.testing.assert_array_equal(load_labels(source, 3), np.array(LABELS, np.int64), strict=True)


def test_labels_follow_the_samples_in_use():
    data = load_data(np.zeros((3, 2)), [], samples=Sampling(2, in_order=True))
    assert labels_for(data, LABELS).tolist() == labels_for(data, LABELS[:2]).tolist() == [3, 0]
    assert labels_for(data.subset([1]), LABELS).tolist() == [0]
    with pytest.raises(InputError, match=r"4 labels .* for 3 samples"):
        labels_for(data, [*LABELS, 1])


@pytest.mark.parametrize("gap", ["NaN", "n/a", "#DIV/0!"])
def test_a_gap_does_not_turn_the_numbers_beside_a_text_into_words(tmp_path, gap):
    (file := tmp_path / "a.csv").write_text(f"text,label\ngood,1\nbad,{gap}\ndull,0\n")
    with pytest.raises(InputError, match=f"'{gap}' among its numeric labels"):
        load_labels(file, 3)


def test_json_labels_may_be_true_and_false_but_not_null(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"text": "good", "label": true}\n{"text": "bad", "label": false}\n')
    np.testing.assert_array_equal(load_labels(file, 2), np.array([1, 0], np.int64), strict=True)
    file.write_text('{"text": "good", "label": "yes"}\n{"text": "bad", "label": null}\n')
    with pytest.raises(InputError, match="Sample 1 has no label"):
        load_labels(file, 2)


def test_the_error_names_the_word_among_indices():
    with pytest.raises(InputError, match="'about 1' is no class name"):
        as_classes(np.array(["0", "about 1"]), ("bad", "good"), 2, None)


def test_a_table_of_labels_is_parsed_once(tmp_path, monkeypatch):
    calls, parse = [], tables._parse
    monkeypatch.setattr(tables, "_parse", lambda *given: calls.append(given) or parse(*given))
    (file := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"word,{at}\n" for at in range(8)))
    data = load_data(np.arange(8.0), (), samples=3)
    assert labels_for(data, file).tolist() == list(data.positions)
    assert len(calls) == 1
