"""Linalg on tensors as upstream's tools write it, and the dialects that upstream's passes convert to it."""

from stepwell.to_linalg.linalg import arithmetic, control_flow, structured, tensors, tm_tensor  # noqa: F401
