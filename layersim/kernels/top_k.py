"""The search for a token's largest logits, which the routers share.

A bf16 logit leaves the low half of its fp32 bits free. A key has the expert's number there, so one integer maximum
finds both, and the lower number wins a tie.
"""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(-(2**31))
"""Less than any key."""


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turns the bits of a bf16 value, in the upper half of an int32, into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFF0000)


@triton.jit
def keys_of(logits: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The logits are bf16 values, held in fp32."""
    return tl.where(expert < EXPERTS, _ordered(logits.to(tl.int32, bitcast=True)) | (0xFFFF - expert), NO_KEY)


@triton.jit
def logit_of(key: tl.tensor) -> tl.tensor:
    return _ordered(key & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def expert_of(key: tl.tensor) -> tl.tensor:
    return 0xFFFF - (key & 0xFFFF)
