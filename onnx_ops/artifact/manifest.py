"""The files of an exported model. docs/models.md describes the format."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_LATEST_VERSION = 2  # only where a reader of 1 would overlook a field, so that it takes all others
MODEL_FILE = "model.onnx"
DATA_FILE = f"{MODEL_FILE}.data"
MANIFEST_FILE = "te_softmax.json"
TOKENIZER_FILE = "tokenizer.json"
POOLING_FILE = "pooling.onnx"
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
PADDINGS = ("anywhere", "ends", "left", "right")
WEIGHTS, CACHE_DTYPES = ("int8", "int4"), ("int8",)
DTYPES = ("float32", "float16", "bfloat16")
_SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
DTYPE_NAMES = {name: name for name in DTYPES} | _SHORT_NAMES


@dataclasses.dataclass(frozen=True)
class Cache:
    """The keys and values of one attention layer."""

    kv_heads: int
    key_size: int
    value_size: int
    window: int | None  # how many earlier tokens a token sees, or None for all
    graph: str = "model"


@dataclasses.dataclass(frozen=True)
class Quality:
    """How near a quantised export is to its source. Each figure is a mean."""

    text: str  # what it was measured on
    divergence: float | None = None  # Kullback-Leibler's, of the distributions that logits give
    equal_top: float | None = None  # the share of those whose likeliest entry is the same
    cosine: float | None = None  # of each token's vector, for a model with no logits
    error: float | None = None  # of a single score, as a share of its spread over the texts

    @property
    def distance(self) -> float:
        return (self.divergence or self.error or 0.0) if self.cosine is None else 1 - self.cosine

    @property
    def useless_distance(self) -> float:
        """Past this, it is another model."""
        return 1.0 if self.cosine is None else 0.2

    def __str__(self) -> str:
        start = f"Against its source, on {self.text}:"
        if self.cosine is not None:
            return f"{start} the tokens' vectors have a cosine of {self.cosine:.5f}."
        if self.error is not None:
            return f"{start} the score's error is {self.error:.2g} of its spread."
        return (
            f"{start} the KL divergence is {self.divergence:.2g}, and {self.equal_top:.1%} of the "
            "top choices are equal."
        )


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
    named_chat_templates: dict[str, str] = dataclasses.field(default_factory=dict)
    generation_config: dict[str, Any] | None = None
    graphs: dict[str, str] = dataclasses.field(default_factory=lambda: {"model": MODEL_FILE})
    caches: list[Cache] = dataclasses.field(default_factory=list)
    padding: str = "anywhere"
    short_context: int | None = None
    pad_token_id: int | None = None
    sentences: dict[str, Any] | None = None
    weights: str | None = None
    cache_dtype: str | None = None
    quality: Quality | None = None
    control_tokens: list[str] = dataclasses.field(default_factory=list)  # not allowed in a message

    def cache_names(self, prefix: str) -> list[str]:
        """The cache inputs (prefix "past") or outputs ("present"), in the graph's order."""
        return [f"{prefix}.{i}.{part}" for i in range(self.layers) for part in ("key", "value")]

    def cache_shapes(self, prefix: str) -> dict[str, tuple[int, int]]:
        """The heads and the head size of each of those tensors."""
        size = self.head_size
        caches = self.caches or [Cache(self.kv_heads, size, size, None)] * self.layers
        shapes = [(c.kv_heads, size) for c in caches for size in (c.key_size, c.value_size)]
        return dict(zip(self.cache_names(prefix), shapes, strict=True))

    def position_shift(self, length: Any) -> Any:
        """What to add to every position of a sequence of this length, or of an array of such.

        Past its `short_context`, a model rotates all the keys of a sequence otherwise. The graph
        tells such a sequence's first tokens by their shifted positions.
        """
        return (length > self.longest_unshifted) * self._shift

    @property
    def longest_unshifted(self) -> int:
        return self.short_context or self.max_positions

    @property
    def is_quantised(self) -> bool:
        return bool(self.weights or self.cache_dtype)

    @property
    def _shift(self) -> int:
        return self.max_positions if self.short_context else 0

    @property
    def position_count(self) -> int:
        """How many values `position_ids` can take."""
        return self.max_positions + self._shift

    def write(self, folder: Path) -> None:
        version = _LATEST_VERSION if self.short_context or self.cache_dtype else FORMAT_VERSION
        fields = {"format_version": version, **dataclasses.asdict(self)}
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
            if is_known := FORMAT_VERSION <= version <= _LATEST_VERSION:
                fields["caches"] = [Cache(**cache) for cache in fields.get("caches", [])]
                if (quality := fields.get("quality")) is not None:
                    fields["quality"] = Quality(**quality)
                manifest = cls(
                    **{
                        field.name: fields[field.name]
                        for field in dataclasses.fields(cls)
                        if field.name in fields or _is_required(field)
                    }
                )
                manifest._check()
        except (ValueError, KeyError, TypeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is damaged ({reason}); export the model again") from None
        if not is_known:
            raise ValueError(
                f"{path} has format version {version!r} and this te-softmax reads "
                f"{FORMAT_VERSION} and {_LATEST_VERSION}; upgrade it"
            )
        return manifest

    def _check(self) -> None:
        def require(name: str, is_valid: bool, expected: str) -> None:
            if not is_valid:
                raise ValueError(f"{name} is {getattr(self, name)!r}, not {expected}")

        for name in ("layers", "kv_heads", "head_size", "max_positions", "vocab_size"):
            require(name, _is_count(getattr(self, name)), "a positive integer")
        for name in ("has_tokenizer", "split_special_tokens", "clean_up_tokenization_spaces"):
            require(name, type(getattr(self, name)) is bool, "true or false")
        for name in ("padding_side", "truncation_side"):
            require(name, getattr(self, name) in ("left", "right"), "left or right")
        for name in ("source", "chat_template"):
            require(name, isinstance(getattr(self, name), str | None), "a text or null")
        require("dtype", self.dtype in DTYPES, f"one of {', '.join(DTYPES)}")
        require("task", self.task in TASKS, f"one of {', '.join(TASKS)}")
        require("labels", type(self.labels) is list, "a list")
        controls = self.control_tokens
        are_tokens = type(controls) is list and all(type(t) is str and t for t in controls)
        require("control_tokens", are_tokens, "a list of texts")
        require("special_tokens", type(self.special_tokens) is dict, "an object")
        named = self.named_chat_templates
        are_texts = type(named) is dict and all(type(text) is str for text in named.values())
        require("named_chat_templates", are_texts, "an object of texts")
        is_object = isinstance(self.generation_config, dict | None)
        require("generation_config", is_object, "an object or null")
        require("bos_token_id", type(self.bos_token_id) in (int, type(None)), "an integer or null")
        pad = self.pad_token_id
        require(
            "pad_token_id", pad is None or _is_count(pad, 0, self.vocab_size), "a token or null"
        )
        are_ids = type(ids := self.eos_token_ids) is list and all(type(i) is int for i in ids)
        require("eos_token_ids", are_ids, "a list of integers")
        for name in ("model_max_length", "short_context"):
            limit = getattr(self, name)
            require(name, limit is None or _is_count(limit), "a positive integer or null")
        sizes = (n for c in self.caches for n in (c.kv_heads, c.key_size, c.value_size))
        are_layers = len(self.caches) in (0, self.layers) and all(map(_is_count, sizes))
        require("caches", are_layers, "the sizes of each layer")
        require("padding", self.padding in PADDINGS, f"one of {', '.join(PADDINGS)}")
        require("graphs", type(self.graphs) is dict, "an object")
        require("sentences", isinstance(self.sentences, dict | None), "an object or null")
        check_sentences(self.sentences or {})
        figures = dataclasses.astuple(self.quality)[1:] if self.quality else ()
        require("quality", all(isinstance(n, int | float | None) for n in figures), "numbers")
        for name, known in (("weights", WEIGHTS), ("cache_dtype", CACHE_DTYPES)):
            require(name, getattr(self, name) in (*known, None), f"{', '.join(known)} or null")


def _is_required(field: "dataclasses.Field[Any]") -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _is_count(value: object, least: int = 1, end: float = 2**62) -> bool:
    return type(value) is int and least <= value < end


def check_sentences(settings: dict[str, Any]) -> None:
    def require(name: str, is_valid: bool, expected: str) -> None:
        if name in settings and not is_valid:
            raise ValueError(f"its setting {name} is {settings[name]!r:.80}, not {expected}")

    for name in ("max_length", "size"):  # a tokenizer with no limit has one of 10**30
        limit = settings.get(name)
        require(name, limit is None or _is_count(limit, 1, math.inf), "a positive integer or null")
    for name in ("lower_case", "pools_prompt", "token_types"):
        require(name, type(settings.get(name)) is bool, "true or false")
    require("default_prompt", isinstance(settings.get("default_prompt"), str | None), "a name")
    prompts = settings.get("prompts")
    are_texts = type(prompts) is dict and all(isinstance(p, str | None) for p in prompts.values())
    require("prompts", are_texts, "an object of texts")
