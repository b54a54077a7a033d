"""Short convolutions and Mamba-2's recurrence in plain torch, under vLLM's signatures."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def convolve_step(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    query_start_loc: Tensor | None,
    null_slot: int,
) -> Tensor:
    """Advance each request by one token. `conv_state` is `[slot, channel, earlier token]`."""
    slots = slots.flatten()
    inputs = torch.cat([conv_state[slots].to(x.dtype), x[..., None]], dim=-1)
    _save(conv_state, slots, inputs[..., 1:], null_slot)
    output = (inputs * weight).sum(dim=-1)
    if bias is not None:
        output += bias
    return silu(output) if activation else output


def scan_step(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor | None,
    dt_bias: Tensor,
    dt_softplus: bool,
    source_slots: Tensor,
    target_slots: Tensor | None,
    null_slot: int,
    out: Tensor,
    num_accepted_tokens: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    """Advance each request by one token. `states` is `[slot, head, channel, state]`."""
    if z is not None:
        raise ValueError("kvtier's CPU host runs Mamba-2 layers, but not Mamba-1")
    dt = dt.float() + dt_bias
    if dt_softplus:
        dt = softplus(dt)
    state, y = _advance(states[source_slots.flatten()].float(), x, dt, A, B, C)
    slots = source_slots if target_slots is None else target_slots
    _save(states, slots.flatten(), state, null_slot)
    out.copy_(y + D * x)


def scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    out: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    initial_states: Tensor | None,
    return_intermediate_states: bool,
    cu_chunk_seqlens: Tensor,
    last_chunk_indices: Tensor,
    state_dtype: torch.dtype,
    **unused: object,
) -> Tensor:
    """Run a prefill token by token; return the state after each request, or after each chunk.

    vLLM takes its prefix-cache checkpoints from the chunks, which its own CPU scan leaves out.
    """
    dt = softplus(dt.float() + dt_bias)[..., None]
    bounds = cu_chunk_seqlens.tolist()
    blank = torch.zeros(*x.shape[1:], B.shape[-1])
    states: list[Tensor] = []
    for request, last_chunk in enumerate(last_chunk_indices.tolist()):
        state = blank if initial_states is None else initial_states[request].float()
        for chunk in range(len(states), last_chunk + 1):
            for t in range(bounds[chunk], bounds[chunk + 1]):
                state, y = _advance(state, x[t], dt[t], A[:, None, None], B[t], C[t])
                out[t] = y + D[:, None] * x[t]
            states.append(state)
    stacked = torch.stack(states).to(state_dtype)
    return stacked if return_intermediate_states else stacked[last_chunk_indices]


def _advance(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the next state and its read-out. Neighbouring heads share a row of `B` and `C`."""
    sharing = x.shape[-2] // B.shape[-2]
    B = B.repeat_interleave(sharing, dim=-2)[..., None, :]
    C = C.repeat_interleave(sharing, dim=-2)[..., None, :]
    state = state * torch.exp(dt[..., None] * A) + (dt * x)[..., None] * B
    return state, (state * C).sum(dim=-1)


def _save(cache: Tensor, slots: Tensor, states: Tensor, null_slot: int) -> None:
    """Put each state in its slot. Padding has the null slot, and is left out."""
    real = slots != null_slot
    cache[slots[real]] = states[real].to(cache.dtype)
