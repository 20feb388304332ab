"""Token-by-token GLA in fp32.

The recurrence is symmetric in its key and value sides, so the kernels speak of the state's rows and columns.
A program holds a few rows and every column: sums over columns are complete, and nothing is added across programs.
With rows = V, `sweep` gives o and `sweep_back` gives dv and dgv; with rows = K they give dq, and dk and dgk.
"""

import triton
import triton.language as tl

from .._runtime.triton_math import exp

_RUN_TIME = ["T", "H", "span", "head_first", "reverse"]


@triton.jit
def find_rows(cu_seqlens, T, H, head_first, reverse, R: tl.constexpr, ROWS: tl.constexpr):
    """This program's rows, its (sequence, head) slot, and where and how long its sequence is."""
    BLOCKS: tl.constexpr = (R + ROWS - 1) // ROWS
    row = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
    slot = (tl.program_id(0) // BLOCKS).to(tl.int64)
    n, head = slot // H, slot % H
    stride = tl.where(head_first != 0, 1, H).to(tl.int64)
    token = head * tl.where(head_first != 0, T, 1)
    if cu_seqlens is None:
        start, length = n * T, T
        token += start * H
    else:
        # Nobody has checked these on the host: that would wait for the GPU.
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + n).to(tl.int64), 0), T)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + n + 1).to(tl.int64), start), T)
        length = (end - start).to(tl.int32)
        token += start * stride
    token += reverse * (length - 1) * stride
    return row, slot, start, length, token, (1 - 2 * reverse) * stride


@triton.jit
def load_vector(tensor, token, index, SIZE: tl.constexpr, inside):
    return tl.load(tensor + token * SIZE + index, inside & (index < SIZE), other=0.0).to(tl.float32)


@triton.jit
def _load_step(recurrence, token, row, col, R: tl.constexpr, C: tl.constexpr, inside):
    """The written row and column vectors, and the decay. A step outside the sequence changes nothing."""
    row_value, col_value, row_gate, col_gate, head_gate = recurrence
    decay = tl.full((1, 1), 1, tl.float32)
    if head_gate is not None:
        decay *= exp(tl.load(head_gate + token, inside, other=0.0).to(tl.float32))
    if row_gate is not None:
        decay *= exp(load_vector(row_gate, token, row, R, inside))
    if col_gate is not None:
        decay *= exp(load_vector(col_gate, token, col, C, inside))
    return load_vector(row_value, token, row, R, inside), load_vector(col_value, token, col, C, inside), decay


