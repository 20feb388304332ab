"""The token-by-token delta rule in fp32.

The state's value columns evolve apart, so `sweep` and `sweep_back` hold a few of them with every key channel. Once
they have given the residuals and dv, the key channels evolve apart too, and `sweep_keys` holds a few of those with
every value column. So each sum is complete within a program, but for those of beta and of a head's gate.
"""

import triton
import triton.language as tl

from .._gla.recurrent_kernels import find_checkpoint, find_rows, load_vector
from .._runtime.triton_math import exp
from .tiles import inverse_norm

_RUN_TIME = ["T", "H", "span"]


@triton.jit
def _load_key(x, token, channel, inside, SHAPE: tl.constexpr):
    """These channels of q or k as the rule uses them, and the factor that normalised them."""
    K: tl.constexpr = SHAPE[0]
    factor = tl.full((1, 1), 1, tl.float32)
    if SHAPE[3]:
        whole = load_vector(x, token // SHAPE[2], tl.arange(0, SHAPE[1])[None, :], K, inside)
        factor = inverse_norm(tl.sum(whole * whole, 1)[:, None])
    return load_vector(x, token // SHAPE[2], channel, K, inside) * factor, factor


@triton.jit
def _load_gates(g, beta, token, channel, inside, K: tl.constexpr, BY_CHANNEL: tl.constexpr):
    """The decay and beta. A step outside the sequence changes nothing."""
    decay, strength = tl.full((1, 1), 1, tl.float32), tl.full((1, 1), 1, tl.float32)
    if BY_CHANNEL:
        decay *= exp(load_vector(g, token, channel, K, inside))
    elif g is not None:
        decay *= exp(tl.load(g + token, inside, other=0.0).to(tl.float32))
    if beta is not None:
        strength *= tl.load(beta + token, inside, other=0.0).to(tl.float32)
    return decay, strength


@triton.jit(do_not_specialize=_RUN_TIME)
def sweep(
    q, k, g, beta, v, o, residuals, initial, final, checkpoints, cu_seqlens, scale, T, H, span,
    K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr, BY_CHANNEL: tl.constexpr, V_FIRST: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Gives o, or for backward the residuals and the state before every `span` steps."""
    column, slot, start, length, token, stride = find_rows(cu_seqlens, T, H, 0, 0, V, ROWS)
    channel = tl.arange(0, COLS)[None, :]
    live = (column < V) & (channel < K)
    state_at = slot * (K * V) + (column * K + channel if V_FIRST else channel * V + column)
    S = tl.zeros((ROWS, COLS), tl.float32)
    if initial is not None:
        S = tl.load(initial + state_at, live, other=0.0).to(tl.float32)

    for first in range(0, length, STEPS):
        if checkpoints is not None:
            at = find_checkpoint(start, slot, first // span, span, H) * (K * V) + (channel * V + column)
            tl.store(checkpoints + at, S, live & (first % span == 0))
        # All loads come before the first store, so that they are in flight together.
        steps = ()
        for i in tl.static_range(STEPS):
            here, inside = token + (first + i) * stride, first + i < length
            query, key = _load_key(q, here, channel, inside, KEYS)[0], _load_key(k, here, channel, inside, KEYS)[0]
            gates = _load_gates(g, beta, here, channel, inside, K, BY_CHANNEL)
            steps += ((query, key, load_vector(v, here, column, V, inside)) + gates,)
        for i in tl.static_range(STEPS):
            query, key, value, decay, strength = steps[i]
            S *= decay
            residual = value - tl.sum(S * key, 1)[:, None]
            S += key * (strength * residual)
            at, mask = (token + (first + i) * stride) * V + column, (first + i < length) & (column < V)
            if o is None:
                tl.store(residuals + at, residual, mask)
            else:
                tl.store(o + at, scale * tl.sum(S * query, 1)[:, None], mask)

    if final is not None:
        tl.store(final + state_at, S, live)


@triton.jit(do_not_specialize=_RUN_TIME)
def sweep_back(
    q, k, g, beta, do, dv, d_final, d_initial, cu_seqlens, scale, T, H, span,
    K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr, BY_CHANNEL: tl.constexpr, V_FIRST: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Carries the state's gradient from the last step to the first, and gives dv."""
    column, slot, _, length, token, stride = find_rows(cu_seqlens, T, H, 0, 0, V, ROWS)
    channel = tl.arange(0, COLS)[None, :]
    live = (column < V) & (channel < K)
    state_at = slot * (K * V) + (column * K + channel if V_FIRST else channel * V + column)
    dS = tl.zeros((ROWS, COLS), tl.float32)
    if d_final is not None:
        dS = tl.load(d_final + state_at, live, other=0.0).to(tl.float32)

    for done in range(0, length, STEPS):
        steps = ()
        for i in tl.static_range(STEPS):
            here, inside = token + (length - 1 - done - i) * stride, done + i < length
            query, key = _load_key(q, here, channel, inside, KEYS)[0], _load_key(k, here, channel, inside, KEYS)[0]
            gates = _load_gates(g, beta, here, channel, inside, K, BY_CHANNEL)
            steps += ((query, key, scale * load_vector(do, here, column, V, inside)) + gates,)
        for i in tl.static_range(STEPS):
            query, key, asked, decay, strength = steps[i]
            dS += asked * query
            d_value = strength * tl.sum(dS * key, 1)[:, None]
            at = (token + (length - 1 - done - i) * stride) * V + column
            tl.store(dv + at, d_value, (done + i < length) & (column < V))
            dS = decay * (dS - d_value * key)

    if d_initial is not None:
        tl.store(d_initial + state_at, dS, live)


@triton.jit(do_not_specialize=_RUN_TIME)
def sweep_keys(
    q, k, g, beta, do, dv, residuals, dq, dk, dg, d_beta, d_final, checkpoints, scratch, cu_seqlens, scale, T, H, span,
    K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr, BY_CHANNEL: tl.constexpr, V_FIRST: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """dq and dk with the norms held constant, dg, and this program's terms of d_beta and of a head's dg.

    It needs the states newest first, and expands checkpoints as GLA's `sweep_back` does.
    """
    BLOCKS: tl.constexpr = (K + ROWS - 1) // ROWS
    channel, slot, start, length, token, stride = find_rows(cu_seqlens, T, H, 0, 0, K, ROWS)
    column = tl.arange(0, COLS)[None, :]
    cell, live = channel * V + column, (channel < K) & (column < V)
    scratch += slot * (span // STEPS) * (K * V) + cell
    dS = tl.zeros((ROWS, COLS), tl.float32)
    if d_final is not None:
        dS = tl.load(d_final + slot * (K * V) + (column * K + channel if V_FIRST else cell), live, 0.0).to(tl.float32)

    groups = tl.cdiv(length, span)
    for countdown in range(groups):
        group = groups - 1 - countdown
        chunks = tl.cdiv(tl.minimum(span, length - group * span), STEPS)
        S = tl.load(checkpoints + find_checkpoint(start, slot, group, span, H) * (K * V) + cell, live, other=0.0)
        tl.store(scratch, S, live)
        for chunk in range(1, chunks):
            for i in tl.static_range(STEPS):
                here = token + (group * span + (chunk - 1) * STEPS + i) * stride
                decay, strength = _load_gates(g, beta, here, channel, True, K, BY_CHANNEL)
                writer = strength * _load_key(k, here, channel, True, KEYS)[0]
                S = decay * S + writer * load_vector(residuals, here, column, V, True)
            tl.store(scratch + chunk * (K * V), S, live)
        tl.debug_barrier()

        for done in range(chunks):
            first = group * span + (chunks - 1 - done) * STEPS
            S = tl.load(scratch + (chunks - 1 - done) * (K * V), live, other=0.0)
            steps = ()
            for i in tl.static_range(STEPS):
                here, inside = token + (first + i) * stride, first + i < length
                decay, strength = _load_gates(g, beta, here, channel, inside, K, BY_CHANNEL)
                key, of_key = _load_key(k, here, channel, inside, KEYS)
                residual = load_vector(residuals, here, column, V, inside)
                S *= decay
                steps += ((S, decay, strength, key, of_key, residual),)
                S += strength * key * residual
            for i in tl.static_range(STEPS - 1, -1, -1):
                decayed, decay, strength, key, of_key, residual = steps[i]
                here, inside = token + (first + i) * stride, first + i < length
                query, of_query = _load_key(q, here, channel, inside, KEYS)
                asked, d_value = (
                    scale * load_vector(do, here, column, V, inside),
                    load_vector(dv, here, column, V, inside),
                )
                at, mask, term = here * K + channel, inside & (channel < K), here * BLOCKS + tl.program_id(0) % BLOCKS
                tl.store(dq + at, of_query * tl.sum((decayed + strength * key * residual) * asked, 1)[:, None], mask)
                dS += query * asked
                d_writer = tl.sum(dS * residual, 1)[:, None]
                tl.store(dk + at, of_key * (strength * d_writer - tl.sum(decayed * d_value, 1)[:, None]), mask)
                if d_beta is not None:
                    tl.store(d_beta + term, tl.sum(key * d_writer), inside)
                dS -= key * d_value
                if BY_CHANNEL:
                    tl.store(dg + at, tl.sum(dS * decayed, 1)[:, None], mask)
                elif dg is not None:
                    tl.store(dg + term, tl.sum(dS * decayed), inside)
                dS *= decay
        tl.debug_barrier()
