"""Defines typed results, and the counts that show that every item was either kept or left out for a
reason."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)


class Result(BaseModel):
    """Holds data that is written to a file or printed by `--json`. A field's alias is its key
    there."""

    model_config = ConfigDict(populate_by_name=True)

    def document(self) -> dict[str, Any]:
        """Returns the result as a dictionary of JSON values."""
        return self.model_dump(mode="json", by_alias=True)

    def json_text(self) -> str:
        return json.dumps(self.document(), indent=2, allow_nan=False) + "\n"


class SparseResult(Result):
    """Holds a result that is written with only the fields that were set, so a key that does not
    apply stays absent."""

    @model_serializer(mode="wrap")
    def _as_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        absent = type(self).model_fields.keys() - self.model_fields_set
        return {key: value for key, value in dump(self).items() if key not in absent}


class Account(Result):
    """Counts how many items, such as a topic's messages, were kept, and how many were left out for
    each reason. The counts must add up to the total."""

    total: int = Field(validation_alias="messages", serialization_alias="messages")
    kept: int = Field(validation_alias="exported", serialization_alias="exported")
    left_out: dict[str, int] = {}

    @model_validator(mode="after")
    def _adds_up(self) -> "Account":
        if self.total != self.kept + sum(self.left_out.values()):
            raise ValueError(f"{self.kept} kept and {self.left_out} do not make {self.total}")
        return self

    @staticmethod
    def of(kept: int, left_out: Mapping[str, int]) -> "Account":
        reasons = {reason: count for reason, count in left_out.items() if count}
        return Account(total=kept + sum(reasons.values()), kept=kept, left_out=reasons)


class Ledger:
    """Tracks whether each of `count` numbered items was kept, or why it was left out. Every item
    starts as left out for the first of `reasons`. An item that is left out twice takes the reason
    that is later in that list, and new reasons are appended to it. An item that was kept once stays
    kept."""

    _KEPT = np.iinfo(np.uint16).max

    def __init__(self, count: int, reasons: Iterable[str]) -> None:
        self._reasons = list(reasons)
        self._ranks = np.zeros(count, np.uint16)

    def __len__(self) -> int:
        return len(self._ranks)

    def keep(self, numbers: ArrayLike) -> None:
        self._ranks[np.asarray(numbers, int)] = self._KEPT

    def leave_out(self, numbers: ArrayLike, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.append(reason)
        at = np.asarray(numbers, int)
        self._ranks[at] = np.maximum(self._ranks[at], self._reasons.index(reason))

    def left_out(self) -> dict[str, list[int]]:
        """Returns the numbers of the items that were left out, for each reason."""
        found = (np.flatnonzero(self._ranks == rank) for rank in range(len(self._reasons)))
        return {why: at.tolist() for why, at in zip(self._reasons, found, strict=True) if len(at)}

    def account(self) -> Account:
        counts = {reason: len(numbers) for reason, numbers in self.left_out().items()}
        return Account.of(len(self) - sum(counts.values()), counts)
