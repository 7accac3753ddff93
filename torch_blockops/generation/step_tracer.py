"""Traces a model's whole `forward` for one new token, with fake tensors as examples.

The cache, the masks and the attention functions are stand-ins, which together become one node for each attention.
"""

import collections
import functools
import inspect
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.modeling_utils import AttentionInterface

from torch_blockops import _compat
from torch_blockops.generation import (
    attention_calls,
    gated_delta,
    launches,
    longrope,
    mixtures,
    model_checks,
    recurrent,
)
from torch_blockops.generation.attention_calls import Mask
from torch_blockops.generation.examples import Examples, state_unchanged
from torch_blockops.generation.stand_ins import Appended, CacheStandIn, OtherUse, Unknown
from torch_blockops.models import originals
from torch_blockops.models.recognition.attentions import table_source
from torch_blockops.models.recognition.gates import ACTIVATIONS, OPS
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.models.recognition.norms import NORMS
from torch_blockops.models.recognition.rewiring import REWIRINGS
from torch_blockops.models.recognition.rotations import Call, call_of, rotation_of
from torch_blockops.models.recognition.routers import ROUTERS
from torch_blockops.models.recognition.tables import TABLES, Tables
from torch_blockops.nn import FP8Linear, MXFP4Linear, NVFP4Linear
from torch_blockops.nn.channel_fp8_linear import ChannelFP8Linear
from torch_blockops.tracing import code
from torch_blockops.tracing.graph import Node, Untraceable, leaves, mapped
from torch_blockops.tracing.symbols import Held, Outputs, Symbol
from torch_blockops.tracing.tracer import Facts, Tracer, is_plain, stock_class, unheld

_LINEARS = torch.nn.Linear, ChannelFP8Linear, FP8Linear, MXFP4Linear, NVFP4Linear
_MAY_CHANGE_NOTHING = "getitem", "view", "reshape"
# Fusing changes the answers.
_OF_LAYOUT = "stride", "is_contiguous", "storage_offset", "data_ptr", "as_strided"


class StepFacts(Facts):
    """The fingerprint covers the attributes of modules, and is much quicker than a condition for each."""

    is_muted = False

    def add(self, condition: str) -> None:
        if not self.is_muted:
            super().add(condition)


