"""Tables, folders of images and their labels, and which samples are taken from them."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import tracer
from tests.support.onnx_models import Net, dynamic, mlp
from tracer.backends.onnx.quantize import Builder
from tracer.core.errors import InputError
from tracer.core.protocols import InputSpec
from tracer.data import Sampling, labels_for, load_data
from tracer.data.images import PlainImages, read_image
from tracer.data.text import TextFile

ROWS = [("café, then; more", "1"), ('she said "no"', "0"), ("12 a\tb", "1")]
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def table(separator, title=""):
    quoted = ['"' + text.replace('"', '""') + f'"{separator}{label}' for text, label in ROWS]
    return title + "\n".join([f"Text{separator}LABEL", quoted[0], separator, "", *quoted[1:]]) + "\n"


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    ("encoding", "end", "title"),
    [("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "Reviews, 2024\n\n"), ("utf-16", "\r\n", ""), ("cp1252", "\r", "")],
)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, separator, encoding, end, title):
    (file := tmp_path / "reviews.csv").write_bytes(table(separator, title).replace("\n", end).encode(encoding))
    assert [(one.text, one.label) for one in TextFile(file).passages] == ROWS
    assert labels_for(load_data(np.zeros((3, 1)), []), file).tolist() == [1, 0, 1]


def test_a_table_without_a_column_of_text_says_so(tmp_path):
    (file := tmp_path / "numbers.csv").write_text("a,b,c\n1,2,3\n")
    with pytest.raises(InputError, match="which column"):
        load_data(file, [], processor=lambda: None)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A model that tells the colour of an image, and two images of each colour."""
    monkeypatch.chdir(tmp_path)
    for name, colour in COLOURS.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for copy in range(2):
            Image.new("RGB", (9 + copy, 7), colour).save(f"photos/{name}/{name}_{copy}.png")
    net = Net()
    mean = net.op("Flatten", net.op("GlobalAveragePool", net.input("x", np.zeros((1, 3, 4, 4)))))
    onnx.save(net.model(net.op("MatMul", mean, 9 * np.eye(3)[::-1].copy())), "float.onnx")
    return tmp_path / "photos"


def checked(labels):
    asked = {"target": "float.onnx", "labels": labels, "goal": "accuracy>=0", "task": "classes"}
    return tracer.check("float.onnx", "photos", **asked).results[0]


@pytest.mark.parametrize(
    "line",
    [
        "{name}.png,{label}",
        "{label};{NAME}.PNG",
        "C:\\data\\{folder}\\{name}.png\t{label}",
        "{name} {label}",
    ],
)
@pytest.mark.parametrize("has_header", [False, True])
def test_a_table_of_labels_is_matched_by_file_name(photos, line, has_header):
    rows = [
        line.format(name=f"{name}_{copy}", NAME=f"{name}_{copy}".upper(), folder=name, label=label)
        for copy in range(2)
        for label, name in reversed(list(enumerate(COLOURS)))
    ]
    separator = next(one for one in ",;\t " if one in line)
    header = separator.join(["label", "File"] if line.startswith("{label}") else ["File", "label"])
    (photos.parent / "labels.csv").write_text("\n".join([header] * has_header + rows))
    assert checked("labels.csv").accuracy == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("red_0.png,2\n", "no label for 5 of the files"),
        ("cat.png,2\n", "none of its files"),
        ("red_0.png,2\nred_0.png,1\n", "two labels"),
    ],
)
def test_a_table_that_does_not_fit_the_files_is_refused(photos, text, message):
    (photos.parent / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        checked("labels.csv")


def test_a_folder_for_each_class_gives_the_labels_through_links_too(photos):
    (photos / "red").rename(photos.parent / "elsewhere")
    (photos / "red").symlink_to(photos.parent / "elsewhere")
    (photos / "green/back").symlink_to(photos)
    (photos / "blue/notes.pdf").write_text("no image")
    result = checked("photos")
    assert (result.samples, result.accuracy) == (6, 1)
    assert any("1 of the files" in note and note.endswith("as no image: *.pdf.") for note in result.notes)
    (photos / "red").unlink()
    with pytest.raises(InputError, match="a folder for each of its 3 classes"):
        checked("photos")


@pytest.mark.parametrize("shape", [(None, 3, 2, 2), (1, 2, 2, 3)])
def test_an_image_is_fitted_to_the_input_and_normalized(photos, shape):
    plain = PlainImages.of([InputSpec("x", np.dtype(np.float32), shape)], None, "ImageNet")
    (values,) = plain.image(photos / "red/red_0.png").values()
    assert values.shape == (1, *shape[1:])
    pixel = values[0, :, 0, 0] if shape[1] == 3 else values[0, 0, 0]
    assert pixel == pytest.approx([(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225])


def test_deep_images_are_read_right_or_refused(tmp_path):
    Image.fromarray(np.full((2, 2), 257 * 100, np.uint16)).save(tmp_path / "deep.png")
    Image.fromarray(np.full((2, 2), 0.2, np.float32)).save(tmp_path / "unit.tif")
    Image.fromarray(np.full((2, 2), 900, np.float32)).save(tmp_path / "far.tif")
    assert [read_image(tmp_path / name, True).getpixel((0, 0)) for name in ("deep.png", "unit.tif")] == [100, 51]
    with pytest.raises(InputError, match="no known range"):
        read_image(tmp_path / "far.tif", True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300))
def test_samples_come_one_from_each_stretch(count, total):
    taken = Sampling(count).positions(total)
    count = min(count, total)
    assert len(taken) == count
    assert all(at * total // count <= one < (at + 1) * total // count for at, one in enumerate(taken))
    assert not set(taken) & set(Sampling(count, besides=set(taken)).positions(total))


def test_a_report_names_samples_as_the_data_does_and_a_diff_tells_other_ones(tmp_path):
    model, data = mlp(samples=64)
    taken = Sampling(4).positions(64)
    data["x"][taken[2]] *= 30
    report = tracer.trace(model, data, target=dynamic(model), samples=4, batch_size=1)
    assert list(report.provenance.positions) == taken
    assert report.outputs[0].worst_samples[0].index == taken[2]
    stored = json.loads(report.to_json())
    del stored["provenance"]["positions"]
    (older := tmp_path / "older.json").write_text(json.dumps(stored))
    assert "samples are other ones" in tracer.diff(older, report).to_markdown()
    assert "samples are other ones" not in tracer.diff(report, report).to_markdown()


@pytest.mark.parametrize("samples", [None, 16])
def test_no_sample_both_calibrates_and_judges(samples, monkeypatch):
    calibrated, start = [], Builder.__init__

    def spy(self, file, data, *rest):
        calibrated.extend(map(data.position, range(len(data))))
        start(self, file, data, *rest)

    monkeypatch.setattr(Builder, "__init__", spy)
    model, data = mlp(samples=64)
    (result,) = tracer.check(model, data, recipe="int8", samples=samples, explain=False).results
    assert (result.samples, len(calibrated)) == (samples or 48, 16)
    assert not set(calibrated) & set(result.positions)
    (alone,) = tracer.check(model, {"x": data["x"][:1]}, recipe="int8", goal="rel_l2<=1").results
    assert alone.status == "INCOMPLETE" and "calibrated it" in alone.not_checked[0]