@triton.jit
def find_checkpoint(start, slot, group, span, H):
    """Sequence n's groups start at start // span + n, which no other sequence's reach."""
    return (start // span + group) * H + slot


@triton.jit(do_not_specialize=_RUN_TIME)
def sweep(
    row_value, col_value, row_gate, col_gate, head_gate, col_query, out, initial, final, checkpoints, cu_seqlens,
    scale, T, H, span, head_first, reverse,
    R: tl.constexpr, C: tl.constexpr, ROW_MAJOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    STEPS: tl.constexpr,
):  # fmt: skip
    """out_t = scale·S_t·col_query_t. `checkpoints` gets the state before every `span` steps."""
    row, slot, start, length, token, stride = find_rows(cu_seqlens, T, H, head_first, reverse, R, ROWS)
    col = tl.arange(0, COLS)[None, :]
    cell, live = row * C + col, (row < R) & (col < C)
    state_at = slot * (R * C) + (cell if ROW_MAJOR else col * R + row)
    S = tl.zeros((ROWS, COLS), tl.float32)
    if initial is not None:
        S = tl.load(initial + state_at, live, other=0.0).to(tl.float32)

    for first in range(0, length, STEPS):
        if checkpoints is not None:
            at = find_checkpoint(start, slot, first // span, span, H) * (R * C) + cell
            tl.store(checkpoints + at, S, live & (first % span == 0))
        # All loads come before the first store, so that they are in flight together.
        steps = ()
        for i in tl.static_range(STEPS):
            here, inside = token + (first + i) * stride, first + i < length
            step = _load_step((row_value, col_value, row_gate, col_gate, head_gate), here, row, col, R, C, inside)
            steps += (step + (load_vector(col_query, here, col, C, inside),),)
        for i in tl.static_range(STEPS):
            r, c, decay, query = steps[i]
            S = decay * S + r * c
            result = scale * tl.sum(S * query, 1)[:, None]
            tl.store(out + (token + (first + i) * stride) * R + row, result, (first + i < length) & (row < R))

    if final is not None:
        tl.store(final + state_at, S, live)


@triton.jit(do_not_specialize=_RUN_TIME)
def sweep_back(
    row_value, col_value, row_gate, col_gate, head_gate, row_query, col_query, d_value, d_gate, d_final, d_initial,
    checkpoints, scratch, cu_seqlens, scale, T, H, span, head_first, reverse,
    R: tl.constexpr, C: tl.constexpr, ROW_MAJOR: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    STEPS: tl.constexpr,
):  # fmt: skip
    """Carries dS_t = decay_{t+1}·dS_{t+1} + scale·row_query_t·col_query_tᵀ from the last step to the first.

    d_value_t = dS_t·col_value_t, and d_gate_t sums dS_t ⊙ decay_t ⊙ S_{t-1} over columns. That needs the states
    again, newest first: a checkpoint is expanded to one state for every STEPS steps in `scratch`, and each of
    those to every state, in registers. The usual shortcut, a running sum of q·dq - k·dk, drifts with T and
    cancels to noise under strong decay. Of a head's gate, each program gives one term.
    """
    BLOCKS: tl.constexpr = (R + ROWS - 1) // ROWS
    SUMS_ROWS: tl.constexpr = row_gate is None
    row, slot, start, length, token, stride = find_rows(cu_seqlens, T, H, head_first, reverse, R, ROWS)
    col = tl.arange(0, COLS)[None, :]
    cell, live = row * C + col, (row < R) & (col < C)
    state_at = slot * (R * C) + (cell if ROW_MAJOR else col * R + row)
    scratch_at = slot * (span // STEPS) * (R * C) + cell
    dS = tl.zeros((ROWS, COLS), tl.float32)
    if d_final is not None:
        dS = tl.load(d_final + state_at, live, other=0.0).to(tl.float32)

    groups = tl.cdiv(length, span)
    for countdown in range(groups):
        group = groups - 1 - countdown
        chunks = tl.cdiv(tl.minimum(span, length - group * span), STEPS)
        if d_gate is not None:
            S = tl.load(checkpoints + find_checkpoint(start, slot, group, span, H) * (R * C) + cell, live, other=0.0)
            tl.store(scratch + scratch_at, S, live)
            for chunk in range(1, chunks):
                for i in tl.static_range(STEPS):
                    here = token + (group * span + (chunk - 1) * STEPS + i) * stride
                    r, c, decay = _load_step(
                        (row_value, col_value, row_gate, col_gate, head_gate), here, row, col, R, C, True
                    )
                    S = decay * S + r * c
                tl.store(scratch + scratch_at + chunk * (R * C), S, live)
            tl.debug_barrier()

        for done in range(chunks):
            chunk = chunks - 1 - done
            first = group * span + chunk * STEPS
            if d_gate is not None:
                S = tl.load(scratch + scratch_at + chunk * (R * C), live, other=0.0)
            steps, kept = (), ()
            for i in tl.static_range(STEPS):
                here, inside = token + (first + i) * stride, first + i < length
                r, c, decay = _load_step(
                    (row_value, col_value, row_gate, col_gate, head_gate), here, row, col, R, C, inside
                )
                asked = scale * load_vector(row_query, here, row, R, inside)
                steps += ((c, decay, asked, load_vector(col_query, here, col, C, inside)),)
                if d_gate is not None:
                    S *= decay
                    kept += (S,)
                    S += r * c
            for i in tl.static_range(STEPS - 1, -1, -1):
                c, decay, asked, query = steps[i]
                dS += asked * query
                at, mask = (token + (first + i) * stride) * R + row, (first + i < length) & (row < R)
                tl.store(d_value + at, tl.sum(dS * c, 1)[:, None], mask)
                if d_gate is not None:
                    if SUMS_ROWS:
                        place = (token + (first + i) * stride) * BLOCKS + tl.program_id(0) % BLOCKS
                        tl.store(d_gate + place, tl.sum(dS * kept[i]), first + i < length)
                    else:
                        tl.store(d_gate + at, tl.sum(dS * kept[i], 1)[:, None], mask)
                dS *= decay
        if d_gate is not None:
            tl.debug_barrier()

    if d_initial is not None:
        tl.store(d_initial + state_at, dS, live)
