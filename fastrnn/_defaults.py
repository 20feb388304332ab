"""The defaults and choices that the commands share with the library. Nothing here imports torch."""

SIZES = {"seqLength": 100, "numLayers": 1, "inputSize": 512, "hiddenSize": 512, "miniBatch": 64, "numHeads": 4}
DTYPE_NAMES = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}  # ours, and torch's
PLOT_FORMATS = (".png", ".pdf", ".svg")

# TorchScript profiles, then rewrites, its forward and its backward over the first four calls.
WARM_CALL = 5
BUDGET_SECONDS = 3.0  # for a family's case, shared by the clocks
