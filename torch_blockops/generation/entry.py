"""Subclasses of the models that generate, which send `transformers`' sampling loop to ours.

`generate` still checks the arguments and builds the cache, the processors and the criteria. It then calls the class's
`_sample`, which unlike a `custom_generate` function is given the streamer. Pickled models name `blank`, so it must not
move.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_blockops.generation import refusal, workspace
from torch_blockops.models.survey import can_have_subclass, is_whole_model

_OTHER_METHODS = {"_beam_search": "num_beams is above 1", "_assisted_decoding": "decoding is assisted"}

# Tests set this to run the loop where it gains nothing: on a CPU, without graphs, and in fp32.
EVERYWHERE = False


def set_loop(model: torch.nn.Module, is_ours: bool) -> None:
    """Give a model that generates our loop or the stock one. Any other module is left."""
    cls: Any = type(model)
    if vars(cls).get("_blockops_generates"):
        if not is_ours:
            model.__class__ = cls.__bases__[0]
            workspace.release(model)
    elif is_ours and _is_decoder(model) and can_have_subclass(cls) and not hasattr(cls, "_blockops_generates"):
        model.__class__ = _subclass(cls)


def _is_decoder(model: Any) -> bool:
    return is_whole_model(model) and hasattr(type(model), "_sample") and not model.config.is_encoder_decoder


def blank(stock: type) -> Any:
    return object.__new__(_subclass(stock))


def _could_gain(model: Any) -> bool:
    return not torch.compiler.is_compiling() and (EVERYWHERE or model.device.type == "cuda")


def _reporting(stock: type, method: str, reason: str) -> Callable[..., Any]:
    # `generate` reads the method's signature.
    @functools.wraps(getattr(stock, method))
    def decode(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _could_gain(self):
            refusal.report(reason)
        return getattr(stock, method)(self, *args, **kwargs)

    return decode


@functools.cache
def _subclass(stock: Any) -> type:
    from torch_blockops.generation import loop, plan

    @functools.wraps(stock._sample)
    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _could_gain(self):
            try:
                planned = plan.make(self, args, kwargs, EVERYWHERE)
            except refusal.RefusedError as reason:
                refusal.report(str(reason))
            else:
                if planned is not None:
                    return loop.generate(self, planned)
        return stock._sample(self, *args, **kwargs)

    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A model that leaves the GPU must not leave its cache behind.
        workspace.release(self)
        return stock._apply(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not _subclass(stock):
            return stock.__reduce_ex__(self, protocol)
        return blank, (stock,), self.__getstate__()

    members = {
        # `transformers` takes a class from any other module for custom code, and reads that module's source.
        "__module__": stock.__module__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": reduce,
        "_apply": apply,
        "_sample": sample,
        "_blockops_generates": True,
    }
    others = {name: _reporting(stock, name, why) for name, why in _OTHER_METHODS.items() if hasattr(stock, name)}
    return type(stock)(stock.__name__, (stock,), members | others)
