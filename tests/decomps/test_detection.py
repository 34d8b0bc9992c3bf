import runpy
import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import torch2tfl
from support.converting import assert_converts, convert
from support.runtimes import ROOT

ops = pytest.importorskip("torchvision.ops")
ROWS = {0: Dim("rows")}
IMAGE = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}


def candidates(count):
    """Whole coordinates and few scores, for ties of every kind. Some boxes are empty, and some inside out."""
    corner = torch.randint(-4, 8, (count, 2))
    boxes = torch.cat([corner, corner + torch.randint(-2, 7, (count, 2))], 1)
    return boxes.float(), torch.randint(-5, 5, (count,)).float()


def with_classes(count):
    """No ties: among many boxes, torchvision leaves their order to chance."""
    return candidates(count)[0], torch.randperm(count) - 3.0 * count / 4, torch.randint(4, (count,))


def regions(count, images=2):
    corner = torch.rand(count, 2) * 30 - 6
    return torch.cat([torch.randint(images, (count, 1)), corner, corner + torch.rand(count, 2) * 24 - 2], 1)


@pytest.mark.parametrize("threshold", [0.0, 0.4, 0.5])
def test_nms(threshold):
    names = assert_converts(lambda *args: ops.nms(*args, threshold), *candidates(200))
    assert names.count("NON_MAX_SUPPRESSION_V4") == 1


def test_nms_keeps_a_box_at_the_threshold_and_infinite_scores():
    boxes = torch.tensor([[0.0, 0, 2, 1], [0, 0, 1, 1], [5, 5, 6, 6]])
    assert_converts(lambda *args: ops.nms(*args, 0.5), boxes, torch.tensor([0.0, -torch.inf, torch.inf]))


def test_nms_with_a_threshold_of_one_only_sorts():
    assert_converts(lambda *args: ops.nms(*args, 1.0), *candidates(20))


def test_nms_of_any_number():
    others = [candidates(count) for count in (0, 1, 77)]
    assert_converts(lambda *args: ops.nms(*args, 0.5), *candidates(9), dynamic=[ROWS] * 2, also=others)


@pytest.mark.parametrize("count", [0, 50, 1200])
def test_batched_nms(count):
    assert_converts(lambda *args: ops.batched_nms(*args, 0.5), *with_classes(count))


def test_batched_nms_after_a_mask():
    def detect(boxes, scores, classes):
        return ops.batched_nms(boxes[scores > -4], scores[scores > -4], classes[scores > -4], 0.5)

    boxes, scores, classes = with_classes(30)
    others = [(boxes, scores - 20, classes), with_classes(1), with_classes(4800)]
    assert_converts(detect, boxes, scores, classes, dynamic=[ROWS] * 3, also=others)


@pytest.mark.parametrize(
    ("boxes", "scores", "message"),
    [
        ((1, 5, 4), (5,), "boxes should be a 2d tensor"),
        ((5, 5), (5,), "boxes should have 4 elements"),
        ((5, 4), (5, 1), "scores should be a 1d tensor"),
        ((5, 4), (6,), "same number of elements"),
    ],
)
def test_nms_names_a_wrong_shape(boxes, scores, message):
    with pytest.raises(torch2tfl.ConversionError, match=message):
        convert(lambda *args: ops.nms(*args, 0.5), torch.rand(boxes), torch.rand(scores))


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, rois: ops.roi_align(x, rois, (3, 2), 0.5, 2),
        lambda x, rois: ops.roi_align(x, rois, (3, 2), 0.5, 3, aligned=True),
        lambda x, rois: ops.roi_align(x, rois, (3, 2), 0.5),
        lambda x, rois: ops.roi_align(x, rois, 2, 1.0, aligned=True),
        lambda x, rois: ops.roi_pool(x, rois, (3, 2), 0.5),
        lambda x, rois: torch.ops.torchvision.roi_pool(x.round(), rois, 1.0, 2, 3),
    ],
)
def test_regions(pool):
    x, rois = torch.randn(2, 3, 11, 13), regions(20)
    assert_converts(pool, x, rois)
    others = [(x, rois - 100), (torch.randn(1, 3, 1, 6), regions(5, images=1))]
    assert_converts(lambda x, rois: pool(x, rois[rois[:, 1] > -5]), x, rois, dynamic=[IMAGE, ROWS], also=others)


@pytest.mark.parametrize(("groups", "parts", "masked"), [(1, 1, False), (2, 3, True)])
def test_deform_conv2d(groups, parts, masked):
    weight, bias = torch.randn(4, 6 // groups, 3, 2), torch.randn(4)

    def deform(x, offset, mask):
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 1), (1, 2), mask if masked else None)

    def inputs(batch, height, width):
        size = (height + 1) // 2, width
        offset, mask = 2 * torch.randn(batch, parts * 12, *size), torch.rand(batch, parts * 6, *size)
        return torch.randn(batch, 6, height, width), offset, mask

    assert_converts(deform, *inputs(2, 7, 6))
    assert_converts(deform, *inputs(2, 7, 6), dynamic=[IMAGE] * 3, also=[inputs(1, 1, 1), inputs(3, 4, 9)])


def test_the_example_detector():
    example = runpy.run_path(str(ROOT / "models" / "detector.py"))
    module, args = example["get_model"]()
    model = torch2tfl.convert(module, args, dynamic_shapes=example["dynamic_shapes"])
    for image in (*args, torch.randn(1, 3, 51, 77)):
        assert len(module(image)["boxes"]) > 2
        torch.testing.assert_close(model(image), module(image), rtol=1e-4, atol=1e-3)


def test_the_rules_do_not_import_torchvision():
    code = "import sys, torch2tfl.pipeline; assert 'torchvision' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_other_threads_may_call_batched_nms_during_an_export():
    from torch2tfl.pytorch.export_patches import export_patches

    arguments = *with_classes(30), 0.5
    want = ops.batched_nms(*arguments)
    with export_patches():
        assert torch.equal(ops.batched_nms(*arguments), want)
