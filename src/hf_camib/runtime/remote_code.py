"""The one Python file in a checkpoint. It lets `trust_remote_code=True` stand in for `import hf_camib`."""

from os import PathLike
from pathlib import Path

INSTALL_COMMAND = "pip install ."
INSTALL_ADVICE = f"Run `{INSTALL_COMMAND}` in a clone of the hf-camib repository; the package is not on PyPI."

SHIM_MODULE = "load_hf_camib"
AUTO_CLASSES = {
    "AutoConfig": "CamibConfig",
    "AutoModel": "CamibModel",
    "AutoModelForSequenceClassification": "CamibForSequenceClassification",
    "AutoProcessor": "CamibProcessor",
}

# The import sits in a `try` so that transformers does not tell users to install a name that is not ours on PyPI.
_SHIM = f'''"""Hands loading over to the installed hf_camib package."""

try:
    from hf_camib import {", ".join(AUTO_CLASSES.values())}
except ModuleNotFoundError as error:
    raise ImportError("This model needs hf_camib. {INSTALL_ADVICE}") from error
'''


def write_shim(folder: str | PathLike[str]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{SHIM_MODULE}.py").write_text(_SHIM, encoding="utf-8")


class LoadedThroughShim:
    """Keeps transformers from copying our sources into a checkpoint that was itself loaded through the shim."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        pass
