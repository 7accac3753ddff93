"""Why a call does not get the fast loop, said once."""

import logging

_LOGGER = logging.getLogger("torch_blockops.generation")
_REPORTED: set[str] = set()


class RefusedError(Exception):
    """The call needs the stock loop. The message follows "since", and nothing has been changed yet."""


def report(reason: str, consequence: str = "runs the slower stock loop") -> None:
    message = f"generate {consequence}, since {reason}."
    if message not in _REPORTED:
        _REPORTED.add(message)
        _LOGGER.warning("blockops: %s", message)


def reported() -> list[str]:
    return sorted(_REPORTED)
