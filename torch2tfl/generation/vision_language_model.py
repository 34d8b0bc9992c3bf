"""A model that reads pictures among its text, as a decoder of embeddings and the two programs that make those."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from torch2tfl.capture import capture
from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.generation.chat import DESCRIBE
from torch2tfl.generation.chat_template import PictureFrame, picture_frame
from torch2tfl.generation.decoding import window_of
from torch2tfl.generation.embedding import EMBEDDER, PARTS, VISION_ENCODER
from torch2tfl.generation.export import programs, with_forward
from torch2tfl.generation.language_model import LanguageModel
from torch2tfl.generation.picture_prompts import TEXT_ALONE, Prompts
from torch2tfl.generation.picture_verification import Question, verify_with_picture
from torch2tfl.options import CONTEXT, VerifyOptions
from torch2tfl.pytorch import in_eval_mode, replace_tensors
from torch2tfl.results import Report
from torch2tfl.runtime import ModelFile
from torch2tfl.verification import widened

_FIRST_SIDE = 224  # of the picture that finds out the processor's size
_TOLERANCE = 1e-3  # of logits, as a share of their standard deviation


class VisionLanguageModel(LanguageModel):
    """All that is known of the model comes from one question about a picture, put through its processor."""

    apart = PARTS

    def __init__(self, model: Any, processor: Any, mean: Sequence[float], std: Sequence[float], *lengths: Any) -> None:
        """The processor normalises pixels from 0 to 1 by `mean` and `std`. The lengths are context and prefill."""
        super().__init__(model, processor.tokenizer, *lengths)
        if not hasattr(self.model, "get_image_features") or getattr(self.model.config, "image_token_id", None) is None:
            raise ConversionError(f"{self.name} has no get_image_features, or no token for pictures. {TEXT_ALONE}")
        self.prompts, self._mean, self._std = Prompts(processor), torch.tensor(mean), torch.tensor(std)
        self.size = self._size_of(self.prompts.with_picture(_drawing(_FIRST_SIDE, _FIRST_SIDE), DESCRIBE)[1])
        text, self._inputs = self.prompts.with_picture(_drawing(*self.size), DESCRIBE)
        if self._size_of(self._inputs) != self.size:
            raise self._unfit("has a processor that keeps to no one size of picture")
        tiles = self._inputs["pixel_values"].float().reshape(-1, 3, *self.size)
        if not torch.allclose(tiles, tiles[:1], atol=_TOLERANCE):  # one that is as small as a tile may come twice
            raise self._unfit(f"takes even a small picture in {len(tiles)} tiles")
        self._pixels = tiles[:1].permute(0, 2, 3, 1) * self._std + self._mean
        self._is_picture = self._inputs["input_ids"][0] == self.model.config.image_token_id
        places = self._is_picture.nonzero().flatten().tolist()
        if not places or places[-1] - places[0] != len(places) - 1:
            raise self._unfit("does not take a picture as one run of tokens")
        placeholders = self.tokenizer.convert_ids_to_tokens(self.model.config.image_token_id) * len(places)
        self.frame: PictureFrame = picture_frame(self.prompts, text, placeholders, DESCRIBE)
        if (context := self.context or CONTEXT) <= len(self._is_picture):
            raise ConversionError(
                f"a context of {context} is too short: a picture and a short question take {len(self._is_picture)} "
                "tokens. Give a longer --context."
            )

    def programs(self, static: bool) -> dict[str, ExportedProgram]:
        shape, model = self._question.features.shape, self._merged

        def embed(_: Any, token_ids: Tensor) -> dict[str, Tensor]:
            return {"embeddings": model.get_input_embeddings()(token_ids).float()}

        def encode(_: Any, images: Tensor) -> dict[str, Tensor]:
            with _NoPaddingPictures((3, *self.size)):
                return {"features": self._features(model, images).float().reshape(1, *shape)}

        parts = {EMBEDDER: (embed, torch.zeros(1, 1, dtype=torch.int32)), VISION_ENCODER: (encode, self._pixels)}
        found = {}
        for key, (forward, example) in parts.items():
            found[key] = capture(with_forward(model, forward), (example,), {}).program
            found[key].example_inputs = (example,), {}
        return programs(model, self.context, self.prefill, static, embedded=True) | found

    def verify(self, file: ModelFile, settings: VerifyOptions) -> Report:
        held_out = text.held_out if (text := self._text(window_of(file)[1])) else ()
        return verify_with_picture(self.model, self.tokenizer, self._question, file, settings, held_out)

    @functools.cached_property
    def _question(self) -> Question:
        """LiteRT-LM puts a picture's embeddings in the place of tokens, and that must be all that the model does."""
        model, ids = self.model, self._inputs["input_ids"]
        with in_eval_mode(model), as_refusal(f"{self.name} fails on a picture"):
            replace_tensors(model, widened, parameters=True)
            want = model(**self._inputs, use_cache=False).logits[0]
            features, embeddings = self._features(model, self._pixels)[0], model.get_input_embeddings()(ids)
            fits = features.shape == embeddings[0, self._is_picture].shape
            if fits:
                embeddings[0, self._is_picture] = features
                got = model(inputs_embeds=embeddings, use_cache=False).logits[0]
        if not fits or not ((got - want).abs() <= _TOLERANCE * want.std(1, keepdim=True)).all():
            raise self._unfit("reads a picture unlike text, as with positions of its own or attention both ways")
        return Question(self._inputs, self._is_picture, self._pixels, features)

    def _features(self, model: Any, images: Tensor) -> Tensor:
        """[1, tokens, width]. What else the processor gives, such as a mask of pixels, is the same for all pictures."""
        takes, like = inspect.signature(model.get_image_features).parameters, self._inputs["pixel_values"]
        pixels = ((images - self._mean) / self._std).permute(0, 3, 1, 2).expand(like.shape).contiguous()
        given = {name: x for name, x in self._inputs.items() if name in takes} | {
            "pixel_values": pixels.to(model.dtype)
        }
        result = model.get_image_features(**given)
        features = getattr(result, "pooler_output", result)
        features = features if isinstance(features, Tensor) else torch.cat(list(features))
        return features.reshape(1, -1, features.shape[-1])

    def _size_of(self, inputs: dict[str, Any]) -> tuple[int, int]:
        shape = list(getattr(inputs.get("pixel_values"), "shape", ()))
        if len(shape) < 4 or shape[-3] != 3:
            raise self._unfit("takes a picture as a varying number of patches")
        return shape[-2], shape[-1]

    def _unfit(self, reason: str) -> ConversionError:
        return ConversionError(
            f"{self.name} {reason}. LiteRT-LM encodes a picture whole, at one size, and reads it as it does tokens. "
            f"{TEXT_ALONE}"
        )


class _NoPaddingPictures(TorchFunctionMode):
    """A model that takes batches of pictures drops those that are all zeros, so its sizes would vary with pixels."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape = shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_equality = func in (Tensor.__eq__, Tensor.eq, torch.eq) and isinstance(args[-1], int | float)
        if is_equality and args[-1] == 0 and args[0].is_floating_point() and args[0].shape[-3:] == self._shape:
            # One answer for each picture, as a constant of all its pixels would be too large to be worked out.
            return torch.zeros(*args[0].shape[:-3], 1, 1, 1, dtype=torch.bool)
        return func(*args, **kwargs or {})


def _drawing(height: int, width: int) -> Image.Image:
    """A house in the sun, so that a trained model has something to say."""
    picture = Image.new("RGB", (400, 400), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 280, 400, 400), "forestgreen")
    draw.ellipse((300, 30, 370, 100), "gold")
    draw.rectangle((80, 190, 240, 320), "wheat")
    draw.polygon([(60, 190), (160, 100), (260, 190)], "firebrick")
    draw.rectangle((110, 245, 150, 320), "saddlebrown")
    draw.rectangle((175, 220, 220, 265), "white", "black", 3)
    return picture.resize((width, height))
