"""The tests that would take CI past 15 minutes on two cores. `scripts/check -m slow` runs them."""

# By the start of each one's name. A smaller case of each stays in CI, or gpu-check runs its twin on a GPU.
SLOW = (
    "tests/commands/test_test.py::test_compiled_runners_pass[cpu-compile]",
    "tests/commands/test_test.py::test_compiled_runners_pass[cpu-hgru_compile]",
    "tests/nn/test_hgru.py::test_long_sequences[cpu-65537]",
    "tests/nn/test_hgru.py::test_state_crosses_tiles_and_segments[segments-bi]",
    "tests/ops/test_compilation.py::test_every_activation_compiles",
    "tests/ops/test_compilation.py::test_kernels_compile_and_fit_small_cards[gla-90]",
    "tests/ops/test_compilation.py::test_kernels_compile_and_fit_small_cards[hgru-90]",
    "tests/ops/test_compilation.py::test_kernels_compile_and_fit_small_cards[scan-90]",
    "tests/ops/test_every_op.py::test_compiled_whole[cpu-complex_scan]",
    "tests/ops/test_every_op.py::test_compiled_whole[cpu-hgru]",
    "tests/ops/test_gla.py::test_65537_steps[cpu]",
    "tests/ops/test_gla.py::test_gates_and_directions[kernels-kv-True]",
    "tests/ops/test_gla.py::test_lengths[kernels-1000]",
    "tests/ops/test_gla.py::test_lengths[kernels-129]",
    "tests/ops/test_gla.py::test_odd_widths_never_read_past_the_gates[kernels-60-100]",
    "tests/ops/test_gla.py::test_packed_sequences[kernels-[0, 17, 18, 53, 53]",
    "tests/ops/test_gla_compilation.py::test_fifty_lengths_compile_each_kernel_once_and_fit[90",
    "tests/ops/test_rnn_kernels.py::test_any_plan_matches",
    "tests/ops/test_scan.py::test_65537_steps[cpu-True]",
    "tests/runners/test_planted.py::test_honest_variants_pass_in_fp32[lstm-honest-1]",
    "tests/runners/test_planted.py::test_honest_variants_pass_in_fp32[vl_lstm",
)
