"""What the tasks that take pictures share: the file takes NHWC pixels from 0 to 255, and normalises them itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import Image, TensorMetadata
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.options import Task
from torch2tfl.tasks.base import Arrays, BaseTask, Given, Wrapped
from torch2tfl.tasks.pictures import MOST_PIXELS, RESAMPLING, pixels_of, read_picture
from torch2tfl.tasks.samples import PICTURES, Sample
from torch2tfl.tasks.vision_libraries import Preprocessing, preprocessing_of, usual_shape

if TYPE_CHECKING:
    from torch2tfl.tasks.pictures import Picture

Entry = Callable[[Any], Callable[..., Any]]  # gives what to call of a model, such as a method other than `forward`

LUMA = (0.299, 0.587, 0.114)  # as Pillow, OpenCV and torchvision make a picture grey


@dataclass(frozen=True, kw_only=True)
class VisionTask(BaseTask):
    """Its input is called `image`."""

    medium = PICTURES
    settings: ClassVar[tuple[str, ...]] = ("labels", "mean", "std", "processor")

    shape: tuple[int, int, int]  # height, width and channels
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float | None = None
    resample: str = "bilinear"

    def __post_init__(self) -> None:
        """For a record that is damaged."""
        height, width, channels = self.shape
        is_size = all(isinstance(side, int) and side > 0 for side in self.shape) and height * width <= MOST_PIXELS
        if not (is_size and channels in (1, 3) and 0 < (self.crop or 1) <= 1 and self.resample in RESAMPLING):
            raise ValueError("no picture can be prepared in this way")

    def decode(self, sample: Sample) -> Picture:
        return read_picture(sample)

    def prepare(self, decoded: Picture) -> Arrays:
        return {"image": pixels_of(decoded, self.shape, self.crop, self.resample)}

    def options(self) -> Task:
        return replace(super().options(), mean=self.mean, std=self.std)

    @property
    def input_metadata(self) -> TensorMetadata:
        return TensorMetadata("image", "Pixels from 0 to 255.", Image(grey=self.shape[2] == 1))


class ImageInput:
    """The way from the file's pixels to the model's own arguments, which hold one image among any others."""

    def __init__(self, given: Given, own: Preprocessing | None = None, entry: Entry = lambda model: model) -> None:
        """`own` is the model's preprocessing, if it is from none of the libraries that `preprocessing_of` knows."""
        from torch2tfl.pytorch import pytrees

        self.given, self.notices = given, []
        recorded = given.recorded if isinstance(given.recorded, VisionTask) else None
        self._leaves, self._spec = pytrees.flatten(_arguments(given, recorded))
        self._at, self._like = _the_image(self._leaves)
        channels, height, width = self._like.shape[-3:]
        # MediaPipe hands over only RGB, while a microcontroller's camera may well be grey.
        self.shape = recorded.shape if recorded else (height, width, channels if given.target == "micro" else 3)
        self.entry = entry
        if given.dynamic_shapes is not None:
            self.notices.append(
                f"With this task no size is dynamic: the file takes one picture of {width} by {height}."
            )
        options, found = given.options, own or preprocessing_of(given)
        if found is None and options.mean is None and options.std is None:
            self.notices.append(
                "The model gets pixels from 0 to 1. If it was trained otherwise, give --mean and --std."
            )
        self.preprocessing = found = found or Preprocessing()
        self.mean = _per_channel("mean", options.mean or found.mean, channels)
        self.std = _per_channel("std", options.std or found.std, channels)

    def fields(self, whole: bool = False) -> dict[str, Any]:
        """Those of `VisionTask`. With `whole`, nothing of a picture is cropped away."""
        crop, resample = None if whole else self.preprocessing.crop, self.preprocessing.resample
        return {"shape": self.shape, "mean": self.mean, "std": self.std, "crop": crop, "resample": resample}

    def example(self) -> Tensor:
        return 255 * torch.rand(1, *self.shape, generator=torch.Generator().manual_seed(0))

    def call(self, model: Callable[..., Any], image: Tensor) -> Any:
        """What the model returns for the file's input."""
        from torch2tfl.pytorch import pytrees

        x = image.flip(-1) if self.preprocessing.bgr else image
        if x.shape[-1] > len(self.mean):
            x = (x * torch.tensor(LUMA)).sum(-1, keepdim=True)
        x = (x - 255 * torch.tensor(self.mean)) * (1 / (255 * torch.tensor(self.std)))
        x = x.permute(0, 3, 1, 2).contiguous().to(self._like.dtype)
        leaves = [*self._leaves[: self._at], x if self._like.ndim == 4 else x[0], *self._leaves[self._at + 1 :]]
        args, kwargs = pytrees.unflatten(leaves, self._spec)
        return model(*args, **kwargs)

    def tried(self) -> Any:
        """What the model returns for the example."""
        from torch2tfl.tasks.wrapping import tried, wrapper

        module = wrapper(self.given, lambda outer, image: self.call(self.entry(outer.model), image))
        return tried(module, self.example())

    def wrapped(self, task: VisionTask, finish: Callable[[Any], dict[str, Tensor]], notices: Sequence[str]) -> Wrapped:
        """`finish` turns what the model returns into the file's outputs."""
        from torch2tfl.tasks.wrapping import wrapper

        def forward(outer: Any, image: Tensor) -> dict[str, Tensor]:
            return finish(self.call(self.entry(outer.model), image))

        notices = [*self.notices, *notices]
        return Wrapped(task, wrapper(self.given, forward), (self.example(),), notices=notices, from_own=self.from_own)

    def from_own(self, sample: Any) -> Any:
        """The pixels behind a normalised NCHW image, of a sample that may hold other things too."""
        from torch2tfl.pytorch import pytrees

        height, width, _ = self.shape
        for leaf in pytrees.flatten(sample)[0]:
            is_image = tuple(getattr(leaf, "shape", ()))[-3:] == (len(self.mean), height, width) != self.shape
            if is_image and (x := torch.as_tensor(leaf).detach().cpu()).is_floating_point():
                x = 255 * (x.float().movedim(-3, -1) * torch.tensor(self.std) + torch.tensor(self.mean))
                x = x.expand(*x.shape[:-1], self.shape[2])
                return x.flip(-1) if self.preprocessing.bgr else x
        return sample


