"""A detector's file, against each library's own choice of boxes, in our `run` and in MediaPipe."""

import numpy as np
import pytest
import torch
from torch import nn

import torch2tfl
from support import micro_interpreter
from support.mediapipe_tasks import answers
from torch2tfl import ConversionError, Quantization, Task
from torch2tfl.tasks.object_detection import found_again

torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LABELS = ["red", "green", "blue"]
TASK = Task("object-detection", labels=LABELS, mean=0, std=1)
HEIGHT, WIDTH = 48, 64
EXAMPLE = torch.zeros(1, 3, HEIGHT, WIDTH)


class Colours(nn.Module):
    """A box round each cell of 8 pixels, scored by its colours. Neighbours overlap, and the outer ones stick out."""

    def __init__(self, result=lambda boxes, scores: (boxes, scores)):
        super().__init__()
        self.cells, self.result = nn.Conv2d(3, 7, 8, 8), result
        with torch.no_grad():
            self.cells.weight[:3] = (12 * torch.eye(3) - 4)[..., None, None] / 64
            self.cells.bias[:3] = -5
        self.centres = torch.cartesian_prod(torch.arange(4.0, HEIGHT, 8), torch.arange(4.0, WIDTH, 8)).flip(1)

    def forward(self, x):
        logits, reach = self.cells(x).flatten(2).mT.split([3, 4], 2)
        reach = 15 + reach
        boxes = torch.cat([self.centres - reach[..., :2], self.centres + reach[..., 2:]], 2)
        return self.result(boxes, logits.sigmoid())


