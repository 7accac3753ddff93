"""The sentences in which `quantize` and the command say what they did."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

_log = logging.getLogger("torch_blockops.quantization")
_MOST_NAMES = 24


def listed(names: Iterable[str]) -> str:
    """Names that differ only in a number, as those of a layer in each block do, are given once with a `*`."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    return ", ".join(pattern if len(group) > 2 else ", ".join(group) for pattern, group in alike.items())


def _by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    return by_reason


def reason_lines(reasons: dict[str, str]) -> list[str]:
    return [f"Left, since {reason}: {listed(names)}" for reason, names in _by_reason(reasons).items()]


def plain_rounding_warnings(reasons: dict[str, str]) -> list[str]:
    """A `*` here would read as every expert."""
    return [
        f"each of these {len(names)} matrices was rounded without calibration, since {reason}: "
        + ", ".join(names[:_MOST_NAMES])
        + f", and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        for reason, names in _by_reason(reasons).items()
    ]


def share_line(share: float) -> str:
    return f"The quantized layers held {share:.1%} of the weights' bytes."


def log_choice(share: float, reasons: dict[str, str]) -> None:
    for line in (share_line(share), *reason_lines(reasons)):
        _log.info(line)


def unfit_warning(width_multiple: int, names: Collection[str]) -> str | None:
    if not names:
        return None
    return (
        f"these layers stay unquantized, since their in_features is not a multiple of {width_multiple}: "
        f"{', '.join(names)}"
    )


def small_share_warning(share: float) -> str | None:
    if share >= 0.5:
        return None
    return (
        f"only {share:.1%} of the weights' bytes were quantized, which is under half; the rest are in embeddings, "
        "parts outside the decoder, or layers that were skipped or must stay"
    )
