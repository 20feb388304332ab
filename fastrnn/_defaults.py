"""The defaults and choices that --help shows. Nothing here imports torch, which takes seconds."""

SIZES = {"seqLength": 100, "numLayers": 1, "inputSize": 512, "hiddenSize": 512, "miniBatch": 64, "numHeads": 4}
CPU_SIZES = {"seqLength": 32, "inputSize": 128, "hiddenSize": 128, "miniBatch": 8}
DTYPE_NAMES = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}  # ours, and torch's
FUSERS = ("te", "old", "none", "default")
EXECUTORS = ("profiling", "simple", "legacy", "default")
POINTWISE_FLAGS = ("cuda-pointwise-loop-level", "cuda-pointwise-block-count", "cuda-pointwise-block-size")
PLOT_FORMATS = (".png", ".pdf", ".svg")

# TorchScript profiles, then rewrites, its forward and its backward over the first four calls.
WARM_CALL = 5
BUDGET_SECONDS = 3.0  # for a family's case, shared by the clocks
SLURM_JOBS = 8
CNNS = ("resnet18", "resnet50", "resnet18_jit", "resnet50_jit")
