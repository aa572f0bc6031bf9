"""Start-up work that every child process would repeat, done once in the fork server.

This is the last module that the server imports.
"""

import gc

from transformers import AutoConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING

from burnish.kernels.cpu import library
from tests.support import tiny

if library.can_build():
    library.library()
get_checkpoint_conversion_mapping("llama")  # The first call compiles a thousand patterns.
for model_type, _ in (tiny.SHARED | tiny.PLAIN).values():
    MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.for_model(model_type))]  # Imports its module.
gc.freeze()  # Otherwise a child's first full collection would copy every page of the imports.
gc.set_threshold(50_000)