class StepTracer(Tracer):
    bears = "none", "keywords", "handler", "identity"
    # Its decorator fires the hooks of offloaded children, and those are refused.
    decorators = ("transformers.integrations.accelerate",)
    facts: StepFacts

    def __init__(self, examples: Examples, cache: Any) -> None:
        super().__init__(StepFacts())
        self.examples, self._cache = examples, cache
        self.state = self.input("state").node_
        # The modules whose own code was traced, and those that are called whole.
        self.entered: set[Module] = set()
        self.called: set[Module] = set()
        self.read_names: set[str] = set()
        self.appended: dict[int, tuple[Appended, Appended]] = {}
        self.windows: dict[int, int | None] = {}
        # By the cache's layer, whether its step is one op of ours.
        self.recurrent: dict[int, bool] = {}
        self.tables: dict[Node, tuple[Tables, Call]] = {}
        # The nodes that write to one of their inputs.
        self.writers: set[Node] = set()
        # The results of mixtures of experts, and their routers.
        self.mixed: list[Node] = []
        self._routers: set[Module] = set()
        self._once: dict[Any, Any] = {}

    def is_symbolic(self, source: str, value: Any) -> bool:
        return False

    def audit(self, function: Any) -> None:
        super().audit(function)
        if "handler" in code.blind_spots(function.__code__) and not originals.is_library_code(function):
            raise Untraceable(code.blind_spots(function.__code__)["handler"])

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inner = code.undecorated(function, self.decorators)
        if inner is not function and "return_dict" not in inner.__code__.co_varnames and kwargs.get("return_dict"):
            # A decorator would have taken it.
            kwargs = {name: each for name, each in kwargs.items() if name != "return_dict"}
        return super().run(function, args, kwargs)

    def settle(self, node: Any) -> Any:
        raise Untraceable("it needs a tensor's values in Python")

    def choose(self, frame: Any) -> bool:
        raise Untraceable("it branches on a tensor's values")

    def ask(self, question: Any, subject: Any, *args: Any) -> Any:
        if type(subject) is not Symbol or question is getattr:
            return super().ask(question, subject, *args) if type(subject) is not Symbol else getattr(subject, *args)
        return question(subject.node_.example, *mapped(args, unheld))

    def lower_one(self, value: Any) -> Any:
        if type(value) is Unknown:
            raise Untraceable(f"{value.name_} is given")
        return super().lower_one(value)

    def lift(self, source: str, value: Any) -> Any:
        lifted = super().lift(source, value)
        if type(lifted) is Held and not callable(value):
            # Every layer reads the one config.
            return self._once.setdefault(id(value), lifted)
        return lifted

    def attribute(self, held: Held, name: str) -> Any:
        owner = unheld(held)
        if isinstance(owner, AttentionInterface) and name == "get_interface":
            return lambda implementation, eager: functools.partial(self._attend, implementation, eager)
        if isinstance(owner, logging.Logger):
            return lambda *_, **__: None
        if isinstance(owner, Module):
            self.entered.add(owner)
            self.read_names.add(name)
            self.facts.is_muted = name in vars(owner) or any(name in each for each in _compat.members(owner))
        try:
            return super().attribute(held, name)
        finally:
            self.facts.is_muted = False

    def item(self, held: Held, index: Any) -> Any:
        if isinstance(unheld(held), Module):
            self.entered.add(unheld(held))
            self.facts.is_muted = True
        try:
            return super().item(held, index)
        finally:
            self.facts.is_muted = False

    def add(self, node: Node) -> Any:
        if node.kind == "read":
            if node.held.device != self.examples.device:
                raise Untraceable(f"it reads a tensor on {node.held.device}")
            return self._with_example(node, self.examples.like(node.held))
        if node.name in _OF_LAYOUT:
            raise Untraceable(f"it calls {node.name}")
        if node.kind == "attribute":
            return self._evaluate(node, operator.attrgetter(node.target))
        return self._evaluate(node, getattr(Tensor, node.target) if node.kind == "method" else node.target)

    def _evaluate(self, node: Node, function: Any, what: str | None = None) -> Any:
        given = [each for each in node.inputs if isinstance(each.example, Tensor)]
        versions = [_compat.version_of(each.example) for each in given]
        args, kwargs = mapped((node.args, node.kwargs), lambda each: each.example if type(each) is Node else each)
        result = self.examples.run(what or node.name or "a function", function, *args, **kwargs)
        if versions != [_compat.version_of(each.example) for each in given] or node.writes:
            self.writers.add(node)
        elif node.kind != "module" and (is_plain(result) or isinstance(result, torch.finfo | torch.iinfo)):
            return result
        elif node.kind != "module" and given and _is_unchanged(node, given, result):
            return Symbol(self, given[0])
        return self._with_example(node, result)

    def _with_example(self, node: Node, example: Any) -> Any:
        self.nodes.append(node)
        node.example = example
        if isinstance(example, Tensor):
            return Symbol(self, node)
        if example is None:
            return None
        if not isinstance(example, tuple | list):
            raise Untraceable(f"it makes a {type(example).__name__}")
        items = [
            self._with_example(Node("function", operator.getitem, (node, at)), each) for at, each in enumerate(example)
        ]
        names = getattr(example, "__match_args__", None)
        return collections.namedtuple("Results", names)(*items) if names else type(example)(items)

    def launch(self, function: Any, args: Any, kwargs: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
        node = Node("function", function, (self.state, *args), kwargs)
        return self._with_example(node, self.examples.tensor(shape, dtype))

    def call(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function = unheld(held)
        if attention_calls.is_mask_maker(function):
            return attention_calls.mask_from(function, args, kwargs)
        if code.home_of(inspect.unwrap(function)) == "transformers.utils.import_utils" and is_plain((args, kwargs)):
            return function(*args, **kwargs)
        if isinstance(function, type) and issubclass(function, collections.UserDict):
            return dict(*(each for each in args if each is not None), **kwargs) if args or kwargs else {}
        if getattr(function, "__name__", None) == "get_text_config" and not args and not kwargs:
            return self.lift(f"{held.source_}()", function())
        return super().call(held, args, kwargs)

    def call_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rotation = rotation_of(function, call_of(args, kwargs), self.facts)
        given = [each.node_ for each in (*args, *kwargs.values()) if type(each) is Symbol]
        if rotation is not None and rotation.fits([each.example for each in given]):
            source = table_source(given[rotation.count :]) if rotation.table == "twice" else None
            is_doubled = source in self.tables and self.tables[source][0].doubled is rotation.interleaved
            if rotation.table != "twice" or (
                is_doubled and not any(_compat.version_of(each.example) for each in given)
            ):
                heads = tuple(self.examples.like(each.example) for each in given[: rotation.count])
                node = Node("function", rotation.apply, tuple(given), held=rotation)
                return self._with_example(node, heads if rotation.count == 2 else heads[0])
        return self.run(function, args, kwargs)

    def _attend(self, name: str, eager: Any, module: Held, q: Any, *args: Any, **options: Any) -> Any:
        k, v, mask = *args, *(options.pop(key) for key in ("key", "value", "attention_mask")[len(args) :])
        if type(k) is not Appended or self.appended[k.index] != (k, v):
            raise Untraceable("its attention does not read the cache as it is")
        if type(mask) is not Mask:
            raise Untraceable("its attention has a mask of its own making")
        scale, softcap, sinks = attention_calls.scoring(name, eager, module, mask, options)
        (batch, heads, tokens, width), k_shape = q.shape, k.new.shape
        is_alike = k_shape == v.new.shape == (batch, k_shape[1], 1, width) and q.dtype is k.new.dtype is v.new.dtype
        if not is_alike or tokens != 1 or heads % k_shape[1]:
            raise Untraceable("the heads of q, k and v differ in size or dtype")
        if not is_plain((scale, softcap)) or any(each is not None and each <= 0 for each in (scale, softcap)):
            raise Untraceable("attention's scale or cap is not a positive number")
        if width > launches.WIDEST_FUSED_HEAD and (softcap is not None or sinks is not None):
            raise Untraceable(f"heads of {width} have a soft cap or sinks")
        if self.windows.setdefault(k.index, mask.window) != mask.window:
            raise Untraceable("layers that share keys have different windows")
        extras = {} if sinks is None else {"sinks": sinks}
        if mask.is_chunked:
            if mask not in self._once:
                self._once[mask] = self.launch(launches.chunk_starts, (mask.window,), {}, (batch,), torch.int64)
            extras["starts"] = self._once[mask]
        given = launches.Attention(k.index, scale, mask.window, softcap), *self.lower((q, k.new, v.new))
        return self.launch(launches.attend, given, self.lower(extras), (batch, 1, heads, width), q.dtype), None

    def _learn(self, memory: Memory[Any], held: Held, key: Any = None) -> Any:
        finding = memory.learn(unheld(held), key)
        if self._once.setdefault(finding.holds, held) is held:
            self.facts.add(f"{self.facts.constant(finding.holds)}({held.source_})")
        return finding.result

    def call_module(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        module = unheld(held)
        if not held.source_.startswith("self"):
            raise Untraceable(f"it calls a {type(module).__name__} that is not part of the model")
        self.entered.add(module)
        if len(args) == 1 and not kwargs and type(args[0]) is Symbol:
            result = self._call_known(held, args[0])
            if result is not None:
                self.called.add(module)
                return result
        if not all(type(each) is Symbol or is_plain(each) for each in leaves((args, kwargs))):
            return self._enter_or_recur(held, args, kwargs)
        self.read_names.add("rope_type")
        call, tables = call_of(args, kwargs), None
        if call is not None and len(args) + len(kwargs) > 1 and next(module.children(), None) is None:
            tables = self._learn(TABLES, held, call)
        is_table = tables is not None and (tables.doubled is not None or tables.is_by_position)
        if not (is_table and longrope.is_used_by(module)):
            model_checks.check_rope(module)
        if not is_table and (not model_checks.is_library_class(stock_class(module)) or self._is_gated(held)):
            return self.forward(held, args, kwargs)
        if (mixed := self._enter_mixture(held, args, kwargs)) is not None:
            return mixed
        self.called.add(module)
        if not is_table:
            model_checks.check_classes(module, self.facts)
        node = Node("module", held.source_, self.lower(tuple(args)), self.lower(kwargs), module)
        if is_table and tables is not None and call is not None:
            self.tables[node] = tables, call
        result = self._call_whole(node)
        if module in self._routers and (router := self._learn(ROUTERS, held)):
            mixtures.fuse_router(self.nodes, node, router, self.examples)
        return result

    def _enter_mixture(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """None for any other module, and for a mixture that can only be called whole."""
        router, count = mixtures.router_of(unheld(held)), len(self.nodes)
        if router is None:
            return None
        self._routers.add(router)
        try:
            result = self.forward(held, args, kwargs)
        except Untraceable:
            self.nodes[count:] = [node for node in self.nodes[count:] if node.kind == "read"]
            return None
        self.mixed += [each.node_ for each in leaves(result) if type(each) is Symbol]
        return result

    def _is_gated(self, held: Held) -> bool:
        has_children = next(unheld(held).children(), None) is not None
        rewiring = self._learn(REWIRINGS, held) if has_children and hasattr(unheld(held), "_blockops_stock") else None
        return rewiring is not None and any(op in OPS for op in rewiring.ops)

    def _call_known(self, held: Held, x: Symbol) -> Any:
        """Most of a model's modules are of a few kinds, whose results need no fake run."""
        module, example = unheld(held), x.node_.example
        cls, shape, dtype = type(module), example.shape, example.dtype
        if cls in (*_LINEARS, torch.nn.Embedding, torch.nn.Dropout, torch.nn.Identity):
            model_checks.check_classes(module, self.facts)
        if cls in (torch.nn.Dropout, torch.nn.Identity):
            # Dropout in training mode is refused with the hooks.
            return x
        if cls in _LINEARS:
            shape = (*shape[:-1], len(module.weight) if cls is torch.nn.Linear else module.out_features)
        elif cls is torch.nn.Embedding:
            shape, dtype = (*shape, module.weight.shape[1]), module.weight.dtype
        elif next(module.children(), None) is not None or not dtype.is_floating_point:
            return None
        elif norm := self._learn(NORMS, held):
            weight = norm.parts(module)[0]
            if weight is not None and (
                weight.shape != shape[-1:] or (weight.dtype is not dtype and norm.mixing != "keeps")
            ):
                return None
        elif not self._learn(ACTIVATIONS, held):
            return None
        return self._with_example(
            Node("module", held.source_, (x.node_,), held=module), self.examples.tensor(shape, dtype)
        )

    def _call_whole(self, node: Node, state: Any = None) -> Any:
        with state_unchanged(copy := self.examples.module(node.held), state):
            forward = longrope.with_fixed_frequencies(copy) if longrope.is_used_by(copy) else copy.forward
            return self._evaluate(node, forward, f"a {type(node.held).__name__}")

    def _enter_or_recur(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        count = len(self.nodes)
        try:
            return self.forward(held, args, kwargs)
        except OtherUse as use:
            index = getattr(unheld(held), "layer_idx", None)
            layer = self._cache.layers[index] if index in range(len(self._cache.layers)) else None
            if not recurrent.is_recurrent(layer) or self.writers.intersection(self.nodes[count:]):
                raise Untraceable(str(use)) from None
        # What it has read so far may be read again.
        self.nodes[count:] = [node for node in self.nodes[count:] if node.kind == "read"]
        return self._call_recurrent(held, args, kwargs, index)

    def _call_recurrent(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any], index: Any) -> Any:
        module, cache = unheld(held), Node("attribute", "recurrent", (self.state,))
        self.called.add(module)
        model_checks.check_classes(module, self.facts)
        given = mapped(
            (tuple(args), kwargs), lambda each: cache if type(each) is CacheStandIn else self.lower_one(each)
        )
        node = Node("module", held.source_, given[0], given[1], module)
        # Only a prefill tells the states' shapes. It is slow on fake tensors, so layers of one size share it.
        key = type(module), tuple(each.shape for each in module.parameters())
        is_new = key not in self._once
        if is_new:
            self._once[key] = recurrent.copy_of_layer(self._cache.layers[index], self.examples.like)
        cache.example = recurrent.cache_with(self._cache, {index: self._once[key]})
        if is_new:
            args, kwargs = mapped(given, lambda each: each.example if type(each) is Node else each)
            with self.examples.before_the_steps():
                self.examples.run(f"a {type(module).__name__}", self.examples.module(module).forward, *args, **kwargs)
        if self.recurrent.get(index):
            raise Untraceable("two layers write to one layer of the cache")
        self.recurrent[index] = index not in self.recurrent and self._is_gated_delta(
            node, cache, index, self._once[key]
        )
        if self.recurrent[index]:
            return self._call_gated_delta(held, Symbol(self, node.inputs[0]), index)
        self.nodes.append(cache)
        return self._call_whole(node, self._once[key])

    def _is_gated_delta(self, node: Node, cache: Node, index: int, prefilled: Any) -> bool:
        x = node.inputs[0]

        def run(module: Module, example: Tensor, layer: Any) -> Any:
            own = {x: example, cache: recurrent.cache_with(self._cache, {index: layer})}
            args, kwargs = mapped(
                (node.args, node.kwargs), lambda each: own.get(each, each.example) if type(each) is Node else each
            )
            return module.forward(*args, **kwargs)

        is_token = isinstance(x.example, Tensor) and x.example.shape[1:-1] == (1,)
        return is_token and gated_delta.is_gated_delta(node.held, run, x.example, prefilled, self.examples)

    def _call_gated_delta(self, held: Held, x: Symbol, index: int) -> Any:
        """The projections become nodes of their own, so they are fused like any others."""
        products = [getattr(held, name)(x) for name in gated_delta.PROJECTIONS]
        given = index, *self.lower((products, gated_delta.weights_of(held))), gated_delta.eps_of(unheld(held))
        return getattr(held, gated_delta.OUTPUT)(self.launch(gated_delta.launch, given, {}, products[1].shape, x.dtype))

    def forward(self, held: Held, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.entered.add(unheld(held))
        try:
            return super().forward(held, args, kwargs)
        except Untraceable as refusal:
            if type(refusal) is not Untraceable or str(refusal).startswith("in a "):
                raise
            raise Untraceable(f"in a {type(unheld(held)).__name__}, {refusal}") from None

    def logits(self, model: Module, inputs: dict[str, Any]) -> Node:
        outputs = self.forward(Held(self, "self", model), (), inputs)
        self.check_effects()
        if type(outputs) is not Outputs or type(outputs.logits) is not Symbol:
            raise Untraceable("the model returns no logits")
        if not self.windows or set(self.windows) != set(self.appended):
            raise Untraceable("the model does not attend through transformers' attention functions and cache")
        return outputs.logits.node_


def _is_unchanged(node: Node, given: Sequence[Node], result: Any) -> bool:
    """Such as the slice of the last token out of one. It would hide a norm from the product after it."""
    first = given[0].example
    if result is first:
        return node.name != "contiguous"
    is_view = (
        node.name in _MAY_CHANGE_NOTHING and len(given) == 1 and not any(type(each) is list for each in _indices(node))
    )
    return is_view and (result.shape, result.dtype) == (first.shape, first.dtype)


def _indices(node: Node) -> Sequence[Any]:
    return node.args[1] if len(node.args) > 1 and type(node.args[1]) is tuple else node.args[1:]
