"""What the embedders of every medium share: the one output `embedding`, compared by its cosine."""

from torch2tfl.tasks.answers import Answer, cosine
from torch2tfl.tasks.base import Arrays, BaseTask, Measure


class Embedder(BaseTask):
    measure = Measure("cosine", 0.9)

    def interpret(self, outputs: Arrays, decoded: object) -> Answer:
        return {"embedding": outputs["embedding"].ravel().tolist()}

    def compare(self, want: Answer, got: Answer) -> float:
        return cosine(want, got)
