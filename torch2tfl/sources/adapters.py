"""A PEFT adapter: which base model it wants, and the two merged."""

import re
import warnings
from pathlib import Path
from typing import Any

from torch2tfl.errors import ConversionError, require, some

_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
_HEAD = re.compile(r"base_model\.model\.(classifier|score|classifier\.out_proj|classification_head\.out_proj)\.weight")


class Adapter:
    def __init__(self, name: str) -> None:
        self._name, self._peft = name, require("peft", f"hf:{name} is an adapter, which needs peft")
        self._config = self._peft.PeftConfig.from_pretrained(name)
        if self._config.is_prompt_learning:
            raise ConversionError(
                f"hf:{name} is a learnt prompt, which cannot be merged into weights. "
                "Load it with PEFT in a model file, and give that file as MODEL."
            )
        weights = self._peft.load_peft_weights(name, device="cpu")
        self._shapes = {key: tensor.shape for key, tensor in weights.items()}

    @property
    def model_class(self) -> str:
        """Its name in transformers, if the adapter tells."""
        saved = (self._config.auto_mapping or {}).get("base_model_class", "")
        return saved if hasattr(require("transformers"), saved) else _CLASSES.get(self._config.task_type, "")

    def base(self, given: object) -> str:
        """A relative folder may have been meant from where the adapter is."""
        if given:
            return str(given)
        if not (name := self._config.base_model_name_or_path):
            raise ConversionError(f"hf:{self._name} does not name its base model. Give --model-arg base=NAME.")
        folders = (Path(name), Path(self._name, name), Path(self._name).parent / name)
        return next((str(folder) for folder in folders if (folder / "config.json").is_file()), name)

    def head_options(self) -> dict[str, Any]:
        """The number of labels is recorded nowhere but in the shape of the head that was trained."""
        rows = [shape[0] for key, shape in self._shapes.items() if _HEAD.fullmatch(key)]
        return {"num_labels": rows[0], "ignore_mismatched_sizes": True} if rows else {}

    def holds(self, key: str) -> bool:
        return f"base_model.model.{key}" in self._shapes

    def merged_into(self, model: Any) -> Any:
        self._resize_vocabulary(model)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tuned = self._peft.PeftModel.from_pretrained(model, self._name, torch_device="cpu")
            placed = self._peft.get_peft_model_state_dict(tuned, save_embedding_layers=False).keys()
        # PEFT only warns of these, and the model would be the untuned one.
        stray = [key for key in self._shapes if key not in placed and "lora_" in key]
        if unfit := sorted({*stray, *(placed - self._shapes.keys())}):
            raise ConversionError(f"the weights of hf:{self._name} do not fit {type(model).__name__}: {some(unfit, 3)}")
        return tuned.merge_and_unload()

    def _resize_vocabulary(self, model: Any) -> None:
        """An adapter that was trained with added tokens holds the whole table."""
        if model.main_input_name != "input_ids":
            return
        table = model.get_input_embeddings()
        path = next(path for path, module in model.named_modules() if module is table)
        for key in (f"base_model.model.{path}.weight", f"base_model.model.{path}.base_layer.weight"):
            if key in self._shapes and self._shapes[key] != table.weight.shape:
                model.resize_token_embeddings(self._shapes[key][0], mean_resizing=False)
