"""`auto` for timm, torchvision and transformers, against each library's own preprocessing."""

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch.testing import assert_close
from transformers.models.mask2former.modeling_mask2former import Mask2FormerForUniversalSegmentationOutput

import torch2tfl
from support.pictures import converted, normalised, picture, scores
from torch2tfl import ConversionError

pytestmark = pytest.mark.filterwarnings("ignore")
PHOTOGRAPH = Image.fromarray(picture(3, 300, 400))
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"image_size": 32, "patch_size": 16, "initializer_range": 0.2}
NAMES = {"id2label": {0: "day", 1: "dusk", 2: "night"}}


def assert_near(got, want):
    """Libraries round a crop to whole pixels, each in its own way."""
    assert (torch.as_tensor(got) - want).norm() < 0.03 * want.norm()


def timm_input(module):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(module))(PHOTOGRAPH)[None]


def test_a_timm_classifier():
    module = timm.create_model("test_resnet").eval()
    model = torch2tfl.convert(module, task="auto")
    labels = model._task.labels
    assert labels[281].startswith("tabby")
    assert_near(torch.tensor(model._task.prepare(PHOTOGRAPH)["image"]) / 255 * 2 - 1, timm_input(module).movedim(1, 3))
    want = module(timm_input(module))[0].softmax(0)
    best = model.run(PHOTOGRAPH)["classes"][0]
    assert best == {"label": labels[want.argmax()], "score": pytest.approx(want.max().item(), rel=0.02)}


@pytest.mark.parametrize(("classes", "task"), [(0, "auto"), (5, "image-embedding")])
def test_a_timm_backbone(classes, task):
    module = timm.create_model("test_vit", num_classes=classes, depth=1).eval()
    got = torch2tfl.convert(module, task=task).run(PHOTOGRAPH)["embedding"]
    module.reset_classifier(0)
    assert_near(got, module(timm_input(module))[0])


def test_a_fine_tuned_timm_model_does_not_get_imagenets_labels():
    with pytest.warns(UserWarning, match="--labels"):
        model = torch2tfl.convert(timm.create_model("test_resnet", num_classes=4), task="auto")
    assert sorted(one["label"] for one in model.run(PHOTOGRAPH)["classes"]) == list("0123")


def test_torchvision():
    module = torchvision.models.shufflenet_v2_x0_5().eval()
    example = torch.zeros(1, 3, 64, 64)
    with pytest.warns(UserWarning, match="those of ImageNet"):
        model = torch2tfl.convert(module, example, task="auto", verify=False)
    assert "tabby" in model._task.labels and model._task.mean == (0.485, 0.456, 0.406)
    embedder = torch2tfl.convert(module, example, task="image-embedding", verify=False)
    assert len(embedder.run(PHOTOGRAPH)["embedding"]) == module.fc.in_features


def saved(folder, module, processor):
    module.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return torch2tfl.convert(f"hf:{folder}", task="auto"), module(**processor(PHOTOGRAPH, return_tensors="pt"))


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_transformers_classifier(tmp_path, problem):
    module = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, **NAMES, problem_type=problem))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.2, 0.4, 0.6])
    model, want = saved(tmp_path, module, processor)
    want = want.logits[0].sigmoid() if problem else want.logits[0].softmax(0)
    assert_close(scores(model.run(PHOTOGRAPH), ["day", "dusk", "night"]), want, atol=5e-3, rtol=0)
    features = module.vit(**processor(PHOTOGRAPH, return_tensors="pt")).last_hidden_state[0, 0]
    assert_near(torch2tfl.convert(f"hf:{tmp_path}", task="image-embedding").run(PHOTOGRAPH)["embedding"], features)


def test_a_transformers_backbone(tmp_path):
    processor = transformers.BitImageProcessor(size={"shortest_edge": 48}, crop_size={"height": 32, "width": 32})
    model, want = saved(tmp_path, transformers.Dinov2Model(transformers.Dinov2Config(**VIT)), processor)
    assert_near(model.run(PHOTOGRAPH)["embedding"], want.pooler_output[0])


@pytest.mark.parametrize("pooler", [True, False])
def test_a_pooling_layer_is_used_only_if_it_was_saved(tmp_path, pooler):
    module = transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=pooler)
    model, want = saved(tmp_path, module, transformers.ViTImageProcessor(size={"height": 32, "width": 32}))
    assert_near(model.run(PHOTOGRAPH)["embedding"], want.pooler_output[0] if pooler else want.last_hidden_state[0, 0])


def test_a_segmenter_with_mask_queries():
    class Queries(torch.nn.Module):
        def forward(self, x):
            classes = x.mean((2, 3))[..., None] * torch.linspace(-2, 2, 12).view(3, 4)
            return Mask2FormerForUniversalSegmentationOutput(class_queries_logits=classes, masks_queries_logits=3 * x)

    want = Queries()(normalised(picture()))
    want = want.class_queries_logits[0].softmax(1)[:, :-1].T @ want.masks_queries_logits[0].sigmoid().flatten(1)
    mask = converted(Queries(), "image-segmentation").run(picture())["mask"]
    assert mask.ravel().tolist() == want.argmax(0).tolist()


def test_a_transformers_segmenter(tmp_path):
    sizes = {"hidden_sizes": [8, 8], "depths": [1, 1], "num_attention_heads": [1, 1], "sr_ratios": [2, 1]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=8, **sizes, **NAMES)
    processor = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    module = transformers.SegformerForSemanticSegmentation(config)
    model, want = saved(tmp_path, module, processor)
    (mask,) = processor.post_process_semantic_segmentation(want, [(300, 400)])
    assert (model.run(PHOTOGRAPH)["mask"] == mask.numpy()).mean() > 0.97
    pixels = picture(1, 32, 32)
    want = module(normalised(pixels, processor.image_mean, processor.image_std)).logits.softmax(1).movedim(1, 3)
    assert_close(model(pixels[None].astype("float32"))["probabilities"], want)


def test_a_model_with_two_towers_is_asked_about():
    tower = {key: VIT[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")}
    module = transformers.CLIPModel(transformers.CLIPConfig(text_config=tower, vision_config=VIT, projection_dim=8))
    example = {"pixel_values": torch.zeros(1, 3, 32, 32), "input_ids": torch.ones(1, 4).long()}
    with pytest.raises(ConversionError, match="Name its task"):
        torch2tfl.convert(module, (), example, task="auto")
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    model = torch2tfl.convert(module, (), example, task=torch2tfl.Task("image-embedding", processor=processor))
    want = module.eval().get_image_features(**processor(PHOTOGRAPH, return_tensors="pt")).pooler_output[0]
    assert_near(model.run(PHOTOGRAPH)["embedding"], want)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_image_processor_is_not_passed_over(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.5,')
    with pytest.raises(torch2tfl.ConversionError, match="cannot load the image processor"):
        torch2tfl.convert(f"hf:{tmp_path}", task="auto")
    assert torch2tfl.check(f"hf:{tmp_path}", task=torch2tfl.Task("auto", mean=0.5, std=0.5))
