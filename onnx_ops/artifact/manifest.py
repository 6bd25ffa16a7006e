"""The files of an exported model. docs/models.md describes the format."""

import dataclasses
import json
from pathlib import Path

FORMAT_VERSION = 1
MODEL_FILE = "model.onnx"
DATA_FILE = f"{MODEL_FILE}.data"
MANIFEST_FILE = "te_softmax.json"
TOKENIZER_FILE = "tokenizer.json"
GENERATION = "text-generation"
FEATURES = "features"
MASKED_LM = "masked-lm"
SEQUENCE_CLASSIFICATION = "sequence-classification"
TOKEN_CLASSIFICATION = "token-classification"
QUESTION_ANSWERING = "question-answering"
TASKS = (
    GENERATION,
    FEATURES,
    SEQUENCE_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
    QUESTION_ANSWERING,
    MASKED_LM,
)
DTYPES = ("float32", "float16", "bfloat16")
DTYPE_NAMES = {
    **{name: name for name in DTYPES},
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}


@dataclasses.dataclass(frozen=True)
class Manifest:
    model_type: str
    dtype: str
    layers: int
    kv_heads: int
    head_size: int
    max_positions: int
    vocab_size: int
    bos_token_id: int | None
    eos_token_ids: list[int]
    has_tokenizer: bool
    # A manifest may lack the rest.
    task: str = GENERATION
    source: str | None = None
    labels: list[str] = dataclasses.field(default_factory=list)
    special_tokens: dict[str, str] = dataclasses.field(default_factory=dict)
    chat_template: str | None = None
    split_special_tokens: bool = False
    clean_up_tokenization_spaces: bool = False
    padding_side: str = "right"
    truncation_side: str = "right"
    model_max_length: int | None = None

    def cache_names(self, prefix: str) -> list[str]:
        """The cache inputs (prefix "past") or outputs ("present"), in the graph's order."""
        return [f"{prefix}.{i}.{part}" for i in range(self.layers) for part in ("key", "value")]

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps(fields, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        if not folder.exists():
            raise FileNotFoundError(f"{folder} does not exist; expected an exported folder")
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} is not an exported folder, since it has no {MANIFEST_FILE}; make one "
                "with `te-softmax export MODEL FOLDER`"
            )
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format_version"]
            if type(version) is not int:
                raise ValueError(f"format_version is {version!r}, not an integer")
            if version == FORMAT_VERSION:
                manifest = cls(
                    **{
                        field.name: fields[field.name]
                        for field in dataclasses.fields(cls)
                        if field.name in fields or field.default is field.default_factory
                    }
                )
                manifest._check()
        except (ValueError, KeyError, TypeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is damaged ({reason}); export the model again") from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version!r} and this te-softmax reads "
                f"{FORMAT_VERSION}; upgrade it"
            )
        return manifest

    def _check(self) -> None:
        for name in ("layers", "kv_heads", "head_size", "max_positions", "vocab_size"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"{name} is {value!r}, not a positive integer")
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype is {self.dtype!r}, not one of {', '.join(DTYPES)}")
        if type(self.eos_token_ids) is not list or any(
            type(i) is not int for i in self.eos_token_ids
        ):
            raise ValueError(f"eos_token_ids is {self.eos_token_ids!r}, not a list of integers")
        if self.bos_token_id is not None and type(self.bos_token_id) is not int:
            raise ValueError(f"bos_token_id is {self.bos_token_id!r}, not an integer or null")
        if type(self.has_tokenizer) is not bool:
            raise ValueError(f"has_tokenizer is {self.has_tokenizer!r}, not true or false")
        if self.task not in TASKS:
            raise ValueError(f"task is {self.task!r}, not one of {', '.join(TASKS)}")
        for name in ("padding_side", "truncation_side"):
            if (side := getattr(self, name)) not in ("left", "right"):
                raise ValueError(f"{name} is {side!r}, not left or right")
        if (limit := self.model_max_length) is not None and (type(limit) is not int or limit < 1):
            raise ValueError(f"model_max_length is {limit!r}, not a positive integer or null")
        kinds = {
            "source": str | None,
            "labels": list,
            "special_tokens": dict,
            "chat_template": str | None,
            "split_special_tokens": bool,
            "clean_up_tokenization_spaces": bool,
        }
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):  # type: ignore[arg-type]
                raise ValueError(f"{name} is {getattr(self, name)!r}")
