"""A checkpoint's model without weights, which tells what its tensors are."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from torch_blockops.checkpoints._compat import able_to_generate, forget_implementations
from torch_blockops.checkpoints.files import first_line, read_json
from torch_blockops.checkpoints.source import Source


def build_skeleton(
    source: Source, trusts_code: bool = False, config: Any = None, overrides: dict[str, Any] | None = None
) -> Any:
    """Return the unquantized model on the meta device. Unless `trusts_code`, its class is one of `transformers`' own.

    `config` takes the place of the checkpoint's, and `overrides` are settings of that.
    """
    import transformers

    path = source.folder / "config.json"
    settings = read_json(path)
    remote_classes = (settings.get("auto_map") or {}) if trusts_code else {}
    if (family := settings.get("model_type")) not in list(transformers.CONFIG_MAPPING) and not remote_classes:
        advice = "" if trusts_code else "; remote code is not run, unless load is given trust_remote_code=True"
        raise ValueError(f"{path} has model_type {family!r}, which transformers does not know{advice}")
    if config is not None and not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"blockops.load: config is a {type(config).__name__}, but must be a PreTrainedConfig")
    unused = dict(overrides or {})
    with _blaming(path):
        if config is not None:
            config = copy.deepcopy(config)
        else:
            reference = remote_classes.get("AutoConfig")
            kind = _remote_class(source, "AutoConfig", reference) if reference else transformers.CONFIG_MAPPING[family]
            config, unused = kind.from_pretrained(source.folder, return_unused_kwargs=True, **unused)
            forget_implementations(config)
    if unknown := sorted(unused.keys() & (overrides or {}).keys()):
        raise TypeError(
            f"blockops.load: {unknown[0]} is no keyword of load, and no setting that it can change in {path}"
        )
    with _blaming(path):
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        # `Shards` has followed it, and a later save writes the usual names.
        vars(config).pop("transformers_weights", None)
        model_class = _remote_model_class(source, config, remote_classes) or _stock_class(config)
        with torch.device("meta"):
            return model_class(config)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    # A bad setting can raise anything in a model's constructor.
    except Exception as error:
        raise ValueError(f"{path} describes no model that can be built: {first_line(error)}") from error


def _remote_class(source: Source, auto_class: str, reference: str) -> Any:
    found = source.remote_class(reference)
    # So `save_pretrained` copies the code.
    found.register_for_auto_class(auto_class)
    return found


def _remote_model_class(source: Source, config: Any, classes: dict[str, str]) -> Any:
    """The one that the checkpoint was saved from, or else the language model."""

    def preference(auto: str) -> tuple[bool, bool]:
        return classes[auto].rpartition(".")[2] in (config.architectures or ()), auto == "AutoModelForCausalLM"

    best = max((auto for auto in classes if auto.startswith("AutoModel")), key=preference, default=None)
    return best and able_to_generate(_remote_class(source, best, classes[best]))


def _stock_class(config: Any) -> Any:
    import transformers

    named: Any = getattr(transformers, (config.architectures or ["AutoModelForCausalLM"])[0], None)
    if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if type(config) is not getattr(named, "config_class", None):
        return getattr(transformers, _counterpart(named.__name__, config.model_type))
    return named


def _counterpart(architecture: str, family: Any) -> str:
    """The family's class for the same task. Where the two settings disagree, `transformers` goes by the family."""
    from transformers.models.auto import modeling_auto

    tasks = [each for name, each in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")]
    classes = (task.get(family) for task in tasks if architecture in task.values())
    return next((each for each in classes if isinstance(each, str)), architecture)
