import pytest
import torch
from torch.export import Dim

from support.converting import assert_converts

roi_heads = pytest.importorskip("torchvision.models.detection.roi_heads")
pytestmark = pytest.mark.filterwarnings("ignore:The size of")
HEIGHT, WIDTH = 45, 60


def boxes(count):
    """Within the image. Half have whole corners, where rounding decides the pixel, and some have no width or height."""
    corners = (torch.rand(count, 2, 2) * 1.4 - 0.2).clamp(0, 1).sort(1)[0] * torch.tensor([WIDTH - 0.5, HEIGHT - 0.5])
    corners[::2] = corners[::2].floor()
    return corners.flatten(1)


def cases(*shape):
    return [(torch.randn(count, *shape), boxes(count)) for count in (9, 1, 100)]


def after_a_mask(function):
    def masked(maps, boxes):
        kept = boxes[:, 0] >= 0
        return function(maps[kept], boxes[kept])

    return masked


FUNCTIONS = {
    "masks": (lambda *args: roi_heads.paste_masks_in_image(*args, (HEIGHT, WIDTH)), (1, 28, 28)),
    "wider border": (lambda *args: roi_heads.paste_masks_in_image(*args, [HEIGHT, WIDTH], padding=3), (2, 5, 7)),
    "no border": (lambda *args: roi_heads.paste_masks_in_image(*args, (HEIGHT, WIDTH), 0), (1, 6, 6)),
    "keypoints": (lambda maps, rois: roi_heads.heatmaps_to_keypoints(maps, rois=rois), (3, 8, 11)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("count", [0, 1, 70])
def test_a_fixed_number_of_boxes(name, count):
    function, shape = FUNCTIONS[name]
    assert_converts(function, torch.randn(count, *shape), boxes(count))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_number_of_boxes_that_depends_on_the_data(name):
    function, shape = FUNCTIONS[name]
    first, *others = cases(*shape)
    none = first[0], first[1] - 100
    assert_converts(after_a_mask(function), *first, also=[none, *others, none], dynamic=[{0: Dim("rows")}] * 2)


def test_masks_in_an_image_of_any_size():
    def function(masks, boxes, image):
        return roi_heads.paste_masks_in_image(masks, boxes, image.shape)

    given, dynamic = cases(1, 28, 28)[0], [None, None, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    assert_converts(function, *given, torch.ones(HEIGHT, WIDTH), also=[(*given, torch.ones(70, 64))], dynamic=dynamic)
