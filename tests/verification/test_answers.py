"""With a task and real data, a file is judged by its answers."""

import json
import warnings

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import torch2tfl
from support import text_models
from support.model_files import folder, write  # noqa: F401
from support.pictures import EXAMPLE, LABELS, converted, normalised, picture, segmenter
from torch2tfl import ConversionError, Task
from torch2tfl.cli import main
from torch2tfl.model import file_of
from torch2tfl.options import VerifyOptions
from torch2tfl.results import ChangedSample
from torch2tfl.verification import Background, Exam, Question, verify_signatures

PICTURES = [Image.fromarray(picture(seed)) for seed in range(24)]


def colours(order=(0, 1, 2), gain=8.0):
    """Its class is a picture's strongest channel."""
    last = nn.Linear(3, 3, bias=False).requires_grad_(False)
    last.weight.copy_(gain * torch.eye(3)[list(order)])
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), last).eval()


def in_json(*words, status=0):
    result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_the_samples_that_judge_do_not_calibrate():
    model = converted(colours(), quantize="int8", calibration=PICTURES)
    assert "Same top class: 1.000 on 6 samples that did not calibrate" in model.summary
    others = [PICTURES[i - 1] if i % 4 == 3 else one for i, one in enumerate(PICTURES)]
    assert bytes(converted(colours(), quantize="int8", calibration=others, verify=False)) == bytes(model)


def test_too_few_samples_all_calibrate():
    with pytest.warns(UserWarning, match="only 5 samples, none was kept out"):
        model = converted(colours(), quantize="int8", calibration=PICTURES[:5])
    assert "on 5 samples that also calibrated" in model.summary


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_file_that_gives_other_classes_fails(mode):
    model = converted(colours(), quantize=mode, calibration=PICTURES)
    report = torch2tfl.verify(colours((1, 2, 0)), model, calibration=PICTURES)
    assert not report and "no longer does its job" in report.failures[0] and report.task.score < 0.2
    worst = report.task.changed_most[0]
    assert worst.file[0].endswith(model.run(PICTURES[int(worst.name.split()[1]) - 1])["classes"][0]["label"])
    assert worst.score == 0 and worst.pytorch[0][6:] != worst.file[0][6:]


def test_the_answers_overrule_a_ratio_but_not_the_users_bar_or_a_float_tolerance():
    model, sharper = converted(colours(gain=1), quantize="int8", calibration=PICTURES), colours(gain=30)
    report = torch2tfl.verify(sharper, model, calibration=PICTURES)
    assert report and report.task.decisive and report.outputs[0].snr_db < 5
    assert "The answers hold, but the values of probabilities differ" in str(report)
    assert not torch2tfl.verify(sharper, model, calibration=PICTURES, min_snr=10)
    assert not torch2tfl.verify(sharper, converted(colours(gain=1)), calibration=PICTURES)


def test_answers_that_are_all_alike_vouch_for_nothing():
    model = converted(colours(gain=1), quantize="int8", calibration=PICTURES)
    reds = [Image.new("RGB", (24, 16), (140 + i, 115, 100)) for i in range(8)]
    report = torch2tfl.verify(colours(gain=30), model, calibration=reds)
    assert not report and report.task.score == 1 and "too alike to vouch" in str(report)


def test_one_sample_that_flips_among_few_does_not_fail():
    model, shifted = converted(colours(gain=1), quantize="int8", calibration=PICTURES), colours(gain=1)
    shifted[2].weight[1] *= 1.15
    data = [Image.new("RGB", (24, 16), colour) for colour in ((255, 0, 0), (0, 0, 255), (255, 240, 0))]
    report = torch2tfl.verify(shifted, model, calibration=data)
    assert report and report.task.score == pytest.approx(2 / 3) and "too few samples to be sure" in str(report)


def test_a_model_with_other_outputs_is_a_mismatch():
    model = converted(segmenter(), "image-segmentation")
    task = Task("image-segmentation", labels=[*LABELS, "more"])
    report = torch2tfl.verify(segmenter(classes=4), model, EXAMPLE, calibration=PICTURES[:2], task=task)
    assert not report and report.task is None


def test_masks_of_pictures_of_any_size():
    module, data = segmenter(), [Image.fromarray(picture(i, 20 + i, 50 - i)) for i in range(8)]
    module[2].bias.zero_()
    report = torch2tfl.verify(module, converted(module, "image-segmentation"), calibration=data)
    assert report and report.task.measure == "mask overlap" and report.task.score > 0.99


