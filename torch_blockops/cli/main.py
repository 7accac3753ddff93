import importlib.util
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from torch_blockops.cli import generate
from torch_blockops.cli.arguments import parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    if importlib.util.find_spec("transformers") is None:
        return _fail('this command needs transformers: pip install "transformers>=5.17"')
    try:
        from torch_blockops.cli.commands import run_compare, run_quantize

        device = options.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with _quiet_libraries(), _termination_as_interrupt():
            if options.command == "generate":
                generate.run(options)
            else:
                (run_quantize if options.command == "quantize" else run_compare)(options, device)
    except KeyboardInterrupt:
        return _fail("interrupted", status=128 + signal.SIGINT)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, TypeError, torch.OutOfMemoryError) as error:
        return _fail(str(error).removeprefix("blockops.quantize: "))
    return 0


def _fail(message: str, status: int = 1) -> int:
    print("blockops:", " ".join(message.splitlines()), file=sys.stderr)
    return status


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Their reports would bury our one line. A terminal still shows their downloads."""
    from transformers.utils import logging as hub

    hides_bars = hub.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.disable(logging.WARNING)
    if hides_bars:
        hub.disable_progress_bar()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        if hides_bars:
            hub.enable_progress_bar()


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """By default these signals unwind nothing, which would leave the scratch folder behind."""
    names = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"  # Schedulers send the last three.
    handlers = {number: signal.getsignal(number) for number in signal.Signals if number.name in names}
    # One that is ignored, as under nohup, stays so.
    handlers = {number: handler for number, handler in handlers.items() if handler is not signal.SIG_IGN}

    def interrupt(*_: object) -> None:
        # A closing terminal sends a second hang-up, which must not cut the removal short.
        for number in handlers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in handlers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
