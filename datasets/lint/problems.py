"""What lint finds."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Problem:
    severity: Severity
    message: str
    """Names the file, the place and the fix."""

    def __str__(self) -> str:
        return self.message
