"""The processor that kernels are compiled for, and the vector block that suits it."""

import os

import llvmlite.binding as llvm

# numba's own variables name another target, as in a test or for a mixed cluster.
_named = os.environ.get("NUMBA_CPU_NAME")
NAME = _named or llvm.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "" if _named else llvm.get_host_cpu_features().flatten())

HAS_AVX512 = "+avx512bw" in FEATURES.split(",")
HAS_BF16_DOT = "+avx512bf16" in FEATURES.split(",")

# A register tile is TILE blocks of LANES values: 16 of the 32 registers under AVX-512 and NEON,
# and 8 of the 16 under AVX2. That hides the multiply-add's latency and leaves room for the operands.
LANES = 64 if HAS_AVX512 else 16
TILE = 4
# Rows that the row-major kernels hold at once, so that a layer's activations stay in the first cache.
CHUNK = 64
# Draws of one row that the law's kernels hold at once, for the same reason.
SPAN = 512
