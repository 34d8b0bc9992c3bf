"""What a model is for: the real data that goes in, and what the result means. It loads without torch.

A task is a module here with a subclass of `BaseTask` under the name `TASK`. To register it, add its name to `TASKS` in
`options.py`: `image-classification` is `image_classification.py`, which is the one to read first. The class has two
halves, and `base.py` describes each method.

- Converting, as class methods: `recognises` serves `--task auto`, and `wrap` puts the tensor code round the module.
  They use `torch` from `ir/lazy.py`, and import `wrapping.py` and the model's library inside the function.
- Using, on an instance: `decode`, `prepare` and `interpret` lead from a sample to an `Answer`, `compare` scores one
  answer against another, and `metadata` describes the file to clients. The instance's fields are stored in the file as
  JSON and its `files` in the zip, so this half works from the file alone. A task that calls the file several times, or
  has several signatures, overrides `run` and `calibration_inputs`.
"""

from typing import TYPE_CHECKING

from torch2tfl.overheads import on_first_use

if TYPE_CHECKING:
    from torch2tfl.tasks.answers import Answer, Box, Class
    from torch2tfl.tasks.base import BaseTask, Call, Conversation, Given, Measure, Wrapped
    from torch2tfl.tasks.bundles import in_bundle, is_bundle
    from torch2tfl.tasks.record import caller, records_of, task_in
    from torch2tfl.tasks.registry import recognised, task_for
    from torch2tfl.tasks.samples import MEDIA, PICTURES, Sample, TaskSamples, files_in, sample_of, samples_in
else:
    __getattr__ = on_first_use(
        __name__,
        answers=["Answer", "Box", "Class"],
        base=["BaseTask", "Call", "Conversation", "Given", "Measure", "Wrapped"],
        bundles=["in_bundle", "is_bundle"],
        record=["caller", "records_of", "task_in"],
        registry=["recognised", "task_for"],
        samples=["MEDIA", "PICTURES", "Sample", "TaskSamples", "files_in", "sample_of", "samples_in"],
    )
