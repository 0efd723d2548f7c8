"""The names and limits that options accept. Light enough for `--help` to import."""

POLICIES = ("packed", "precise", "dequantize", "per-channel")
ISAS = ("auto", "scalar", "avx2", "avx-vnni", "avx512-vnni", "neon", "neon-i8mm")
CONVERT_TYPES = (
    "F32",
    "F16",
    "BF16",
    "Q8_0",
    "Q6_K",
    "Q5_K_M",
    "Q4_K_M",
    "Q5_1",
    "Q5_0",
    "Q4_1",
    "Q4_0",
    "MXFP4",
    "TQ1_0",
    "TQ2_0",
)

DEFAULT_CONVERT_TYPE = "Q8_0"
DEFAULT_BATCH_SIZE = 256
DEFAULT_MAX_TOKENS = 4096
MAX_BATCH_SIZE = 16384
MAX_THREADS = 1024
