"""Tombstones: the hashes by which a store recognises withdrawn ids without retaining them.

The hashes are on disk, so what is hashed here must not follow later changes to the rules that match ids to a sheet.
"""

import hashlib
import re
from collections.abc import Collection, Iterable
from typing import Any, Literal

# 'person' is `family/individual` in a pedigree. 'whole subject' also excludes the subject's future samples.
type IdKind = Literal["sample", "sample key", "subject", "subject key", "whole subject", "person", "table"]

REDACTED_TEXT = "[withdrawn]"
# The maximum number of words in an id that is embedded in longer text.
_MAX_ID_WORDS = 10
# The part of a longer id that identifies the sample: a TCGA sample barcode, a GEO accession or an array position.
_SAMPLE_CORE = re.compile(r"^tcga_\w\w_\w{4}_\d\d|gsm\d+|\d{10,12}_r\d\dc\d\d")
_SUBJECT_CORE = re.compile(r"tcga_\w\w_\w{4}(?=_|$)")
# The fields of manifests and job records that hold no free text.
_VERBATIM_FIELDS = ("started", "sha256", "version", "settings", "holds", "status")
_TABLE_NAME_FIELDS = ("tables", "reads")


def hash_withdrawn_id(name: str, id_kind: IdKind = "sample") -> str:
    return hashlib.sha256(f"withdrawn {id_kind} {name}".encode()).hexdigest()


def make_id_key(name: str) -> str:
    """Return `name` without the differences of case and punctuation that R's make.names and spreadsheets introduce."""
    return re.sub(r"^x(?=\d)", "", re.sub(r"\W", "_", name.lower()))


def list_sample_keys(name: str) -> set[str]:
    """Return the keys that `name` shares with other ids of the same sample."""
    key = make_id_key(name)
    return {key, *_SAMPLE_CORE.findall(key)}


def make_subject_key(name: str) -> str:
    key = make_id_key(name)
    return barcode[0] if (barcode := _SUBJECT_CORE.match(key)) else key


def list_sample_tombstones(name: str) -> set[str]:
    return {hash_withdrawn_id(name), *(hash_withdrawn_id(key, "sample key") for key in list_sample_keys(name))}


def list_subject_tombstones(name: str) -> set[str]:
    return {hash_withdrawn_id(name, "subject"), hash_withdrawn_id(make_subject_key(name), "subject key")}


def hash_whole_subject(name: str, family: str | None = None) -> str:
    return hash_withdrawn_id(f"{family or ''}/{make_subject_key(name)}", "whole subject")


def is_withdrawn_sample(name: str, hashes: set[str]) -> bool:
    if not hashes:
        return False
    # Only a TCGA barcode shows its subject.
    has_withdrawn_subject = bool(_SUBJECT_CORE.match(make_id_key(name))) and hash_whole_subject(name) in hashes
    return has_withdrawn_subject or not hashes.isdisjoint(list_sample_tombstones(name))


def is_withdrawn_subject(name: str, hashes: set[str]) -> bool:
    return not hashes.isdisjoint(list_subject_tombstones(name))


def is_withdrawn_table(name: str, hashes: Collection[str]) -> bool:
    """Return whether the table or view `name` was dropped because it was named for a withdrawn sample."""
    return hash_withdrawn_id(name.lower(), "table") in hashes


def link_tombstones(roots: Iterable[str], hashes: Collection[str]) -> set[str]:
    """Return `hashes`, with the records `root:hash` by which readmitting one of `roots` also lifts them."""
    return {*hashes, *(f"{root}:{linked}" for root in roots for linked in hashes if linked != root)}


def lift_tombstones(matches: set[str], hashes: set[str]) -> set[str]:
    """Return `hashes` without `matches` and without all that was withdrawn together with them."""
    links = [tombstone.split(":") for tombstone in hashes if ":" in tombstone]
    roots = matches | {root for root, linked, *_ in links if linked in matches}
    lifted = roots | {linked for root, linked, *_ in links if root in roots}
    return {tombstone for tombstone in hashes if lifted.isdisjoint(tombstone.split(":"))}


def redact_ids(value: Any, hashes: Collection[str]) -> Any:
    """Return text or JSON with the ids of withdrawn samples and subjects replaced by REDACTED_TEXT."""
    return _redact_value(value, hashes if isinstance(hashes, set) else set(hashes)) if hashes else value


def _redact_value(value: Any, hashes: set[str], field: str = "") -> Any:
    if field in _VERBATIM_FIELDS:
        return value
    if isinstance(value, dict):
        return {key: _redact_value(element, hashes, key) for key, element in value.items()}
    if isinstance(value, list):
        return [_redact_value(element, hashes, field) for element in value]
    if not isinstance(value, str):
        return value
    if field in _TABLE_NAME_FIELDS:
        return REDACTED_TEXT if is_withdrawn_table(value, hashes) else value
    words = list(re.finditer(r"[^\W_]+", value))
    for index, first in enumerate(words):
        for last in reversed(words[index : index + _MAX_ID_WORDS]):
            if _is_withdrawn_text(value[first.start() : last.end()], hashes):
                return value[: first.start()] + REDACTED_TEXT + str(_redact_value(value[last.end() :], hashes))
    return value


def _is_withdrawn_text(text: str, hashes: set[str]) -> bool:
    # A TCGA barcode's vial letter is part of the same word as its sample code.
    key = re.sub(r"^(tcga_\w\w_\w{4}_\d\d)[a-z]$", r"\1", make_id_key(text))
    # A number is too common to match under another spelling.
    return hash_withdrawn_id(text) in hashes or (
        not key.isdigit()
        and (hash_withdrawn_id(key, "sample key") in hashes or hash_withdrawn_id(key, "subject key") in hashes)
    )
