"""What the process that `jobs.Job` forks from does once, so that no job has to."""

import gc
from pkgutil import resolve_name

from metaloom.datasets.files.text import decode_text
from metaloom.models.tasks.registry import TASKS

_NAMES = [
    *TASKS.values(),
    *("numpy.ma", "peft", "torch._dynamo", "torch.distributed.fsdp"),
    *(f"transformers:{name}" for name in ("AutoModel", "AutoTokenizer", "BertModel", "CLIPModel")),
    *(f"transformers:{name}" for name in ("SiglipModel", "T5ForConditionalGeneration", "ViTModel")),
    *(f"metaloom.tools.{name}" for name in ("cli", "commands.evaluate", "embeddings.embed")),
    *("metaloom.engine.job", "tests.engine.toy"),
]

gc.disable()
for name in _NAMES:
    resolve_name(name)
decode_text(b"loads the detector", "")
gc.freeze()  # A collection in a job would walk, and so copy, all of this.
gc.enable()
