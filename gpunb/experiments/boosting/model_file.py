"""A fitted model as one .npz file: a JSON header and plain arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpunb.errors import InputError
from gpunb.experiments.boosting.forest import Forest
from gpunb.experiments.boosting.settings import BINARY, SOFTMAX, SQUARED
from gpunb.experiments.boosting.training import Trained
from gpunb.inputs.archives import ArchiveFormat, require
from gpunb.inputs.text import PathLike

FORMAT = ArchiveFormat("gpunb.boosting", 2, "model", "SketchBoost model")

# The parameters that format 1 lacks, with the values at which it can do without them.
_LATER_PARAMETERS = {"loss": "auto", "validation_fraction": None, "class_weight": None}
_LINKS = {SQUARED: "identity", BINARY: "sigmoid", SOFTMAX: "softmax"}

_ARRAYS = {
    "node_counts": "<i8",
    "feature": "<i4",
    "threshold": "<f4",
    "missing_left": "?",
    "gain": "<f8",
    "values": "<f4",
    "base": "<f8",
    "losses": "<f8",
}
Names = Sequence[str] | None


def save(model: Any, path: PathLike, feature_names: Names, label_names: Names) -> Path:
    trained = model.trained_
    fitted_names = getattr(model, "feature_names_in_", None)
    if feature_names is None:
        feature_names = getattr(model, "feature_names_", fitted_names)
    labels = len(getattr(model, "classes_", trained.base))
    parameters = model.get_params()
    later = {name: parameters.pop(name, usual) for name, usual in _LATER_PARAMETERS.items()}
    is_format_1 = later == _LATER_PARAMETERS and trained.loss in _LINKS
    parameters = parameters if is_format_1 else model.get_params()
    header = {
        "parameters": {name: _plain(parameters[name]) for name in parameters.keys() - {"device"}},
        "loss": trained.loss,
        "executed": trained.executed,
        "ended_by": trained.ended_by,
        "features": model.n_features_in_,
        "feature_names": _names("feature_names", feature_names, model.n_features_in_),
        "fitted_with_names": fitted_names is not None,
        "label_names": _names(
            "label_names", model.label_names_ if label_names is None else label_names, labels
        ),
    }
    if fitted_names is not None and header["feature_names"] != list(fitted_names):
        raise InputError("feature_names differ from the columns that the model was fitted on.")
    if hasattr(model, "column_labels_"):
        header["column_labels"] = model.column_labels_
    if not hasattr(model, "classes_"):
        header |= {"target_shape": model.target_shape_, "target_type": model.target_type_}
    else:
        classes = model.classes_
        header |= {"classes": list(map(_plain, classes)), "class_type": classes.dtype.str}
        header["multilabel"] = model.is_multilabel_
        if None in header["classes"]:
            raise InputError("Only classes that are text or numbers can be saved. Convert y.")
    arrays = vars(trained.forest) | {"base": trained.base, "losses": trained.losses}
    arrays = {name: np.asarray(arrays[name], kind) for name, kind in _ARRAYS.items()}
    if is_format_1:
        return FORMAT.write(path, header | {"version": 1}, arrays)  # Earlier releases can open it.
    header["link"] = _link_of(model)
    if isinstance(weights := parameters.get("class_weight"), Mapping):
        # As pairs, since a key in JSON can only be text.
        header["parameters"]["class_weight"] = [list(map(_plain, pair)) for pair in weights.items()]
    return FORMAT.write(path, header, arrays)


def load(path: PathLike) -> tuple[bool, dict[str, Any], dict[str, Any]]:
    """Whether it is a regressor, its parameters, and its fitted attributes."""
    header, arrays = FORMAT.read(path)
    if header.get("link", "identity") not in _LINKS.values():
        raise InputError(f"The model in {path} has the link {header['link']!r}. Upgrade gpunb.")
    try:
        # Format 2 predicts by its link alone, so it can hold a loss that is unknown here.
        link = _LINKS[header["loss"]] if header["version"] == 1 else header["link"]
        parameters = dict(header["parameters"])
        if isinstance(parameters.get("class_weight"), list):
            parameters["class_weight"] = dict(parameters["class_weight"])
        return link == "identity", parameters, _fitted(header, arrays, link)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise FORMAT.damaged(path, error) from None


def _link_of(model: Any) -> str:
    if not hasattr(model, "classes_"):
        return "identity"
    return "sigmoid" if model.is_multilabel_ or len(model.classes_) == 2 else "softmax"


def _fitted(header: dict[str, Any], arrays: dict[str, np.ndarray], link: str) -> dict[str, Any]:
    for name, kind in _ARRAYS.items():
        require(arrays[name].dtype == kind and arrays[name].ndim == 1 + (name == "values"), name)
    parts = {f.name: np.ascontiguousarray(arrays[f.name]) for f in dataclasses.fields(Forest)}
    forest, base, loss = Forest(**parts), arrays["base"], str(header["loss"])
    features = int(header["features"])
    require(np.isfinite(forest.values).all() and np.isfinite(base).all(), "values")
    _check_trees(forest, features, len(base))
    executed, ended_by = int(header["executed"]), str(header["ended_by"])
    fitted = {
        "trained_": Trained(loss, base, forest, executed, arrays["losses"], ended_by),
        "n_features_in_": features,
        "feature_names_": _names("feature_names", header["feature_names"], features),
        "label_names_": header["label_names"],
    }
    if header["fitted_with_names"]:
        fitted["feature_names_in_"] = np.array(header["feature_names"], object)
    if "column_labels" in header:
        fitted["column_labels_"] = _names("column_labels", header["column_labels"], features)
    if link == "identity":
        shape, kind = tuple(header["target_shape"]), header["target_type"]
        require(np.prod(shape) == len(base) and kind in ("float32", "float64"), "targets")
        return fitted | {"target_shape_": shape, "target_type_": kind}
    kind = np.dtype(header["class_type"])
    classes = np.array(header["classes"], str if kind.kind == "U" else kind)
    multilabel = bool(header["multilabel"])
    require(len(classes) == len(base) + (link == "sigmoid" and not multilabel), "classes")
    require((link == "sigmoid") == (multilabel or len(classes) == 2), "link")
    return fitted | {"classes_": classes, "is_multilabel_": multilabel}


def _check_trees(forest: Forest, features: int, outputs: int) -> None:
    """Kernels follow these numbers without looking, so every path must end in its own tree."""
    counts, nodes, is_split = forest.node_counts, len(forest.feature), forest.feature >= 0
    require(len(counts) and counts.min() > 0 and counts.max() <= nodes == counts.sum(), "trees")
    require({len(forest.threshold), len(forest.missing_left), len(forest.gain)} == {nodes}, "nodes")
    require((2 * np.add.reduceat(is_split * 1, forest.roots) + 1 == counts).all(), "splits")
    require((forest.links() > np.arange(nodes))[is_split].all(), "children")
    require(forest.feature.max() < features, "features")
    require(outputs and forest.values.shape == (nodes - is_split.sum(), outputs), "leaves")


def _names(option: str, names: Names, count: int) -> list[str] | None:
    if names is not None and (isinstance(names, str) or len(names) != count):
        raise InputError(f"{option} must be a list of {count:,} names.")
    return None if names is None else list(map(str, names))


def _plain(value: Any) -> Any:
    """None for what JSON cannot hold, such as a RandomState."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else None
