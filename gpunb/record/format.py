"""The record as text: its version, its content hash, and the checks made on reading one."""

import hashlib
import json
from typing import Any

import fastjsonschema

from gpunb.errors import InputError

FORMAT = "gpunb.record"
VERSION = 1
# Not "+json": JupyterLab would parse the record, and rewrite its numbers when it saves.
MIME_TYPE = "application/vnd.gpunb.record"
SOURCES = ("gpu", "cpu", "simulated", "recorded", "published")

Record = dict[str, Any]


def _object(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(fields), "properties": fields}


_TEXT = {"type": "string"}
_ANY_OBJECT = {"type": "object"}
_validate = fastjsonschema.compile(
    _object(
        run_id=_TEXT,
        experiment=_TEXT,
        protocol={"type": "integer"},
        status={"enum": ["complete", "failed", "interrupted"]},
        started=_TEXT,
        seconds={"type": "number"},
        case={"type": ["string", "null"]},
        repeat={"type": "integer"},
        parameters=_ANY_OBJECT,
        device=_object(kind=_TEXT, name=_TEXT, uuid={"type": ["string", "null"]}),
        results={"type": "array", "items": _object(name=_TEXT, kind=_TEXT, axes=_ANY_OBJECT)},
        checks={
            "type": "array",
            "items": _object(name=_TEXT, ok={"type": "boolean"}, detail=_TEXT),
        },
    )
)


def seal(content: Record) -> Record:
    record = {"format": FORMAT, "version": VERSION, **content}
    return record | {"content_hash": _content_hash(record)}


def to_text(record: Record) -> str:
    return json.dumps(record, separators=(",", ":"), allow_nan=False)


def is_record(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def checked(document: Any, origin: str) -> Record:
    if not is_record(document):
        raise InputError(f"{origin} is not a gpunb record.")
    if document.get("version") != VERSION:
        raise InputError(
            f"{origin} has record format {document.get('version')!r}, and this gpunb reads "
            f"format {VERSION}. Upgrade gpunb."
        )
    if document.get("content_hash") != _content_hash(document):
        raise InputError(f"{origin} does not match its hash: it was edited or damaged.")
    try:
        _validate(document)
    except fastjsonschema.JsonSchemaException as fault:
        raise InputError(f"{origin} is malformed: {str(fault)[:200]}") from None
    return document


def _content_hash(record: Record) -> str:
    content = {key: value for key, value in record.items() if key != "content_hash"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()
