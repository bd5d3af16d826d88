"""The tasks, a file each. Where two are as likely for an output, the earlier one here is taken."""

from reports.records.measures import TaskKind
from tracer.metrics.tasks.classes import Classes
from tracer.metrics.tasks.detections import Detections
from tracer.metrics.tasks.embedding import Embedding
from tracer.metrics.tasks.keypoints import Keypoints
from tracer.metrics.tasks.multilabel import Multilabel
from tracer.metrics.tasks.ranking import Ranking
from tracer.metrics.tasks.reading import Reading
from tracer.metrics.tasks.regression import Regression
from tracer.metrics.tasks.segmentation import Segmentation
from tracer.metrics.tasks.tensor import Tensor
from tracer.metrics.tasks.tokens import Tokens
from tracer.metrics.tasks.transcript import Transcript

READINGS: dict[TaskKind, type[Reading]] = {
    "detections": Detections,
    "tokens": Tokens,
    "transcript": Transcript,
    "embedding": Embedding,
    "keypoints": Keypoints,
    "segmentation": Segmentation,
    "classes": Classes,
    "ranking": Ranking,
    "multilabel": Multilabel,
    "regression": Regression,
    "tensor": Tensor,
}
