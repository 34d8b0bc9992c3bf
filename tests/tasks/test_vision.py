"""Classifiers, segmenters and embedders of one's own: in our `run`, in MediaPipe, and in every mode and target."""

import io
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import torch2tfl
from support import fork_server
from support.mediapipe_tasks import answers
from support.pictures import EXAMPLE, LABELS, classifier, converted, net, normalised, picture, scores, segmenter
from support.runtimes import ROOT, program
from torch2tfl import ConversionError, Quantization, Task
from torch2tfl.serialize import buffers

PICTURES = [Image.fromarray(picture(seed)) for seed in range(1, 25)]


def mediapipe_scores(model, pixels):
    found = answers(model, "ImageClassifier", pixels)[0]["classifications"][0]["categories"]
    return scores({"classes": [{"label": one["category_name"], "score": one["score"]} for one in found]})


def test_a_classifier():
    module = classifier()
    want, model = module(normalised(picture()))[0].softmax(0), converted(module)
    assert_close(scores(model.run(picture())), want)
    assert_close(mediapipe_scores(model, picture()), want, atol=1e-4, rtol=0)
    (got,) = fork_server.call(sys.executable, "compiled_model", bytes(model), [picture()[None].astype("float32")])[0]
    assert_close(torch.tensor(got[0]), want)


@pytest.mark.parametrize(
    ("last", "meant"),
    [(nn.Softmax(1), lambda y: y), (nn.LogSoftmax(1), torch.exp), (nn.Sigmoid(), lambda y: y)],
    ids=["softmax", "log-softmax", "sigmoid"],
)
def test_a_model_that_ends_in_its_own_activation_gets_no_second(last, meant):
    module = classifier(last)
    assert_close(scores(converted(module).run(picture())), meant(module(normalised(picture()))[0]))
    module = segmenter(last)
    got = converted(module, "image-segmentation")(picture()[None].astype("float32"))["probabilities"]
    assert_close(got, meant(module(normalised(picture()))).permute(0, 2, 3, 1))


def test_one_logit_is_two_classes_if_they_are_named():
    module = classifier(classes=1)
    dog = module(normalised(picture()))[0].sigmoid()
    assert_close(scores(converted(module, labels=["dog"]).run(picture()), ["dog"]), dog)
    both = converted(module, labels=["cat", "dog"])
    assert_close(scores(both.run(picture()), ["cat", "dog"]), torch.cat([1 - dog, dog]))
    assert torch2tfl.verify(module, both)


def test_a_segmenter():
    module = segmenter()
    module[2].bias.zero_()
    want, model = module(normalised(picture()))[0].argmax(0).numpy(), converted(module, "image-segmentation")
    answer = model.run(picture())
    assert len(np.unique(want)) > 1 and np.array_equal(answer["mask"], want)
    assert answer["classes"][0]["score"] == np.bincount(want.ravel()).max() / want.size
    assert model.run(picture(0, 50, 70))["mask"].shape == (50, 70)
    (found,) = answers(model, "ImageSegmenter", picture(), output_category_mask=True)
    assert found["labels"] == LABELS and np.array_equal(found["category_mask"].squeeze(), want)


def test_a_segmenter_with_one_channel_has_a_background():
    module = segmenter(classes=1)
    module[2].bias -= module(normalised(picture())).mean()
    answer = converted(module, "image-segmentation", ["road"]).run(picture())
    assert np.array_equal(answer["mask"], module(normalised(picture()))[0, 0] > 0)
    assert {one["label"] for one in answer["classes"]} == {"background", "road"}


def test_an_embedder():
    module = classifier(classes=12)
    want, model = module(normalised(picture()))[0], converted(module, "image-embedding", None)
    assert_close(torch.tensor(model.run(picture())["embedding"]), want)
    (found,) = answers(model, "ImageEmbedder", picture())
    assert_close(torch.tensor(found["embeddings"][0]["embedding"]).float(), want, atol=1e-3, rtol=0)


def test_a_feature_map_is_pooled_with_a_notice():
    module = net()
    with pytest.warns(UserWarning, match="their mean"):
        model = converted(module, "image-embedding", None)
    assert_close(torch.tensor(model.run(picture())["embedding"]), module(normalised(picture()))[0].mean((1, 2)))


def test_the_guides_lines_for_mediapipe(tmp_path):
    lines = re.search(r"```python\n(import mediapipe.*?)```", (ROOT / "docs" / "tasks.md").read_text("utf-8"), re.S)[1]
    model = converted(classifier(), labels=["a", "b", "c"])
    model.save(tmp_path / "app.tflite")
    Image.fromarray(picture()).save(tmp_path / "cat.png")
    result = subprocess.run([program("mediapipe"), "-c", lines], cwd=tmp_path, capture_output=True, check=True)
    label, score = result.stdout.decode().split()
    assert model.run(picture())["classes"][0] == {"label": label, "score": pytest.approx(float(score), abs=1e-4)}


def test_a_grey_model():
    module = nn.Sequential(nn.Flatten(), nn.Linear(16 * 24, 3)).requires_grad_(False)
    task = Task("image-classification", labels=LABELS, mean=0.1, std=0.3)
    grey = np.array(Image.fromarray(picture()).convert("L"))[..., None]
    want = module(normalised(grey, 0.1, 0.3))[0].softmax(0)
    model = torch2tfl.convert(module, EXAMPLE[:, :1], task=task)
    assert_close(mediapipe_scores(model, picture()), want, atol=2e-3, rtol=0)
    micro = torch2tfl.convert(module, EXAMPLE[:, :1], task=task, target="micro")
    assert micro.signatures["serving_default"].inputs[0].shape == (1, 16, 24, 1)
    assert_close(scores(micro.run(picture())), want)
    assert torch2tfl.verify(module, model) and torch2tfl.verify(module, micro)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["image-classification", "image-segmentation", "image-embedding"])