def _arguments(given: Given, recorded: VisionTask | None) -> Any:
    """The model's example arguments. Without any, a file or the model's library may know the image's shape."""
    if given.args or given.kwargs:
        return given.args, dict(given.kwargs)
    if own := getattr(given.model, "example_inputs", None):
        return own
    shape = (len(recorded.mean), *recorded.shape[:2]) if recorded else usual_shape(given.model)
    dtype = next((x.dtype for x in given.model.parameters() if x.is_floating_point()), None)
    return ((torch.zeros(1, *shape, dtype=dtype),) if shape else ()), {}


def _the_image(leaves: list[Any]) -> tuple[int, Tensor]:
    tensors = {at: x for at, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    images = [(at, x) for at, x in tensors.items() if x.is_floating_point() and x.ndim in (3, 4)]
    if not tensors:
        raise ConversionError("no example input. Give the picture's size, as in --input 1,3,224,224.")
    if len(images) != 1 or images[0][1].shape[-3] not in (1, 3):
        shapes = ", ".join(str(list(x.shape)) for x in tensors.values())
        raise ConversionError(
            "this task is for a model that takes one float image of [batch, channels, height, width], with 1 or 3 "
            f"channels. Its example inputs are: {shapes}."
        )
    return images[0]


def _per_channel(name: str, numbers: Any, channels: int) -> tuple[float, ...]:
    if len(numbers) not in (1, channels):
        raise ConversionError(f"the {name} has {len(numbers)} numbers, but the model takes 1 channel: give --{name}")
    return tuple(map(float, numbers)) * (channels // len(numbers))
