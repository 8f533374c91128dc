"""A back end for an accelerator of our own design, which exists only as a simulator. `docs/npu.md` describes both.

It imports nothing of Stepwell's but `stepwell.sdk`, so it could as well be a package of its own.
"""