@pytest.mark.parametrize(
    "options",
    [
        *({"quantize": mode} for mode in ("fp16", "dynamic-int8", "dynamic-int4", "int8", "int16x8")),
        {"target": "gpu", "channels_last": True},
        {"min_runtime": "2.14"},
        {"target": "micro", "quantize": Quantization("int8", boundary="int8", integer_only=True)},
    ],
    ids=lambda options: "-".join(str(getattr(x, "mode", x)) for x in options.values()),
)
def test_every_mode_and_target(name, options):
    module = segmenter() if name == "image-segmentation" else classifier()
    calibration = PICTURES if "quantize" in options else None
    model = converted(module, name, None, calibration=calibration, **options)
    want = module(normalised(picture())).movedim(1, -1)
    (got,) = model(picture()[None].astype("float32")).values()
    assert_close(got, want if name == "image-embedding" else want.softmax(-1), atol=0.03, rtol=0)


def test_an_8_bit_input_takes_pixels_as_they_are():
    """Even if no calibration picture is bright."""
    module, dim = classifier(), [one.point(lambda level: level // 2) for one in PICTURES]
    model = converted(module, quantize=Quantization("int8", boundary="uint8"), calibration=dim)
    (spec,) = model.signatures["serving_default"].inputs
    assert (spec.dtype, spec.scale, spec.zero_point) == ("uint8", 1, 0)
    assert model.signatures["serving_default"].outputs[0].scale == 1 / 256  # and no probability is clipped
    want = module(normalised(picture() // 2))[0].softmax(0)
    assert_close(mediapipe_scores(model, picture() // 2), want, atol=0.02, rtol=0)


def test_a_boundary_that_mediapipe_lacks_gets_a_notice():
    with pytest.warns(UserWarning, match="MediaPipe Tasks takes no int8"):
        converted(classifier(), quantize=Quantization("int8", boundary="int8"), calibration=iter(PICTURES))


def test_calibration_that_was_made_for_the_bare_model():
    module = classifier()
    loader = [(normalised(np.array(one)), torch.tensor([0])) for one in PICTURES]
    model = converted(module, quantize="int8", calibration=loader)
    assert_close(scores(model.run(picture())), module(normalised(picture()))[0].softmax(0), atol=0.02, rtol=0)


def test_a_large_folder_is_thinned(tmp_path, monkeypatch):
    monkeypatch.setattr("torch2tfl.sources.task.MOST_SAMPLES", 12)
    for number, one in enumerate(PICTURES):
        one.save(tmp_path / f"{number:02}.png")
    (tmp_path / "01.png").write_bytes(b"never read")
    with pytest.warns(UserWarning, match="Of the 24 samples in .*, 12 from all over"):
        converted(classifier(), quantize="int8", calibration=tmp_path)


def test_layers_go_by_the_models_own_paths():
    model = converted(classifier(), quantize=Quantization("int8", layers={"4": "float"}), calibration=PICTURES)
    assert "model.4" in model.summary


@pytest.mark.parametrize("outside", [False, True], ids=["small", "past-the-flatbuffer"])
def test_the_file_has_it_all(tmp_path, monkeypatch, outside):
    if outside:
        monkeypatch.setattr(buffers, "LARGEST_FLATBUFFER", 100)
    module = classifier()
    model = converted(module)
    assert bytes(model) == bytes(converted(module)) and (b"outside flatbuffers" in bytes(model)) == outside
    assert zipfile.ZipFile(io.BytesIO(bytes(model))).read("labels.txt").decode().splitlines() == LABELS
    model.save(path := tmp_path / "app.tflite")
    assert torch2tfl.load(path).run(picture()) == model.run(picture())
    assert torch2tfl.verify(module, path) and not torch2tfl.verify(classifier(), path)
    path.write_bytes(bytes(model)[:-30])
    with pytest.raises(ConversionError, match="zip at the end"):
        torch2tfl.load(path).run(picture())


def test_a_program_and_a_script():
    module = classifier()
    for source in (torch.export.export(module, (EXAMPLE,)), torch.jit.script(module)):
        assert_close(scores(converted(source).run(picture())), module(normalised(picture()))[0].softmax(0))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: converted(classifier(), labels=LABELS[:2]), "2 labels, but the model has 3 classes"),
        (lambda: converted(segmenter()), r"gives \[1, 3, 16, 24\]"),
        (lambda: converted(classifier(), "image-segmentation"), r"gives \[1, 3\]"),
        (lambda: converted(segmenter(nn.Flatten(2)), "image-segmentation"), "proportions of its picture"),
        (lambda: converted(classifier(), "image-embedding"), "labels has no effect"),
        (lambda: converted(classifier(), "auto"), "Name its task"),
        (lambda: converted(classifier(), "sorting"), "is not a task"),
        (lambda: converted(classifier(), labels=["a", "b\nc", "d"]), "one line"),
        (lambda: converted(nn.Linear(5, 3)), "rejects|fails"),
        (lambda: torch2tfl.convert(nn.Linear(5, 3), torch.zeros(1, 5), task="image-classification"), "one float image"),
        (lambda: torch2tfl.convert(classifier(), task="image-classification"), "no example input"),
        (lambda: Task("auto", mean=(123.7, 116.3, 103.5)), "divide"),
        (lambda: Task("auto", std=0), "above 0"),
        (lambda: converted(classifier()).run(text="cat"), "takes a picture"),
        (lambda: converted(classifier()).run(EXAMPLE), "uint8 array"),
        (lambda: torch2tfl.convert(classifier(), EXAMPLE).run(picture()), "no task"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ConversionError, match=message):
        attempt()
