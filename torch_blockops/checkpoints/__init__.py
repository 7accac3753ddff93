"""Reads and writes Hugging Face checkpoints. `transformers` and `safetensors` are imported when one is opened."""

from torch_blockops.interop.import_hook import import_after

import_after("transformers.modeling_utils", "torch_blockops.checkpoints.saving")