def picture(seed=0):
    """Noise, with a patch of each colour."""
    random = np.random.default_rng(seed)
    pixels = random.integers(60, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    for colour, column in enumerate(random.permutation([0, 24, 56])):
        row = 8 * random.integers(6)
        pixels[row : row + 8, column : column + 8, colour] = 255 - 15 * colour
    return pixels


def as_input(pixels):
    return torch.tensor(pixels).permute(2, 0, 1)[None] / 255


def table(answer, labels=None):
    """A row of box, score and class for each box."""
    number = labels.index if labels else int
    return torch.tensor([[*one["box"], one["score"], number(one["label"])] for one in answer["boxes"]])


def assert_rows(got, boxes, scores, classes, count=None):
    """Rows with all but equal scores may come in either order."""
    want = torch.cat([boxes, scores[:, None], classes[:, None]], 1).detach()[:count]
    assert len(want) >= 3 and (count or len(got) == len(want))
    torch.testing.assert_close(got[: len(want), 4], want[:, 4], atol=1e-4, rtol=0)
    distances = ((got[:, None] - want).abs() * torch.tensor([1, 1, 1, 1, 100, 1])).amax(2)
    assert distances.amin(0).max() < 0.05


def suppressed(net, pixels):
    boxes, scores = (x[0] for x in net(as_input(pixels)))
    scores, classes = scores.max(1)
    kept = torchvision.ops.batched_nms(boxes, scores, classes, 0.5)
    return torchvision.ops.clip_boxes_to_image(boxes[kept], (HEIGHT, WIDTH)), scores[kept], classes[kept]


def test_boxes_are_suppressed_clipped_and_counted():
    net = Colours()
    model, want = torch2tfl.convert(net, EXAMPLE, task=TASK), suppressed(net, picture())
    assert_rows(table(model.run(picture()), LABELS), *want)
    outputs = model(torch.tensor(picture())[None].float())
    count = int(outputs["count"])
    assert 3 < count == len(want[0]) < 48
    assert not any(outputs[name][0, count:].any() for name in ("location", "category", "score"))
    larger = table(model.run(picture().repeat(3, 0).repeat(2, 1)), LABELS)
    torch.testing.assert_close(larger[:3, :4] / torch.tensor([2, 3, 2, 3]), want[0][:3].detach(), atol=0.5, rtol=0)


@pytest.mark.parametrize("quantize", [None, Quantization("int8", boundary="uint8")])
def test_mediapipe_runs_it(quantize):
    net, data = Colours(), quantize and [as_pil(picture(seed)) for seed in range(1, 9)]
    model = torch2tfl.convert(net, EXAMPLE, task=TASK, quantize=quantize, calibration=data)
    found = answers(model, "ObjectDetector", picture(), score_threshold=0.3)[0]["detections"]
    boxes, scores, classes = (x[:3].tolist() for x in suppressed(net, picture()))
    assert [one["categories"][0]["category_name"] for one in found] == [LABELS[number] for number in classes]
    assert [one["categories"][0]["score"] for one in found] == pytest.approx(scores, abs=0.03 if quantize else 1e-4)
    for one, (left, top, right, bottom) in zip(found, boxes, strict=True):
        assert list(one["bounding_box"].values()) == pytest.approx([left, top, right - left, bottom - top], abs=1.2)


def as_pil(pixels):
    return pytest.importorskip("PIL.Image").fromarray(pixels)


@pytest.mark.parametrize(
    "options",
    [
        *({"quantize": mode} for mode in ("fp16", "dynamic-int8", "dynamic-int4", "int8", "int16x8")),
        {"target": "gpu"},
        {"target": "micro"},
        {"target": "micro", "quantize": "int8"},
        {"min_runtime": "2.14"},
    ],
    ids=str,
)
def test_every_mode_and_target(options):
    net, data = Colours(), [as_pil(picture(seed)) for seed in range(1, 9)] if "quantize" in options else None
    model = torch2tfl.convert(net, EXAMPLE, task=TASK, calibration=data, **options)
    boxes, scores, classes = suppressed(net, picture())
    want = torch.cat([boxes, 10 * scores[:, None], classes[:, None]], 1)[:3].detach()
    got = table(model.run(picture()), LABELS)[:3] * torch.tensor([1, 1, 1, 1, 10, 1])
    torch.testing.assert_close(got, want, atol=0.5 if data else 0.01, rtol=0)
    assert torch2tfl.verify(net, model, EXAMPLE, calibration=data)


def test_tflite_micro_runs_it():
    net, data = Colours(), [as_pil(picture(seed)) for seed in range(1, 9)]
    model = torch2tfl.convert(net, EXAMPLE, task=TASK, target="micro", quantize="int8", calibration=data)
    ((location, category, score, count),) = micro_interpreter.run(bytes(model), [torch.tensor(picture())[None].float()])
    boxes, scores, classes = (x[:3].detach() for x in suppressed(net, picture()))
    torch.testing.assert_close(
        location[0, :3, [1, 0, 3, 2]] * torch.tensor([WIDTH, HEIGHT] * 2), boxes, atol=0.5, rtol=0
    )
    torch.testing.assert_close(score[0, :3], scores, atol=0.03, rtol=0)
    assert category[0, :3].tolist() == classes.tolist() and count == 20


def test_a_quantized_file_with_other_boxes_fails():
    net, data = Colours(), [as_pil(picture(seed)) for seed in range(1, 9)]
    model = torch2tfl.convert(net, EXAMPLE, task=TASK, quantize="int8", calibration=data)
    net.centres = torch.tensor([WIDTH, HEIGHT]) - net.centres
    report = torch2tfl.verify(net, model, EXAMPLE, calibration=data)
    assert {one.name: one.status for one in report.outputs}["location"] == "mismatch"


def own_nms(boxes, scores):
    scores, classes = scores[0].max(1)
    kept = torchvision.ops.batched_nms(boxes[0], scores, classes, 0.5)
    return [{"labels": classes[kept], "scores": scores[kept], "boxes": boxes[0, kept]}]


@pytest.mark.parametrize(
    "result",
    [
        lambda boxes, scores: (boxes, scores),
        lambda boxes, scores: {"scores": scores[0], "boxes": boxes[0] / torch.tensor([WIDTH, HEIGHT] * 2)},
        own_nms,
    ],
)
def test_compiled_model_gives_every_row(result, tmp_path):
    from ai_edge_litert.compiled_model import CompiledModel

    net = Colours(result)
    model = torch2tfl.convert(net, EXAMPLE, task=TASK)
    net.result = lambda *both: both
    want = suppressed(net, picture())
    assert_rows(table(model.run(picture()), LABELS), *want)
    model.save(tmp_path / "m.tflite")
    compiled = CompiledModel.from_file(str(tmp_path / "m.tflite"))
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    inputs[0].write(picture()[None].astype(np.float32))
    compiled.run_by_index(0, inputs, outputs)
    names = next(iter(compiled.get_signature_list().values()))["outputs"]
    assert outputs[names.index("score")].read(100, np.float32)[: len(want[1])] == pytest.approx(want[1].tolist(), 1e-4)


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (lambda boxes, scores: boxes, {}, "cannot find boxes and scores"),
        (lambda boxes, scores: (boxes, scores.logit()), {}, "apply its sigmoid"),
        (own_nms, {"task": "object-detection"}, "how many classes"),
        (own_nms, {"task": Task("object-detection", labels=["one"])}, "the labels are for 0 to 0"),
        (own_nms, {"quantize": Quantization("int8", integer_only=True)}, "cannot be integer-only"),
    ],
)
def test_refusals(result, options, message):
    with pytest.raises(ConversionError, match=message):
        torch2tfl.convert(Colours(result), EXAMPLE, **{"task": TASK} | options)


class Pyramid(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 2, 2)

    def forward(self, x):
        fine = self.fine(x).tanh()
        return {"0": fine, "1": self.coarse(fine).tanh()}


