"""The command line. A command imports the trainer and the studies only if it needs them, since they load slowly."""

import sys
from collections.abc import Sequence

from transformers.utils import logging as transformers_logging

from hf_camib.cli import checkpoints, data, training
from hf_camib.cli.allocator import keep_freed_memory
from hf_camib.cli.parser import FlagParser
from hf_camib.runtime.errors import InputError, NonFiniteLossError


def run(command: str, argv: Sequence[str], summary: str) -> None:
    transformers_logging.disable_progress_bar()  # Its bars for reading and writing weights flash by at each epoch.
    keep_freed_memory()
    module = next(module for module in (training, checkpoints, data) if hasattr(module, command))
    try:
        getattr(module, command)(FlagParser(command, argv, summary))
    except BrokenPipeError:
        sys.exit(1)
    except (InputError, NonFiniteLossError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
