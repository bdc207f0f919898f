"""Writes the bytecode of the packages that are given, and of what tests use of the large libraries."""

import compileall
import gc
import importlib
import importlib.util
import os
import re
import sys

# A job may import any part of these in the middle of a step, where compiling would look like a pause.
WHOLE = ["torch", "lightning", "memray", "psutil", "viztracer"]
IMPORTED = """
    lightning pytorch_lightning torch.utils.tensorboard transformers.trainer transformers.models.gpt2.modeling_gpt2
    memray.commands mlflow.server.handlers moto.server plotly.graph_objects s3fs wandb
"""

if __name__ == "__main__":
    gc.disable()
    for name in [*sys.argv[1:], *WHOLE]:
        (folder,) = importlib.util.find_spec(name).submodule_search_locations
        compileall.compile_dir(folder, rx=re.compile("/torch/testing/_internal/"), quiet=2)
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")
    for name in IMPORTED.split():
        importlib.import_module(name)
    os._exit(0)