def from_torchvision(name):
    detection = torchvision.models.detection
    sizes, ratios = ((12,), (28,)), ((1.0,),) * 2 if name == "FCOS" else ((0.5, 2.0),) * 2
    anchors, options = detection.anchor_utils.AnchorGenerator(sizes, ratios), {"min_size": 72, "max_size": 200}
    if name == "SSD":
        backbone = Pyramid()
        backbone.out_channels = [8, 8]
        net = detection.ssd.SSD(backbone, detection.anchor_utils.DefaultBoxGenerator([[2], [2]]), (80, 64), 4)
    elif name.endswith("RCNN"):
        options["box_roi_pool"] = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=20)
        options |= {"rpn_pre_nms_top_n_test": 60, "rpn_post_nms_top_n_test": 100}
        net = getattr(detection, name)(Pyramid(), 4, rpn_anchor_generator=anchors, **options)
    else:
        options |= {"head": detection.fcos.FCOSHead(32, 1, 4, 1)} if name == "FCOS" else {}
        backbone = Pyramid()
        if name == "FCOS":  # whose head has 32 groups of channels
            backbone.fine, backbone.coarse = nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 32, 2, 2)
        net = getattr(detection, name)(backbone, 4, anchor_generator=anchors, score_thresh=0.0, **options)
    for layer in net.modules():  # their own initial weights give every box the same score
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=1)
    return net.eval()


@pytest.mark.parametrize("name", ["SSD", "RetinaNet", "FCOS", "FasterRCNN", "MaskRCNN"])
def test_torchvision(name, recwarn):
    net = from_torchvision(name)
    model = torch2tfl.convert(net, (list(EXAMPLE),), task="auto")
    assert any("leaves out the masks" in str(one.message) for one in recwarn) == (name == "MaskRCNN")
    (want,) = net(as_input(picture()))
    visible = torchvision.ops.remove_small_boxes(want["boxes"], 0.01)
    assert_rows(table(model.run(picture())), *(want[key][visible] for key in ("boxes", "scores", "labels")), count=40)


def test_labels_may_leave_out_the_background():
    model = torch2tfl.convert(from_torchvision("SSD"), task=Task("auto", labels=LABELS))
    assert model.signatures["serving_default"].inputs[0].shape == (1, 64, 80, 3)
    assert {one["label"] for one in model.run(picture())["boxes"]} == set(LABELS)


@pytest.mark.parametrize("name", ["Yolos", "ConditionalDetr", "DeformableDetr", "RTDetr"])
def test_transformers(name):
    transformers = pytest.importorskip("transformers")
    options = {"id2label": dict(enumerate(LABELS)), "initializer_range": 0.2, "init_std": 0.2}
    stages = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1], "out_indices": [1, 2]}
    if name == "Yolos":
        options |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        options |= {"image_size": [HEIGHT, WIDTH], "num_detection_tokens": 12}
    else:
        options |= {"d_model": 32, "num_queries": 12, "encoder_layers": 1, "decoder_layers": 2, "num_feature_levels": 2}
        options |= {
            "encoder_ffn_dim": 16,
            "decoder_ffn_dim": 16,
            "backbone_config": transformers.ResNetConfig(**stages),
        }
    if name == "RTDetr":
        options |= {"encoder_in_channels": [8, 8], "feat_strides": [4, 8], "encode_proj_layers": [1]}
        options |= {"encoder_hidden_dim": 32, "decoder_in_channels": [32, 32]}
    net = getattr(transformers, f"{name}ForObjectDetection")(getattr(transformers, f"{name}Config")(**options)).eval()
    processor = getattr(transformers, f"{name}ImageProcessor")(do_resize=False, do_pad=False)
    model = torch2tfl.convert(net, EXAMPLE, task=Task("auto", processor=processor))
    outputs = net(processor(picture(), return_tensors="pt").pixel_values)
    (want,) = processor.post_process_object_detection(outputs, 0.0, [(HEIGHT, WIDTH)])
    order = want["scores"].argsort(descending=True)
    want["boxes"] = torchvision.ops.clip_boxes_to_image(want["boxes"], (HEIGHT, WIDTH))
    rows = (want[key][order] for key in ("boxes", "scores", "labels"))
    assert_rows(table(model.run(picture()), LABELS), *rows, count=12)


def test_boxes_found_again():
    def box(label="cat", score=0.9, left=0):
        return {"label": label, "score": score, "box": [left, 0, left + 10, 10]}

    assert found_again([box(), box(score=0.1, left=50)], [box(score=0.6, left=2)]) == 1
    assert found_again([box(), box(left=50)], [box()]) == found_again([box()], [box(), box("dog")]) == 0.5
    for other in ([], [box("dog")], [box(left=5)], [box(score=0.2)]):
        assert found_again([box()], other) == 0


def test_an_error_budget_measures_the_candidates():
    net, data = Colours(), [as_pil(picture(seed)) for seed in range(1, 17)]
    model = torch2tfl.convert(net, EXAMPLE, task=TASK, quantize=Quantization("int8", min_snr=20), calibration=data)
    assert "Boxes found again: 1.000 on 4 samples that did not calibrate" in model.summary
    assert "error budget met" in model.summary and "the error budget needs it" not in model.summary
    net.centres = torch.tensor([WIDTH, HEIGHT]) - net.centres
    report = torch2tfl.verify(net, model, EXAMPLE, calibration=data)
    assert "no longer does its job" in report.failures[0] and len(report.task.changed_most[0].thumbnails) == 2