def test_batches_for_the_bare_model_are_judged_too():
    batches = torch.cat([normalised(np.array(one)) for one in PICTURES]).split(5)
    model = converted(colours(), quantize="int8", calibration=batches)
    assert "on 6 samples that did not calibrate" in model.summary
    assert torch2tfl.verify(colours((1, 2, 0)), model, calibration=batches).task.score < 0.2


def test_the_cosine_is_that_of_the_users_module():
    module, own = text_models.model("BertModel"), text_models.tokenizer()
    texts = [" ".join(text_models.WORDS[i : i + 4]) for i in range(8)]
    task = Task("text-embedding", processor=own)
    exact, rounded = (torch2tfl.convert(module, task=task, quantize=mode) for mode in (None, "dynamic-int4"))
    pairs = ([torch.tensor(one.run(text=text)["embedding"]) for one in (exact, rounded)] for text in texts)
    cosines = torch.stack([torch.cosine_similarity(*pair, 0) for pair in pairs])
    found = torch2tfl.verify(module, rounded, calibration=texts, task=task).task
    assert found.score == pytest.approx(float(cosines.mean()), abs=1e-4) and found.score < 0.9999
    assert found.changed_most[0].text == texts[cosines.argmin()]


def test_the_command_line(tmp_path):
    code = """
    def get_model():
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), (torch.zeros(1, 3, 16, 24),)
    """
    model = write(code.replace("\n    ", "\n"))
    (data := tmp_path / "photos").mkdir()
    for i, one in enumerate(PICTURES[:9]):
        one.save(data / f"{i}.png")
    words = model, "app.tflite", "--calibration", str(data)
    for document in in_json("convert", *words, "--task", "image-classification"), in_json("verify", *words):
        task = document["verification"]["task"]
        assert (task["measure"], task["score"], task["samples"], task["held_out"]) == ("same top class", 1, 9, None)
        assert document["verification"]["real_inputs"] and task["changed_most"][0]["name"].endswith(".png")
    assert "same top class: 1.000 on 9 samples (needs 0.7)" in CliRunner().invoke(main, ["verify", *words]).stdout
    assert "no effect" in in_json("convert", *words, "--no-verify", status=2)["error"]["message"]
    (data / "3.png").write_bytes(b"broken")  # one that would be held out
    failed = in_json("convert", *words, "--task", "image-classification", "--quantize", "int8", "--no-verify", status=1)
    assert "3.png" in failed["error"]["message"]


def test_a_float_file_without_a_task_is_verified_on_real_data():
    class Leaky(nn.Module):
        def forward(self, x):
            return x + (0 if torch.compiler.is_exporting() else (x > 100) * x)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch2tfl.convert(Leaky(), EXAMPLE + torch.randn_like(EXAMPLE))
    with pytest.raises(ConversionError, match="On real input 1"):
        torch2tfl.convert(Leaky(), EXAMPLE, calibration=[EXAMPLE + 200])


def test_an_answer_may_take_several_signatures_that_share_state():
    class Step(nn.Module):
        def __init__(self, total, factor):
            super().__init__()
            self.register_buffer("total", total)
            self.factor = factor

        def forward(self, x):
            return {"y": self.total.add_(self.factor * x) + 0}

    def programs(factor):
        total = torch.zeros(2)
        return {key: torch.export.export(Step(total, n), (torch.ones(2),)) for key, n in (("a", 1), ("b", factor))}

    def answer(call):
        call({"x": np.float32([1, 2])}, "a")
        return call({"x": np.float32([1, 1])}, "b")["y"].tolist()

    def show(score, want, got):
        return ChangedSample("", score, want, got)

    exam = Exam(
        "sums", "equal", 0.5, lambda a, b: float(a == b), lambda a, b: 0, [Question("", answer, show)] * 2, None
    )
    file = file_of(torch2tfl.convert(programs(10)))
    for factor, wanted in (10, [[11, 12], [22, 24]]), (20, [[21, 22], [42, 44]]):
        report = verify_signatures(programs(factor), ((), {}), file, VerifyOptions(), Background(exam=exam))
        assert [one.pytorch for one in report.task.changed_most] == wanted and report.task.score == (factor == 10)
