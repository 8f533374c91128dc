"""Linalg on tensors as upstream's tools write it, and the dialects that upstream's passes convert to it."""

from stepwell.frontends.linalg_dialect import arithmetic, control_flow, structured, tensors, tm_tensor  # noqa: F401
