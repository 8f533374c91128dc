"""The conformance kit for targets, which `stepwell targets --check` runs. It needs no framework."""
