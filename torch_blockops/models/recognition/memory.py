"""Keeps what was recognized, with the facts that it rests on. So a class is traced once, and not for each layer."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from torch_blockops.tracing.graph import Untraceable
from torch_blockops.tracing.tracer import Facts, stock_class

Result = TypeVar("Result")


class Finding(NamedTuple):
    cls: type
    key: Hashable
    holds: Callable[[Any], bool]
    result: Any
    # Why there is no result.
    reason: str


class Memory(Generic[Result]):
    def __init__(self, recognize: Callable[[Any, Facts, Any], Result]) -> None:
        """`recognize(module, facts, key)` raises `Untraceable` if the module is not what it looks for."""
        self._recognize = recognize
        self._findings: dict[str, list[Finding]] = {}

    def recall(self, module: Any, cls: type, key: Hashable = None) -> Result | None:
        """For a `forward`: it never traces, and Dynamo can follow it."""
        for known_cls, known_key, holds, result, _ in self._findings.get(cls.__name__, ()):
            if known_cls is cls and result is not None and known_key == key and holds(module):
                return result
        return None

    def learn(self, module: Any, key: Hashable = None) -> Finding:
        cls = stock_class(module)
        known = self._findings.setdefault(cls.__name__, [])
        for finding in known:
            if finding.cls is cls and finding.key == key and finding.holds(module):
                return finding
        facts, result, reason = Facts(), None, ""
        try:
            result = self._recognize(module, facts, key)
        except Untraceable as refusal:
            reason = str(refusal)
        finding = Finding(cls, key, facts.test(), result, reason)
        if not finding.holds(module):
            return finding._replace(result=None, reason=reason or "its attributes change as they are read")
        known.append(finding)
        return finding

    def of(self, module: Any, key: Hashable = None) -> Result | None:
        return self.learn(module, key).result
