"""Run te-softmax's exported models in ONNX Runtime. This package never imports torch."""

from typing import TYPE_CHECKING

from onnx_ops import _import_paths

if TYPE_CHECKING:
    from onnx_ops._api import *  # noqa: F403

__version__ = "0.1.0"
_import_paths.serve(__name__, "onnx_ops._api")
